"""Stochastic variational inference, warm-started and run until the ELBO stops rising."""

from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from numpyro.infer import autoguide

from bayesbandit import random
from bayesbandit.backend import threefry
from bayesbandit.data import checks
from bayesbandit.inference import minibatches
from bayesbandit.inference.engine import (
    Cloud,
    Engine,
    Fit,
    Refit,
    Unabsorbed,
    centred,
    checked_draws,
    checked_schedule,
    non_centred,
    robust_spread,
)
from bayesbandit.inference.target import Target
from bayesbandit.tracing import guides
from bayesbandit.tracing.coordinates import Coordinates, Frame

_ELBO_DRAWS = 16
_STALLS = 3  # windows in a row without a gain, each with smaller steps than the last
_SLOWING = 1 / 3
_LARGEST_DENSE = 64


class _Guide(NamedTuple):
    """The guide's parameters, the prior's centre and scale, and the share of a step to take."""

    parameters: guides.Parameters
    spread: tuple[Array, Array]
    pace: Array


class _Descent(NamedTuple):
    """The state of the optimiser."""

    parameters: guides.Parameters
    optimiser_state: Any
    pace: Array
    loss: Array
    variance: Array
    stalls: Array
    windows: Array


class SVI(Engine):
    """A guide fitted by maximising the ELBO, from the last fit's parameters.

    Steps shrink whenever the ELBO stops rising, and the fit ends once that no longer helps. Beyond
    about 8,000 rows, each step reads a minibatch.

    Parameters
    ----------
    guide
        An autoguide class, a `functools.partial` of one, or your own guide function with the
        model's arguments. The default is `AutoMultivariateNormal`, or `AutoNormal` for over 64
        latents. An autoguide sees the latents as one non-centred vector, scaled by the prior.
    optimizer
        An Optax optimiser. The default is Adam with a rate of 0.05.
    draws
        The default is 4,000 in a fit and 256 in a simulation.
    max_steps
        The most steps in one refit.
    refit_below, refit_every
        As for `NUTS`.
    """

    guide: Any = eqx.field(static=True)
    optimizer: Any = eqx.field(static=True)
    draws: int | None = eqx.field(static=True)
    max_steps: int
    refit_below: float
    refit_every: int | None
    window: int = eqx.field(default=25, repr=False)
    troubles: ClassVar[dict[str, str]] = {"unconverged": "the ELBO was still rising at max_steps"}

    def __init__(
        self,
        guide: Any = None,
        optimizer: Any = None,
        draws: int | None = None,
        *,
        max_steps: int = 100_000,
        refit_below: float = 0.5,
        refit_every: int | None = None,
    ) -> None:
        if guide is not None:
            guides.is_automatic(guide)
        if optimizer is not None and not isinstance(optimizer, tuple):
            raise TypeError(
                f"optimizer must be from Optax, such as optax.adam(0.01), not {optimizer!r}."
            )
        self.guide, self.optimizer, self.draws = guide, optimizer, checked_draws("draws", draws)
        self.max_steps = checks.count("max_steps", max_steps, most=10**9)
        self.refit_below, self.refit_every = checked_schedule(refit_below, refit_every)

    def sized(self, dimension: int, thorough: bool) -> Self:
        dense = dimension <= _LARGEST_DENSE
        return self.replace(
            guide=self.guide
            or (autoguide.AutoMultivariateNormal if dense else autoguide.AutoNormal),
            draws=self.draws or (4000 if thorough else 256),
            window=min(500 if thorough else 25, self.max_steps),
        )

    def start(self, coordinates: Coordinates, key: Array, cloud: Cloud) -> _Guide:
        spread = robust_spread(non_centred(coordinates, cloud.positions))
        return _Guide(guides.initial_parameters(self.guide, coordinates, key), spread, jnp.ones(()))

    def refit(
        self, key: Array, state: _Guide, target: Target, cloud: Cloud, news: Unabsorbed
    ) -> Refit:
        import optax

        coordinates, frame = target.coordinates, Frame.non_centred(target.coordinates.size)
        optimiser = self.optimizer or optax.adam(0.05, b2=0.99)
        search_key, draw_key = random.split(key)

        def draw(parameters: guides.Parameters, key: Array, count: int) -> tuple[Array, Array]:
            def one(data: Array) -> tuple[Array, Array]:
                return guides.draw(
                    self.guide, coordinates, state.spread, threefry.wrap(data), parameters
                )

            return jax.vmap(one, out_axes=-1)(jax.random.key_data(jax.random.split(key, count)))

        def run_window(search: _Descent) -> _Descent:
            densities = minibatches.estimator(
                target, frame, lambda: draw(search.parameters, draw_key, _ELBO_DRAWS)[0].mean(1)
            )

            def loss(parameters: guides.Parameters, key: Array) -> Array:
                draws, log_guide = draw(parameters, key, _ELBO_DRAWS)
                fixed = lax.stop_gradient(draws)
                value, gradient = densities(jax.random.fold_in(key, _ELBO_DRAWS), fixed)
                return (log_guide - value - (gradient * (draws - fixed)).sum(axis=0)).mean()

            def step(index: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
                parameters, optimiser_state, count, mean, squares = carry
                step_key = jax.random.fold_in(search_key, search.windows * self.window + index)
                value, gradient = jax.value_and_grad(loss)(parameters, step_key)
                updates, stepped_state = optimiser.update(gradient, optimiser_state, parameters)
                stepped = jax.tree.map(lambda p, u: p + search.pace * u, parameters, updates)
                moved = mean + (value - mean) / (count + 1)
                new = (
                    stepped,
                    stepped_state,
                    count + 1,
                    moved,
                    squares + (value - mean) * (value - moved),
                )
                finite = jnp.isfinite(value + sum(g.sum() for g in jax.tree.leaves(gradient)))
                return jax.tree.map(lambda a, b: jnp.where(finite, a, b), new, carry)

            zero = jnp.zeros(())
            parameters, optimiser_state, count, mean, squares = lax.fori_loop(
                0, self.window, step, (search.parameters, search.optimiser_state, zero, zero, zero)
            )
            # A window with many skipped steps proves nothing, so it never counts as a stall.
            sound, variance = count > self.window / 2, squares / count**2
            noise = jnp.sqrt(2 * jnp.minimum(variance, search.variance))
            stalled = sound & (search.loss - mean < 2 * noise + 0.01)
            return _Descent(
                parameters,
                optimiser_state,
                search.pace * jnp.where(stalled | ~sound, _SLOWING, 1),
                jnp.where(sound, mean, jnp.inf),
                jnp.where(sound, variance, jnp.inf),
                jnp.where(stalled, search.stalls + 1, 0),
                search.windows + 1,
            )

        def is_unfinished(search: _Descent) -> Array:
            has_steps = search.windows * self.window < self.max_steps
            return (search.stalls < _STALLS) & has_steps & (search.pace > 1e-9)

        def result(found: _Descent) -> Fit:
            draws = draw(found.parameters, draw_key, cloud.log_weights.size)[0]
            pace = jnp.clip(found.pace / _SLOWING**_STALLS, 0.2, 1)
            return Fit(
                Cloud.even(centred(coordinates, draws)),
                _Guide(found.parameters, state.spread, pace),
                {"unconverged": found.stalls < _STALLS},
            )

        unknown, none = jnp.asarray(jnp.inf, float), jnp.zeros((), "int32")
        begun = state.parameters, optimiser.init(state.parameters), state.pace
        first = _Descent(*begun, unknown, unknown, none, none)
        return Refit(
            first, is_unfinished, run_window, result, lambda s: s.windows / (s.windows + 5)
        )
