"""The one simulation loop: replicates in lanes, a loop over batches, one update for each batch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesbandit.backend import lanes, threefry
from bayesbandit.backend.lanes import Lanes, is_lanes
from bayesbandit.core import EMPTY, Context, Decision, Environment, Policy, Rows, Space
from bayesbandit.inference.weighted import broken_densities
from bayesbandit.simulation.watching import Watch, Watches
from bayesbandit.tracing import Program
from bayesbandit.tracing.indexing import strays

NO_FAULT = np.uint32(2**32 - 1)
FAULTS = BAD_FEATURES, BAD_ARM, BAD_REWARD = range(3)

_STREAMS = ("instance", "features", "step", "reset", "act", "update")


class Plan(NamedTuple):
    """The shapes that the loop is compiled for. Results depend only on `batch` and `float64`.

    Attributes
    ----------
    lanes
        Replicates in a block.
    batch, piece
        Rounds between updates, and how many of them are drawn at once.
    stops
        The most times that one call can record.
    tiny
        Whether a round's arrays are so small that they are best compiled as scalar code.
    """

    lanes: int
    batch: int
    piece: int
    stops: int
    log: bool
    float64: bool
    tiny: bool


class State(NamedTuple):
    """One replicate.

    Attributes
    ----------
    streams
        The raw key of each random stream. A round's key is its stream, shifted by its number.
    totals, carries
        The metrics' sums, and what rounding has dropped from them.
    fault
        The first round that went wrong, times the number of `FAULTS`, plus which it was.
    """

    policy: Policy
    environment: Environment
    space: Space
    streams: dict[str, Array]
    pulls: Array
    fault: Array
    totals: dict[str, Array]
    carries: dict[str, Array]
    watch: Watch | None = None


def draw_instances(plan: Plan, first: Array, environment: Environment, seed: Array) -> Any:
    """A block's environments and streams. Run in 64-bit mode, so precision cannot change them."""

    def draw(replicate: Array) -> tuple[Environment, dict[str, Array]]:
        key = threefry.fold_in(threefry.wrap(seed), replicate)
        keys = jax.random.key_data(threefry.split(key, (len(_STREAMS),)))
        streams = dict(zip(_STREAMS, keys, strict=True))
        return environment.reset(threefry.wrap(streams["instance"]), replicate), streams

    block = first + jnp.arange(plan.lanes, dtype="int32")
    drawn = lanes.vmap(draw)(Lanes(block) if plan.lanes > 1 else first)
    return drawn if plan.float64 else jax.tree.map(_narrowed, drawn)


def begin(
    plan: Plan, instances: Any, policy: Policy, space: Space, watches: Watches | None = None
) -> State:
    """A block's state before its first round."""
    environment, streams = instances
    policy = lanes.vmap(lambda p, key: p.reset(threefry.wrap(key)))(policy, streams["reset"])
    pulls, fault = jnp.zeros(space.arms, "int32"), jnp.asarray(NO_FAULT)
    state = State(policy, environment, space, streams, pulls, fault, {}, {})
    zero = jnp.zeros((), "int32")
    rows, _, metrics = jax.eval_shape(
        lambda s: _play_round(s, s.environment, zero)[2:], lanes.one_lane(state)
    )
    totals = {name: jnp.zeros(()) for name in metrics}
    watch = watches and watches.for_rows(rows)
    return _settled(plan, state._replace(totals=totals, carries=totals, watch=watch))


def advance(
    plan: Plan, state: State, start: Array, stops: Array, count: Array, rounds: Array
) -> tuple[State, Any, Any]:
    """Play from batch `start` to each of `stops[:count]`, recording the totals there.

    With a log, stops are one batch apart, and each records its batch's rows too.
    """
    play = lanes.vmap(lambda state, step: _play_batch(plan, state, step, rounds))

    def step(state: State, index: Array) -> tuple[State, Rows]:
        stepped, rows = play(state, index)
        return jax.tree.map(_like, state, stepped, is_leaf=is_lanes), rows

    def measured(state: State) -> dict[str, Any]:
        return state.totals | lanes.vmap(lambda world: world.levels())(state.environment)

    def segment(state: State, index: Array) -> tuple[State, Any]:
        if plan.log:
            state, rows = step(state, stops[index] - 1)
            return state, (measured(state), rows)
        first = jnp.where(index == 0, start, stops[index - 1])
        state = lax.fori_loop(first, stops[index], lambda i, state: step(state, i)[0], state)
        return state, (measured(state), None)

    def record(index: Array, carry: tuple[State, Any]) -> tuple[State, Any]:
        state, seen = segment(carry[0], index)
        return state, jax.tree.map(lambda all, one: all.at[index].set(one), carry[1], seen)

    shapes = (
        jax.eval_shape(lambda: segment(state, count)[1]) if plan.log else (measured(state), None)
    )
    empty = jax.tree.map(lambda one: jnp.zeros((plan.stops, *one.shape), one.dtype), shapes)
    state, recorded = lax.fori_loop(jnp.zeros_like(count), count, record, (state, empty))
    return state, recorded, lanes.vmap(_diagnostics)(state)


def _diagnostics(state: State) -> tuple[dict[str, Array], dict[str, Array]]:
    """The numbers to report, and any broken densities."""
    own, watched = state.policy.diagnostics(), state.watch.diagnostics() if state.watch else {}
    if taken := sorted(own.keys() & watched.keys()):
        raise ValueError(f"stop= reports {taken[0]!r} itself. Rename the policy's diagnostic.")
    return own | watched, broken_densities(state.policy)


def _play_batch(plan: Plan, state: State, step: Array, rounds: Array) -> tuple[State, Rows]:
    first = step * plan.batch
    last = jnp.minimum(first + plan.batch, rounds)
    if plan.batch == 1:
        environment, fault, rows, prompt, metrics = _play_round(state, state.environment, first)
    else:
        environment, (rows, prompt), metrics, fault = _play_rounds(plan, state, first, last)
    watch = state.watch and state.watch.update(prompt or rows, environment, first, last)
    # Kahan's summation: in float32, a million additions of 0.1 would be 1% off.
    added = {name: value - state.carries[name] for name, value in metrics.items()}
    totals = {name: state.totals[name] + value for name, value in added.items()}
    stepped = state._replace(
        policy=state.policy.update(_key(state, "update", first), rows),
        environment=environment,
        pulls=rows.added_to(state.pulls, np.int32(1)),
        fault=jnp.minimum(state.fault, fault),
        totals=totals,
        carries={name: (totals[name] - state.totals[name]) - added[name] for name in added},
        watch=watch,
    )
    return stepped, rows


def _play_rounds(plan: Plan, state: State, first: Array, last: Array) -> tuple[Any, ...]:
    """Play rounds that share one posterior: many at once, unless each changes the environment."""
    changes = []

    def play(environment: Environment, round: Array) -> tuple[Environment, Any]:
        stepped, fault, rows, prompt, metrics = _play_round(state, environment, round)
        changes.append(stepped is not environment)
        real = round < last
        if changes[-1]:
            stepped = jax.tree.map(
                lambda new, old: old if new is old else jnp.where(real, new, old),
                stepped,
                environment,
            )
        return stepped, (
            [each and each._replace(valid=each.valid & real) for each in (rows, prompt)],
            {name: jnp.where(real, value, 0) for name, value in metrics.items()},
            jnp.where(real, fault, NO_FAULT),
        )

    def play_piece(rounds: Array) -> Any:
        played = lanes.vmap(lambda round: play(state.environment, round)[1])(Lanes(rounds))
        return jax.tree.map(
            lambda leaf: jnp.moveaxis(lanes.spread(leaf, plan.piece).data, -1, 0),
            played,
            is_leaf=is_lanes,
        )

    pieces = -(-plan.batch // plan.piece)
    rounds = first + jnp.arange(pieces * plan.piece, dtype="int32")
    jax.eval_shape(play, state.environment, first)
    if changes[0]:
        environment, played = lax.scan(play, _promoted(play, state.environment, first), rounds)
    elif pieces == 1:
        environment, played = state.environment, play_piece(rounds)
    else:
        environment, played = state.environment, lax.map(play_piece, rounds.reshape(pieces, -1))
        played = jax.tree.map(_merge_first_axes, played)
    rows = jax.tree.map(lambda leaf: _merge_first_axes(leaf[: plan.batch]), played[0])
    metrics = {name: values.sum() for name, values in played[1].items()}
    return environment, rows, metrics, played[2].min()


def _play_round(
    state: State, environment: Environment, round: Array
) -> tuple[Environment, Array, Rows, Rows | None, dict[str, Array]]:
    """The next environment, any fault, the rows that arrive, and the metrics. The second rows are
    this round's own, if a watch needs them and the first came late.
    """
    context = Context(round, environment.features(_key(state, "features", round), round))
    decision = _checked(state.policy.act(_key(state, "act", round), context, state.space), state)
    key, prompt = _key(state, "step", round), None
    if state.watch and (undelayed := environment.without_delay()) is not environment:
        prompt = undelayed.step(key, context, decision)[1]
    environment, rows, metrics = environment.step(key, context, decision)
    reported = metrics | environment.levels()
    if environment.measure not in reported or any(map(jnp.ndim, reported.values())):
        raise TypeError(
            f"{type(environment).__name__}.step must return metrics that are single numbers and "
            f"include {environment.measure!r}. envs.regret_metrics makes them."
        )
    if rows.round is None:
        rows = rows._replace(round=jnp.full(rows.arm.shape, round))
    metrics = {name: jnp.asarray(value, float) for name, value in metrics.items()}
    return environment, _fault(state, context, decision, rows), rows, prompt, metrics


def _key(state: State, stream: str, round: Array) -> Array:
    return threefry.shifted(state.streams[stream], round)


def _checked(decision: Any, state: State) -> Decision:
    name, space = type(state.policy).__name__, state.space
    if not isinstance(decision, Decision):
        raise TypeError(
            f"{name}.act must return a Decision, such as Decision(space.best(key, scores))."
        )
    arm = jnp.atleast_1d(decision.arm)
    if arm.shape != (space.slots,) or not jnp.issubdtype(arm.dtype, jnp.integer):
        raise TypeError(
            f"{name}.act must choose {space.slots} integer arm(s), but it chose an array of "
            f"{arm.dtype} with shape {arm.shape}. Use space.best or space.random."
        )
    if decision.probs is not None and jnp.shape(decision.probs) not in (
        (space.arms,),
        (space.slots, space.arms),
    ):
        raise TypeError(
            f"{name}.act must give one probability for each of the {space.arms} arms, or none, but "
            f"its probs have shape {jnp.shape(decision.probs)}."
        )
    return decision._replace(arm=arm.astype("int32"))


def _fault(state: State, context: Context, decision: Decision, rows: Rows) -> Array:
    arms = state.space.arms
    flags = [
        (BAD_REWARD, rows.valid & ~jnp.isfinite(part)) for part in jax.tree.leaves(rows.reward)
    ]
    flags.append((BAD_ARM, ((decision.arm < 0) & (decision.arm != EMPTY)) | (decision.arm >= arms)))
    for part in (*state.policy.parts(), *state.environment.parts()):
        if isinstance(part, Program) and part.looks_up_features:
            every_arm = jnp.arange(arms, dtype="int32")
            is_stray = strays(part, every_arm, context.x, by_features=True)
            flags.append((BAD_FEATURES, jnp.asarray(is_stray)))
    fault, first = jnp.asarray(NO_FAULT), context.round.astype("uint32") * np.uint32(len(FAULTS))
    for kind, found in flags:
        fault = jnp.where(
            found[0] if found.size == 1 else found.any(), first + np.uint32(kind), fault
        )
    return fault


def _settled(plan: Plan, state: State) -> State:
    """Give the state the types that a batch leaves it with, and lanes wherever a batch changes it.

    The rest, such as priors and tables, stays shared.
    """
    kept: list[bool] = []

    def play(state: State, zero: Array) -> tuple[State]:
        stepped = _play_batch(plan._replace(batch=1), state, zero, zero + 1)[0]
        _check_same_shapes(state, stepped)
        kept[:] = [
            new is old for new, old in zip(*map(jax.tree.leaves, (stepped, state)), strict=True)
        ]
        return (stepped,)

    state = _promoted(play, state, jnp.zeros((), "int32"))
    if plan.lanes == 1:
        return state
    leaves, structure = jax.tree.flatten(state, is_leaf=is_lanes)
    spread = [
        x if same else lanes.spread(x, plan.lanes) for x, same in zip(leaves, kept, strict=True)
    ]
    return jax.tree.unflatten(structure, spread)


def _promoted(play: Any, tree: Any, *arguments: Any) -> Any:
    """Widen types until `play` keeps them, so that zeros made as integers can take floats."""
    while True:
        before = jax.tree.leaves(tree)
        after = jax.tree.leaves(jax.eval_shape(play, lanes.one_lane(tree), *arguments)[0])
        if all(old.dtype == new.dtype for old, new in zip(before, after, strict=True)):
            return tree
        wider = [
            old if old.dtype == new.dtype else old.astype(jnp.promote_types(old.dtype, new.dtype))
            for old, new in zip(before, after, strict=True)
        ]
        tree = jax.tree.unflatten(jax.tree.structure(tree), wider)
        if all(old.dtype == new.dtype for old, new in zip(before, wider, strict=True)):
            return tree


def _check_same_shapes(before: State, after: State) -> None:
    for part, method in (("policy", "update"), ("environment", "step")):
        old, new = (jax.tree.leaves_with_path(getattr(state, part)) for state in (before, after))
        old_shapes, new_shapes = (
            {jax.tree_util.keystr(p): jnp.shape(x) for p, x in t} for t in (old, new)
        )
        name = type(getattr(before, part)).__name__
        if type(getattr(after, part)) is not type(getattr(before, part)):
            raise TypeError(
                f"{name}.{method} must return the next {part}, as self.replace(...) does."
            )
        for field in old_shapes | new_shapes:
            if old_shapes.get(field) != new_shapes.get(field):
                raise TypeError(
                    f"{name}.{method} changes the shape of {field} from {old_shapes.get(field)} to "
                    f"{new_shapes.get(field)}. Give it its final shape in prepare or reset."
                )
        if len({jax.tree.structure(getattr(state, part)) for state in (before, after)}) > 1:
            raise TypeError(f"{name}.{method} changes a static field. Only arrays can change.")


def _like(old: Any, new: Any) -> Any:
    if is_lanes(old):
        return Lanes(lanes.spread(new, old.data.shape[-1]).data.astype(old.data.dtype))
    return new.astype(old.dtype) if hasattr(new, "astype") else jnp.asarray(new, old.dtype)


def _merge_first_axes(array: Array) -> Array:
    return array.reshape(-1, *array.shape[2:])


def _narrowed(array: Any) -> Array:
    array = jnp.asarray(array)
    narrow = {"float64": "float32", "int64": "int32"}.get(str(array.dtype))
    return array if narrow is None else array.astype(narrow)
