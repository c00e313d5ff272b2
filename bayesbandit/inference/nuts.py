"""NumPyro's No-U-Turn sampler, warm-started from the last fit."""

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

_ATTEMPTS = 3
_STATISTICS = {
    "diverging": "diverging",
    "acceptance_rate": "accept_prob",
    "n_steps": "num_steps",
    "energy": "energy",
}


class _Attempt(NamedTuple):
    """One run of the chains."""

    number: Array
    starts: Array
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
        return self.replace(draws=2 * half * chains, warmup=self.warmup or warmup, chains=chains)

    def start(self, coordinates: Coordinates, key: Array, cloud: Cloud) -> dict[str, Array]:
        kinds: dict[str, Any] = {"diverging": bool, "n_steps": "int32"}
        return {
            name: jnp.zeros(cloud.log_weights.size, kinds.get(name, float)) for name in _STATISTICS
        }

    def count_chains(self) -> int:
        return self.chains

    def statistics(self, state: dict[str, Array]) -> dict[str, Array]:
        return state

    def refit(self, key: Array, state: Any, target: Target, cloud: Cloud, news: Unabsorbed) -> Fit:
        coordinates, frame = target.coordinates, Frame.non_centred(target.coordinates.size)
        previous = non_centred(coordinates, cloud.positions)
        (dimension, size), length = previous.shape, previous.shape[1] // self.chains
        begin, step = hmc(
            lambda vector: -target.log_density(vector, frame, LONGEST_CHUNK), algo="NUTS"
        )

        def run(attempt: _Attempt) -> _Attempt:
            variance = robust_spread(attempt.draws)[1] ** 2
            thinning = 2**attempt.number

            def chain(start: tuple[Array, Array]) -> tuple[Array, dict[str, Array]]:
                sampler = begin(
                    start[0],
                    self.warmup,
                    step_size=0.5,
                    inverse_mass_matrix=jnp.diag(variance) if self.dense_mass else variance,
                    dense_mass=self.dense_mass,
                    target_accept_prob=1 - (1 - self.target_accept) / 4.0**attempt.number,
                    regularize_mass_matrix=self.dense_mass,
                    rng_key=start[1],
                )

                def draw(sampler: Any, index: Array) -> tuple[Any, Any]:
                    steps = jnp.where(index == 0, self.warmup + 1, thinning)
                    sampler = lax.fori_loop(0, steps, lambda _, s: step(s), sampler)
                    seen = {name: getattr(sampler, field) for name, field in _STATISTICS.items()}
                    return sampler, (sampler.z, seen)

                return lax.scan(draw, sampler, jnp.arange(length))[1]

            keys = jax.random.split(jax.random.fold_in(key, attempt.number), self.chains)
            draws, seen = lax.map(chain, (attempt.starts, keys))
            seen = {name: values.ravel().astype(state[name].dtype) for name, values in seen.items()}
            # Short chains' R-hat is noisy, and is allowed that noise.
            troubles = {
                "divergent": seen["diverging"].any(),
                "unconverged": ~(_split_rhat(draws).max() < 1.02 + 40 / size),
            }
            flat = draws.reshape(size, dimension).T
            return _Attempt(attempt.number + 1, draws[:, -1], flat, seen, troubles)

        def is_troubled(attempt: _Attempt) -> Array:
            return jnp.stack([*attempt.troubles.values()]).any() & (attempt.number < _ATTEMPTS)

        starts = previous[:, likeliest(cloud, news, self.chains)].T
        unknown = dict.fromkeys(self.troubles, jnp.asarray(True))
        last = lax.while_loop(
            is_troubled, run, _Attempt(jnp.zeros((), "int32"), starts, previous, state, unknown)
        )
        return Fit(Cloud.even(centred(coordinates, last.draws)), last.statistics, last.troubles)


def _split_rhat(draws: Array) -> Array:
    """Gelman and Rubin's statistic `[D]` over the halves of chains `[chains, length, D]`."""
    halves = draws.reshape(2 * len(draws), -1, draws.shape[-1])
    within = halves.var(axis=1, ddof=1).mean(axis=0)
    return jnp.sqrt(1 - 1 / halves.shape[1] + halves.mean(axis=1).var(axis=0, ddof=1) / within)
