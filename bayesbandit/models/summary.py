"""A belief as a table by arm."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from bayesbandit.backend import lanes, threefry
from bayesbandit.core import Belief, Context, Draws, Joint, Marginals, total_cost
from bayesbandit.core.marginals import TAIL_DRAWS
from bayesbandit.data import checks, labelling, tables
from bayesbandit.models.binding import Layout
from bayesbandit.models.observations import Population
from bayesbandit.tracing import Latents, Program
from bayesbandit.tracing.conjugacy import Places, assemble

FEWEST_DRAWS = 4000
_MOST_DRAWS, _CELLS = 2**18, 2**23
_COMPARED_DRAWS, _FEWEST_FOR_MANY_ARMS, _FEWEST_MAXIMA = 2**15, 1000, 32
_POPULATION_CELLS = 2**30
_COLUMNS = ("mean", "sd", "lower", "upper", "prob_best", "expected_loss")


def summarise(
    belief: Belief,
    layout: Layout,
    key: np.ndarray,
    x: Any,
    level: float,
    *,
    control: Any = None,
    top: int | None = None,
    available: np.ndarray | None = None,
    rough: bool = False,
    needs_draws: bool = True,
) -> tuple[pd.DataFrame, Joint]:
    """The columns of `Posterior.summary` but `n`, and the draws behind them.

    `x` is `[K, ...]`, or a `Population`. Only arms that are `available` can be best. Unless it
    `needs_draws`, thousands of independent arms get only enough to place their maximum.
    """
    tail, labels = (1 - checks.level(level)) / 2, layout.labels
    base = None if control is None else labelling.position("control", control, labels)
    width = max(len(labels), total_cost(belief).width)
    top = None if top is None else checks.count("top", top, most=len(labels))
    is_separate = belief.has_independent_arms() and not (needs_draws or top)
    fewest = _FEWEST_MAXIMA if is_separate else _FEWEST_FOR_MANY_ARMS
    fewest = fewest if control is None else FEWEST_DRAWS
    count = int(np.clip(_CELLS // width, fewest, FEWEST_DRAWS if rough else _MOST_DRAWS))
    with lanes.settings():
        if isinstance(x, Population):
            rows, averaged = _thinned(x, len(labels), rough), lanes.jit(_averaged, static=(2, 3))
            arguments = belief, key, len(labels), layout.places, layout.program, rows
            found = lanes.jit(_of_draws, effort="some")(averaged(*arguments), available, tail)
        else:
            of_belief = lanes.jit(_of_belief, effort="some", static=(5,))
            found = of_belief(belief, key, x, available, tail, count)
        columns, joint = jax.device_get(found)
        if "lower" not in columns:
            columns["lower"], columns["upper"] = _interval(joint, tail)
    table = pd.DataFrame({name: columns[name] for name in _COLUMNS}, tables.arm_index(labels))
    if top is not None:
        table["prob_top"] = table["prob_best"] if top == 1 else _in_top(joint, top, available)
    if base is not None:
        table = table.assign(**_against(joint, columns["mean"], base, tail))
    return table, joint


def ranked(table: pd.DataFrame) -> pd.DataFrame:
    """A summary with `prob_top`, from the likeliest arm down."""
    return table.sort_values(["prob_top", "mean"], ascending=False, kind="stable")


def draw_latents(belief: Belief, key: Array, places: Places | None) -> tuple[Latents, Array]:
    """Draws of each latent, on the last axis, and their weights. `places` is a proof's."""
    parameters, weights = belief.parameter_draws(threefry.wrap(key), FEWEST_DRAWS)
    if places is None or belief.cost().is_iterative:  # an engine draws the latents themselves
        return parameters, weights
    latents = lanes.vmap(partial(assemble, places))(jax.tree.map(lanes.Lanes, parameters))
    return {name: values.data for name, values in latents.items()}, weights


def expected(program: Program, latents: Latents, x: Any) -> Array:
    """The expected rewards `[K, S]` under draws of the latents."""
    mapped = lanes.vmap(program.expected_reward)(jax.tree.map(lanes.Lanes, latents), x)
    return lanes.spread(mapped, next(iter(latents.values())).shape[-1]).data


def _thinned(population: Population, arms: int, rough: bool) -> tuple[Any, Any, int]:
    """Evenly spaced rows if there are too many, in arrays of one size; and how many are real."""
    x, weights = population
    cells = FEWEST_DRAWS * arms * max(x[0].size, 1)
    most = int(np.clip(_POPULATION_CELLS // cells // (20 if rough else 1), 256, 2**16))
    if len(x) > most:
        levels = (np.arange(most) + 0.5) / most * weights.sum()
        x, weights = x[weights.cumsum().searchsorted(levels)], np.ones(most)
    return np.resize(x, (most, *x.shape[1:])), np.resize(weights / weights.sum(), most), len(x)


def _averaged(
    belief: Belief, key: Array, arms: int, places: Places | None, program: Program | None, rows: Any
) -> Joint:
    x, weights, count = rows
    even = jnp.full(FEWEST_DRAWS, 1 / FEWEST_DRAWS)
    latents, draw_weights = ({}, even) if program is None else draw_latents(belief, key, places)

    def at(features: Array) -> Array:
        if program is not None:
            return expected(program, latents, features)
        context = Context(jnp.int32(0), features)
        return belief.many_draws(threefry.wrap(key), context, FEWEST_DRAWS).draws

    def add(row: Array, total: Array) -> Array:
        return total + weights[row] * at(jnp.broadcast_to(x[row], (arms, *x.shape[1:])))

    zeros = jnp.zeros((arms, draw_weights.size))
    return Joint(jax.lax.fori_loop(0, count, add, zeros), draw_weights)


def _interval(joint: Any, tail: float) -> Any:
    """The central interval of each arm's draws. NumPy sorts many times faster than XLA."""
    beyond = int(tail * joint.weights.size)
    if np.ptp(joint.weights) or beyond < TAIL_DRAWS:
        return jax.device_get(lanes.jit(_ends, effort="some")(Draws(*joint), tail))
    return np.sort(joint.draws, axis=1)[:, [beyond, -1 - beyond]].T


def _ends(arms: Marginals, tail: float) -> Array:
    return jax.vmap(arms.upper)(jnp.array([1 - tail, tail]))


def _in_top(joint: Any, top: int, available: np.ndarray | None) -> np.ndarray:
    """Each arm's chance of being among the best. Arms that tie for the last places share them."""
    is_open = np.ones(len(joint.draws), bool) if available is None else available
    draws, top = joint.draws[is_open], min(top, is_open.sum())
    last = np.partition(np.ascontiguousarray(draws.T), -top, axis=1)[:, -top]
    arm, draw = np.nonzero(draws >= last)
    is_tied = draws[arm, draw] == last[draw]
    tied, above = (np.bincount(draw, flags, last.size) for flags in (is_tied, ~is_tied))
    shares = np.where(is_tied, ((top - above) / tied)[draw], 1) * joint.weights[draw]
    chances = np.bincount(np.flatnonzero(is_open)[arm], shares, is_open.size)
    return np.minimum(chances, 1)


def _against(joint: Any, means: np.ndarray, base: int, tail: float) -> dict[str, np.ndarray]:
    """Each arm's difference from the control, and that as a share of the control's mean."""
    draws, weights = joint.draws, joint.weights
    chance = (draws > draws[base]) @ weights
    if not np.ptp(weights):
        draws, weights = draws[:, :_COMPARED_DRAWS], weights[:_COMPARED_DRAWS]

    def interval(values: np.ndarray) -> np.ndarray:
        return np.quantile(values, [tail, 0.5, 1 - tail], 1, weights=weights, method="inverted_cdf")

    gaps = draws - draws[base]
    lower, _, upper = interval(gaps)
    # A ratio means nothing if the control's mean may be 0 or less.
    is_positive = (draws[base] > 0) @ weights > (1 - tail / 10) * weights.sum()
    lift = interval(gaps / np.maximum(draws[base], 1e-300)) if is_positive else [np.nan] * 3
    return {
        "prob_better": chance,
        "difference": means - means[base],
        "difference_lower": lower,
        "difference_upper": upper,
        "lift": lift[1],
        "lift_lower": lift[0],
        "lift_upper": lift[2],
    }


def _of_belief(
    belief: Belief, key: Array, x: Array | None, available: Array | None, tail: float, count: int
) -> tuple[dict[str, Array], Joint]:
    context = Context(jnp.int32(0), x)
    joint = belief.many_draws(threefry.wrap(key), context, count)
    arms, best = belief.marginals(context).refined(joint), None
    if belief.has_independent_arms():
        nodes = 2 * int(np.clip(_CELLS // (32 * len(joint.draws)), 32, 1024))
        best = arms.best_probs(nodes, available)
    return _columns(arms, joint, best, available, tail), joint


def _of_draws(joint: Joint, available: Array | None, tail: float) -> tuple[dict[str, Array], Joint]:
    return _columns(Draws(*joint), joint, None, available, tail), joint


def _columns(
    arms: Marginals, joint: Joint, best: Array | None, available: Array | None, tail: float
) -> dict[str, Array]:
    """Mean, sd, chance of being `best` and expected loss; and the interval, if it is exact."""
    sampled, contest = Draws(*joint), joint.among(available)
    best = contest.wins().sum(axis=1) if best is None else best
    loss = (jnp.maximum(contest.draws.max(axis=0) - joint.draws, 0) * joint.weights).sum(axis=1)
    if joint.weights.size < FEWEST_DRAWS:  # exact means make up for the few draws
        loss = jnp.maximum(loss + sampled.mean() - arms.mean(), 0)
    columns = {"mean": arms.mean(), "sd": arms.sd(), "prob_best": best, "expected_loss": loss}
    if arms.has_exact_quantiles:
        columns["lower"], columns["upper"] = _ends(arms, tail)
    return columns
