"""NumPyro's No-U-Turn sampler, warm-started from the last fit."""

from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from numpyro.infer.hmc import hmc

from bayesbandit.data import checks
from bayesbandit.inference.engine import (
    Cloud,
    Engine,
    Fit,
    Refit,
    Unabsorbed,
    centred,
    checked_draws,
    checked_schedule,
    likeliest,
    non_centred,
    robust_spread,
)
from bayesbandit.inference.history import LONGEST_CHUNK
from bayesbandit.inference.target import Target
from bayesbandit.tracing.coordinates import Coordinates, Frame

_ATTEMPTS, _STRETCH = 3, 50  # a fit can be interrupted after each stretch of transitions
_STATISTICS = {
    "diverging": "diverging",
    "acceptance_rate": "accept_prob",
    "n_steps": "num_steps",
    "energy": "energy",
}


class _Run(NamedTuple):
    """The chains run in turn. This `attempt` is at that `chain`, which has made so many `moves`.

    `draws[P, D]` and `statistics[P]` hold one chain after another.
    """

    attempt: Array
    chain: Array
    moves: Array
    sampler: Any
    starts: Array
    variance: Array
    draws: Array
    statistics: dict[str, Array]
    troubles: dict[str, Array]


class NUTS(Engine):
    """Markov chains that restart from the last fit's draws.

    A run with divergences, or whose chains disagree, is repeated up to twice with smaller steps
    and more thinning. Hierarchical sites are sampled in non-centred form.

    Parameters
    ----------
    draws, warmup, chains
        The draws over all chains, and each chain's warm-up steps. The defaults are 4,000, 500 and 4
        in a fit, and 256, 60 and 1 in a simulation.
    refit_below
        Between refits, draws are reweighted by the new rows. This is the effective sample size, as
        a share of the draws, that sets off a refit.
    refit_every
        Refit after this many rows instead, and leave the draws as they are in between.
    target_accept, dense_mass
        As in NumPyro.
    """

    draws: int | None = eqx.field(static=True)
    refit_below: float
    refit_every: int | None
    warmup: Any = eqx.field(static=True)
    chains: Any = eqx.field(static=True)
    target_accept: float
    dense_mass: bool = eqx.field(static=True)
    stretch: int = eqx.field(static=True, default=2**30, repr=False)
    troubles: ClassVar[dict[str, str]] = {
        "divergent": "NUTS had divergent transitions",
        "unconverged": "the NUTS chains disagree (high R-hat)",
    }

    def __init__(
        self,
        draws: int | None = None,
        warmup: int | None = None,
        chains: int | None = None,
        *,
        refit_below: float = 0.5,
        refit_every: int | None = None,
        target_accept: float = 0.85,
        dense_mass: bool = False,
    ) -> None:
        self.draws = checked_draws("draws", draws)
        self.warmup = None if warmup is None else checks.count("warmup", warmup, most=10**6)
        self.chains = None if chains is None else checks.count("chains", chains, most=64)
        self.refit_below, self.refit_every = checked_schedule(refit_below, refit_every)
        self.target_accept = checks.number("target_accept", target_accept, least=0.1, most=0.999)
        self.dense_mass = bool(dense_mass)

    def sized(self, dimension: int, thorough: bool) -> Self:
        draws, warmup, chains = (4000, 500, 4) if thorough else (256, 60, 1)
        chains = self.chains or chains
        half = max(2, -(-(self.draws or draws) // (2 * chains)))
        sized = self.replace(draws=2 * half * chains, warmup=self.warmup or warmup, chains=chains)
        return sized.replace(stretch=_STRETCH) if thorough else sized

    def start(self, coordinates: Coordinates, key: Array, cloud: Cloud) -> dict[str, Array]:
        kinds: dict[str, Any] = {"diverging": bool, "n_steps": "int32"}
        return {
            name: jnp.zeros(cloud.log_weights.size, kinds.get(name, float)) for name in _STATISTICS
        }

    def count_chains(self) -> int:
        return self.chains

    def statistics(self, state: dict[str, Array]) -> dict[str, Array]:
        return state

    def refit(
        self, key: Array, state: Any, target: Target, cloud: Cloud, news: Unabsorbed
    ) -> Refit:
        coordinates, frame = target.coordinates, Frame.non_centred(target.coordinates.size)
        previous = non_centred(coordinates, cloud.positions)
        (dimension, size), length = previous.shape, previous.shape[1] // self.chains
        begin, transition = hmc(lambda v: -target.log_density(v, frame, LONGEST_CHUNK), algo="NUTS")

        def started(run: _Run) -> Any:
            return begin(
                run.starts[run.chain],
                self.warmup,
                step_size=0.5,
                inverse_mass_matrix=jnp.diag(run.variance) if self.dense_mass else run.variance,
                dense_mass=self.dense_mass,
                target_accept_prob=1 - (1 - self.target_accept) / 4.0**run.attempt,
                regularize_mass_matrix=self.dense_mass,
                rng_key=jax.random.fold_in(jax.random.fold_in(key, run.attempt), run.chain),
            )

        def moves_in_chain(run: _Run) -> Array:
            return self.warmup + 1 + (length - 1) * 2**run.attempt

        def moved(run: _Run, end: Array) -> _Run:
            def move(number: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
                sampler = transition(carry[0])
                # Warm-up and thinned draws are overwritten by the one that is kept.
                slot = jnp.maximum(-((self.warmup - number) >> run.attempt), 0)
                seen = {name: getattr(sampler, field) for name, field in _STATISTICS.items()}
                put = partial(_put, run.chain * length + slot)
                return sampler, *jax.tree.map(put, carry[1:], (sampler.z, seen))

            carry = run.sampler, run.draws, run.statistics
            sampler, draws, statistics = lax.fori_loop(run.moves, end, move, carry)
            return run._replace(sampler=sampler, draws=draws, statistics=statistics)

        def judged(run: _Run) -> _Run:
            by_chain = run.draws.reshape(self.chains, length, dimension)
            # Short chains' R-hat is noisy, and is allowed that noise.
            troubles = {
                "divergent": run.statistics["diverging"].any(),
                "unconverged": ~(_split_rhat(by_chain).max() < 1.02 + 40 / size),
            }
            return run._replace(
                attempt=run.attempt + 1,
                chain=jnp.zeros_like(run.chain),
                starts=by_chain[:, -1],
                variance=robust_spread(run.draws.T)[1] ** 2,
                troubles=troubles,
            )

        def step(run: _Run) -> _Run:
            # NumPyro's kernel works only after `begin`, so every step calls that.
            sampler = jax.tree.map(partial(jnp.where, run.moves == 0), started(run), run.sampler)
            end = jnp.minimum(run.moves + self.stretch, moves_in_chain(run))
            run = moved(run._replace(sampler=sampler), end)
            is_over = end == moves_in_chain(run)
            run = run._replace(chain=run.chain + is_over, moves=jnp.where(is_over, 0, end))
            return lax.cond(run.chain == self.chains, judged, lambda same: same, run)

        def is_troubled(run: _Run) -> Array:
            return jnp.stack([*run.troubles.values()]).any() & (run.attempt < _ATTEMPTS)

        def result(last: _Run) -> Fit:
            draws = centred(coordinates, last.draws.T)
            return Fit(Cloud.even(draws), last.statistics, last.troubles)

        def progress(run: _Run) -> Array:
            return (run.chain + run.moves / moves_in_chain(run)) / self.chains

        zero = jnp.zeros((), "int32")
        first = _Run(
            *(zero, zero, zero, None),
            starts=previous[:, likeliest(cloud, news, self.chains)].T,
            variance=robust_spread(previous)[1] ** 2,
            draws=jnp.zeros((size, dimension)),
            statistics=state,
            troubles=dict.fromkeys(self.troubles, jnp.asarray(True)),
        )
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(started, first))
        return Refit(first._replace(sampler=blank), is_troubled, step, result, progress)


def _put(index: Array, values: Array, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(values, value.astype(values.dtype), index, 0)


def _split_rhat(draws: Array) -> Array:
    """Gelman and Rubin's statistic `[D]` over the halves of chains `[chains, length, D]`."""
    halves = draws.reshape(2 * len(draws), -1, draws.shape[-1])
    within = halves.var(axis=1, ddof=1).mean(axis=0)
    return jnp.sqrt(1 - 1 / halves.shape[1] + halves.mean(axis=1).var(axis=0, ddof=1) / within)
