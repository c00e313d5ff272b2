"""A policy made ready for one set-up, and its state after some rows."""

import copy
import dataclasses
import inspect
import math
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesbandit.backend import lanes, threefry
from bayesbandit.core import (
    EMPTY,
    Belief,
    Context,
    Policy,
    Problem,
    Rows,
    Space,
    Support,
    total_cost,
)
from bayesbandit.core.belief import JOINT_DRAWS
from bayesbandit.core.problem import UnsuitedRewards
from bayesbandit.data import checks
from bayesbandit.designs.floors import restricted
from bayesbandit.inference import fitting
from bayesbandit.inference.weighted import broken_densities, check_densities
from bayesbandit.models import observations, totals
from bayesbandit.models.binding import Binding, Layout
from bayesbandit.policies import Discounted
from bayesbandit.policies.learning import believers, model_of, models_of
from bayesbandit.policies.wrappers import probs_of
from bayesbandit.spaces import Offered
from bayesbandit.storage import identity
from bayesbandit.storage.ledger import Setup

_CHOICE_CELLS = 2**20
_MOST_AT_ONCE = 4**8  # rows; with few sizes, few programs are compiled


class PolicyState(NamedTuple):
    """A policy's arrays, and the rows and the observations that it has seen.

    The arrays are kept flat, as a call on nested modules would spend its time unpacking them.
    """

    arrays: list[Any]
    rows: int = 0
    observations: float = 0.0


def _prepared(policy: Policy, problem: Problem) -> tuple[Policy, Problem]:
    """Rewards are not known beforehand, so they are narrowed to those that the policy can take."""
    try:
        return policy.prepare(problem), problem
    except UnsuitedRewards as refusal:
        allowed, rewards = refusal.allowed, problem.rewards
        is_narrower = isinstance(rewards, Support) and (
            isinstance(allowed, dict) or rewards.covers(allowed)
        )
        if not is_narrower or allowed == rewards:
            raise
    return _prepared(policy, dataclasses.replace(problem, rewards=allowed))


class Deployment:
    """A policy prepared for an experiment's arms and features, with its compiled steps.

    It holds no data itself: each method takes a `PolicyState`, and `learn` returns the next.
    """

    def __init__(self, policy: Policy, space: Space, setup: Setup) -> None:
        self.setup, self.space = setup, space.over(setup.labels).for_masks()
        model, schema = model_of(policy), setup.features
        if model and model.needs_arm_features and schema and schema.per_arm is None:
            schema = schema._replace(per_arm=True)
        anything = Problem(setup.labels, self.space, horizon=setup.horizon, live=True)
        with lanes.settings():
            prepared, problem = _prepared(policy, anything.with_schema(schema))
            start = fitting.started(prepared, threefry.key_words(setup.seed, 0))
        self.bindings = [each.binding(problem) for each in models_of(policy)]
        self.binding: Binding | None = None
        self.layout = Layout("The belief", setup.labels, schema)
        if model is not None:
            self.binding = copy.copy(self.bindings[0])
            self.binding.labels = setup.labels
            self.binding.schema = schema if model.takes_features else None
            self.layout = self.binding.layout
            problem = dataclasses.replace(problem, revalued=self.binding.program.overrides_mean)
        self.problem, self.sites = problem, self.binding.sites if self.binding else ("reward",)
        self.support = problem.rewards if isinstance(problem.rewards, Support) else Support()
        arrays, self._structure = jax.tree.flatten((start, self.space.as_arrays()))
        self.start, self._kernels = PolicyState(arrays), _kernels(self._structure)
        self.is_discounted = any(isinstance(part, Discounted) for part in start.parts())
        cost = self._cost = total_cost(start)
        row_width = max(problem.arms * cost.needs_probs, math.prod(problem.x_shape or ()))
        self._rows_at_once = min(fitting.rows_at_once(start, row_width), _MOST_AT_ONCE)
        draws = max(cost.draws, JOINT_DRAWS)
        self._choices_at_once = fitting.padded_size(_CHOICE_CELLS // (problem.arms * draws), 4)
        self._words = threefry.key_words(setup.seed, 1).tolist()

    @cached_property
    def code(self) -> str:
        """A digest of all the code behind a state's arrays, so that no edit leaves them stale."""
        parts = [identity.build(), *(identity.model_digest(b.program) for b in self.bindings)]
        if not self._cost.is_iterative:  # an engine's code is ours, and slow to trace
            rows = self.as_rows(np.zeros(1, self.setup.row_type), np.zeros((1, self.space.arms)))

            def update(policy: Policy, rows: Rows) -> Policy:
                return policy.update(threefry.seed_key(0), rows)

            parts.append(identity.code_digest(update, self.policy(self.start), rows))
        return identity.digest(*parts, *self.start.arrays)

    @cached_property
    def reads_features(self) -> bool:
        """Whether its choices depend on a visitor's features."""
        if (features := self.setup.features) is None:
            return False
        arms, per_arm = self.space.arms, bool(features.per_arm)
        x = lanes.Lanes(np.zeros((*(arms,) * per_arm, *features.shape, 2)))
        kernel = self._kernels.probs if self.space.is_single else self._kernels.act
        arguments = (
            self.start.arrays,
            self._clock(self.start, 0),
            per_arm,
            np.ones(arms, bool),
            x,
            None,
        )
        with lanes.settings():
            return lanes.is_lanes(jax.eval_shape(lambda: inspect.unwrap(kernel)(*arguments)))

    def policy(self, state: PolicyState) -> Policy:
        return jax.tree.unflatten(self._structure, jax.device_get(state.arrays))[0]

    def belief(self, state: PolicyState) -> Belief:
        """What the policy's model, or the belief that it was given, now holds."""
        return believers(self.policy(state))[0].belief

    def as_rows(self, rows: np.ndarray, vectors: np.ndarray) -> Rows:
        """A ledger's rows, as a policy takes them."""
        return _unpacked(self.sites, *self._packed(rows, vectors, len(rows)))

    def learn(
        self, state: PolicyState, rows: np.ndarray, vectors: np.ndarray
    ) -> tuple[PolicyState, list[str]]:
        """The state after some of a ledger's rows, and what may be wrong with its fit."""
        seen = state.rows + len(rows), state.observations + rows["count"].sum()
        ignores_order = not (self.is_discounted or self._cost.needs_probs)
        if self._cost.is_iterative and ignores_order:
            rows = totals.pooled(rows, self.binding)
        rows, arrays = totals.as_pulls(rows, self.binding), state.arrays
        with lanes.settings():
            if self._cost.is_iterative and len(rows):
                keys = partial(threefry.key_words, self.setup.seed, 2, state.rows)
                new = self.as_rows(rows, vectors)
                if len(rows) > 1 and ignores_order:
                    new = fitting.merged(new, keys(7, 0))
                policy, troubles = fitting.absorb(self.policy(state), new, keys)
                return PolicyState(
                    jax.tree.leaves((policy, self.space.as_arrays())), *seen
                ), troubles
            size = min(fitting.padded_size(len(rows), 4), self._rows_at_once)
            for start in range(0, len(rows), size):
                packed = self._packed(rows[start : start + size], vectors, size)
                arrays = self._kernels.update(
                    arrays, self._clock(state, start), self.sites, *packed
                )
        state = PolicyState(arrays, *seen)
        if self._cost.draws:
            check_densities(broken_densities(self.policy(state)))
        return state, []

    def probs(self, state: PolicyState, available: np.ndarray, x: np.ndarray | None) -> np.ndarray:
        """Probabilities `[1 or N, K]`, given `available[1 or N, K]` and `x[1 or N, ...]`."""
        probs = self._each(self._kernels.probs, state, available, x, None)
        total = probs.sum(axis=1, keepdims=True)
        if not (probs.min() >= 0 and abs(total - 1).max() < 1e-4):
            raise self._no_choice()
        return probs / total

    def actions(
        self, state: PolicyState, available: np.ndarray, x: Any, rounds: np.ndarray
    ) -> np.ndarray:
        """The arms `[N, M]` of an action for each of `rounds`."""
        arms = self._each(self._kernels.act, state, available, x, rounds)
        arms = np.broadcast_to(arms, (len(rounds), self.space.slots))
        allowed = np.take_along_axis(available, np.clip(arms, 0, self.space.arms - 1), axis=1)
        if not ((arms == EMPTY) | (allowed & (arms >= 0) & (arms < self.space.arms))).all():
            raise self._no_choice()
        return arms

    def _each(self, kernel: Any, state: PolicyState, *columns: Any) -> np.ndarray:
        """Run a kernel on rows, some of whose columns have one entry that all of them share."""
        count = max(len(column) for column in columns if column is not None)
        size = min(fitting.padded_size(count, 4), self._choices_at_once)
        results: list[np.ndarray] = []
        per_arm = bool(self.setup.features and self.setup.features.per_arm)

        def part(column: Any, start: int) -> Any:
            if column is None or len(column) == 1:
                return None if column is None else column[0]
            index = np.minimum(np.arange(start, start + size), count - 1)
            return column[start] if size == 1 else lanes.Lanes(np.moveaxis(column[index], 0, -1))

        with lanes.settings():
            for start in range(0, count, size):
                parts = [part(column, start) for column in columns]
                result = kernel(state.arrays, self._clock(state, 0), per_arm, *parts)
                if not lanes.is_lanes(result) and (size > 1 or count == 1):
                    return np.asarray(result)[None]  # the policy ignores what varies
                if not results:
                    checks.memory(f"{count:,} choices", 24.0 * count * self.space.arms, "Lower n.")
                results.append(np.asarray(result.data).T if size > 1 else np.asarray(result)[None])
        return np.concatenate(results)[:count]

    def _clock(self, state: PolicyState, step: int) -> np.ndarray:
        """A key's words, where to fold it, and the number of rounds that have had rewards."""
        return np.array(
            [*self._words, state.rows + step, state.observations // self.space.slots], "i8"
        )

    def _packed(self, rows: np.ndarray, vectors: np.ndarray, size: int) -> tuple[Any, Any, Any]:
        """Rows as few arrays as possible, since each costs a transfer. Padding has count 0."""
        real = len(rows)
        rows = rows if real == size else rows[np.arange(size) % real]
        numbers = np.empty((4 + len(self.sites), size))
        numbers[:4] = rows["arm"], rows["count"], rows["round"], rows["span"]
        numbers[1, real:] = 0
        numbers[4:] = rows["reward"].T
        if self.binding is not None and self.binding.program.has_masks:
            rewards = dict(zip(self.sites, numbers[4:], strict=True))
            numbers[4:] = list(observations.filled(self.binding, rewards).values())
        probs = np.zeros((size, self.space.arms)) if self._cost.needs_probs else None
        if probs is not None:
            known = rows["vector"] >= 0
            probs[known, : vectors.shape[1]] = vectors[rows["vector"][known]]
        return numbers, np.ascontiguousarray(rows["x"]) if self.setup.features else None, probs

    def _no_choice(self) -> ArithmeticError:
        return ArithmeticError(
            "The policy found no valid choice. Check that the available arms allow an action that "
            "meets any constraints, and that no score is NaN. Nothing was recorded."
        )


def _unpacked(sites: tuple[str, ...], numbers: Any, x: Any, probs: Any) -> Rows:
    arm, count, round, span, *rewards = numbers
    reward = dict(zip(sites, rewards, strict=True)) if len(sites) > 1 else rewards[0]
    return Rows(
        arm.astype("int32"), reward, count > 0, x, probs, count, round.astype("int64"), span
    )


class _Kernels(NamedTuple):
    """A policy's compiled steps."""

    update: Callable[..., Any]
    probs: Callable[..., Any]
    act: Callable[..., Any]


@lru_cache(maxsize=64)
def _kernels(structure: Any) -> _Kernels:
    """Compiled functions of the flat arrays of a policy and its space."""

    def key_of(clock: jax.Array, purpose: int, position: Any) -> jax.Array:
        key = threefry.fold_in(threefry.wrap(clock[:2].astype("uint32")), purpose)
        return threefry.fold_in(threefry.fold_in(key, position >> 32), position)

    def update(arrays: Any, clock: jax.Array, sites: tuple[str, ...], *packed: Any) -> list[Any]:
        policy, space = jax.tree.unflatten(structure, arrays)
        rows = _unpacked(sites, *packed)
        return jax.tree.leaves((policy.update(key_of(clock, 0, clock[2]), rows), space))

    def choosing(method: Callable[..., jax.Array]) -> Callable[..., Any]:
        def one(per_arm: bool, arrays: Any, clock: Any, available: Any, x: Any, round: Any) -> Any:
            policy, space = jax.tree.unflatten(structure, arrays)
            x = x if x is None or per_arm else jnp.broadcast_to(x, (space.arms, *x.shape))
            key = key_of(clock, 1, clock[2] if round is None else round)
            return method(policy, key, Context(clock[3], x), Offered(space, available))

        def choose(arrays: Any, clock: jax.Array, per_arm: bool, *columns: Any) -> Any:
            return lanes.vmap(partial(one, per_arm))(arrays, clock, *columns)

        return lanes.jit(choose, static=(2,))

    return _Kernels(
        lanes.jit(update, static=(2,)),
        choosing(lambda policy, *now: restricted(probs_of(policy, *now), now[2])),
        choosing(lambda policy, *now: jnp.atleast_1d(policy.act(*now).arm)),
    )
