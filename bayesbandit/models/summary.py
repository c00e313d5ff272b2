"""A belief as a table by arm."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from bayesbandit.backend import lanes, threefry
from bayesbandit.beliefs.exact import Revalued
from bayesbandit.beliefs.marginals import Continuous, Draws
from bayesbandit.core import Belief, Context, Joint
from bayesbandit.data import checks, labelling, tables
from bayesbandit.inference.particles import Particles
from bayesbandit.inference.weighted import WeightedDraws
from bayesbandit.models.binding import Layout
from bayesbandit.models.observations import Population
from bayesbandit.tracing import Latents, Program
from bayesbandit.tracing.conjugacy import assemble

FEWEST_DRAWS = 4000
_MOST_DRAWS, _CELLS = 2**18, 2**23
_COMPARED_DRAWS, _FEWEST_MAXIMA = 2**15, 32
_POPULATION_CELLS = 2**30


def summarise(
    belief: Belief,
    layout: Layout,
    key: np.ndarray,
    x: Any,
    level: float,
    *,
    control: Any = None,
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
    width = max(len(labels), belief.width)
    is_separate = belief.has_independent_arms() and not (needs_draws or control is not None)
    fewest = _FEWEST_MAXIMA if is_separate else FEWEST_DRAWS
    count = int(np.clip(_CELLS // width, fewest, FEWEST_DRAWS if rough else _MOST_DRAWS))
    with lanes.settings():
        source = belief
        if isinstance(x, Population):
            rows, averaged = _thinned(x, len(labels), rough), lanes.jit(_averaged, static=(2, 3))
            source = averaged(belief, key, len(labels), layout.places, layout.program, rows)
            x, count = None, 0
        columns, joint = jax.device_get(
            lanes.jit(_summarise, static=(5,))(source, key, x, available, tail, count)
        )
    names = ["mean", "sd", "lower", "upper", "prob_best", "expected_loss"]
    table = pd.DataFrame(dict(zip(names, columns, strict=True)), tables.arm_index(labels))
    if base is not None:
        table = table.assign(**_against(joint, columns[0], base, tail))
    return table, joint


def draw_latents(belief: Any, key: jax.Array, places: Any) -> Latents:
    """Draws of each latent, on the last axis. An approximate posterior's keep its weights."""
    key = threefry.wrap(key)
    if isinstance(belief, Particles):
        return lanes.over_particles(belief.latents_at, belief.cloud.positions)
    if isinstance(belief, WeightedDraws):
        return lanes.over_keys(belief.latents, key, FEWEST_DRAWS)
    return lanes.over_keys(lambda key: assemble(places, belief.parameters(key)), key, FEWEST_DRAWS)


def expected(program: Program, latents: Latents, x: Any) -> jax.Array:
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
    belief: Belief, key: jax.Array, arms: int, places: Any, program: Program | None, rows: Any
) -> Joint:
    x, weights, count = rows
    latents = {} if program is None else draw_latents(belief, key, places)
    size = next(iter(latents.values())).shape[-1] if latents else FEWEST_DRAWS

    def at(features: jax.Array) -> jax.Array:
        if program is not None:
            return expected(program, latents, features)
        context = Context(jnp.int32(0), features)
        return lanes.over_keys(lambda key: belief.sample(key, context), threefry.wrap(key), size)

    def add(row: jax.Array, total: jax.Array) -> jax.Array:
        return total + weights[row] * at(jnp.broadcast_to(x[row], (arms, *x.shape[1:])))

    draws = jax.lax.fori_loop(0, count, add, jnp.zeros((arms, size)))
    is_weighted = isinstance(belief, Particles)
    return Joint(draws, belief.cloud.weights if is_weighted else jnp.full(size, 1 / size))  # type: ignore[attr-defined]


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


def _summarise(
    belief: Any, key: jax.Array, x: Any, available: Any, tail: Any, count: int
) -> tuple[Any, Joint]:
    key, context = threefry.wrap(key), Context(jnp.int32(0), x)
    if isinstance(belief, Joint):
        sampled = Draws(*belief)
    elif isinstance(belief, WeightedDraws):
        sampled = belief.marginals(context)
    else:
        draws = lanes.over_keys(lambda key: belief.sample(key, context), key, count)
        sampled = Draws(draws, jnp.full(count, 1 / count))
    is_exact = not isinstance(belief, Joint | WeightedDraws | Revalued)
    arms = belief.marginals(context) if is_exact else sampled
    quantiles = arms if arms.has_exact_quantiles else sampled
    joint = Joint(sampled.draws, sampled.weights)
    contest = joint.among(available)
    if isinstance(arms, Continuous) and belief.has_independent_arms():
        nodes = 2 * int(np.clip(_CELLS // (32 * len(joint.draws)), 32, 1024))
        best = arms.best_probs(nodes, available)
    else:
        best = contest.wins().sum(axis=1)
    losses = jnp.maximum(contest.draws.max(axis=0) - joint.draws, 0)
    loss = (losses * joint.weights).sum(axis=1)
    if 0 < count < FEWEST_DRAWS:  # exact means make up for the few draws
        loss = jnp.maximum(loss + sampled.mean() - arms.mean(), 0)
    columns = (
        arms.mean(),
        arms.sd(),
        *jax.vmap(quantiles.upper)(jnp.array([1 - tail, tail])),
        best,
        loss,
    )
    return columns, joint
