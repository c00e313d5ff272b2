"""A NumPyro model as the world."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesbandit import random
from bayesbandit.backend import lanes, threefry
from bayesbandit.core import Context, Decision, Environment, Problem, Rows, Space, Support
from bayesbandit.core.component import UNPREPARED, Leaf
from bayesbandit.data import checks, labelling
from bayesbandit.data.labelling import Labels
from bayesbandit.envs.contexts import Contexts
from bayesbandit.envs.stationary import best_means, prepared_space, regret_metrics
from bayesbandit.tracing import CheckedProgram, Latents, ModelError, Program
from bayesbandit.tracing.effects import misdrawn_sites

_PROBES, _TRIAL_ROWS = 256, 64
_SMALL_INTEGER = 100


class Generative(Environment):
    """Rewards drawn from a model, whose latents are given or drawn anew for each replicate.

    Make one with `Model.environment`.
    """

    program: Program
    latents: Latents
    space: Space
    contexts: Contexts | None
    means: Leaf
    best: Array
    description: Problem | None = eqx.field(static=True)
    as_first_read: Callable[[], Environment] | None = eqx.field(static=True, repr=False)
    """Makes the world that the same line meant in 0.1.0, to resume that release's studies."""

    def __init__(
        self,
        checked: CheckedProgram,
        labels: Labels,
        truth: Any,
        space: Space | None,
        contexts: Contexts | None,
        as_first_read: Callable[[], Environment],
    ) -> None:
        self.program, supports = checked.program, checked.supports
        self.latents = _checked_truth(self.program, {} if truth is None else truth, labels)
        self.contexts, self.as_first_read = contexts, as_first_read
        self.program.require_proper("a world draws it unless truth= gives it", self.latents)
        if self.program.factors and len(self.latents) < len(self.program.latents):
            raise ModelError(
                f"Site {self.program.factors[0]!r} adds a factor, scale or mask to the prior of "
                f"{self.program.source.name}, so its latents cannot be drawn. Give them all: "
                "model.environment(truth={...})."
            )
        self.space, self.means, self.best = prepared_space(space, labels), UNPREPARED, UNPREPARED
        ratio = self._signal_to_noise(list(supports.values()))
        self.description = Problem(
            labels,
            self.space,
            self.program.from_sites(supports),
            ratio,
            revalued=self.program.overrides_mean,
        ).with_schema(None if contexts is None else contexts.schema)

    def _repr_fields(self) -> dict[str, str]:
        given = {"truth": str([*self.latents])} if self.latents else {}
        return {"": self.program.source.name, "arms": str(self.program.arms)} | given

    def problem(self) -> Problem:
        assert self.description is not None
        return self.description

    def prepare(self, replicates: int, rounds: int) -> Self:
        for site in self.program.latents:
            given = self.latents.get(site.name)
            if given is not None and given.shape != site.shape:
                checks.one_for_each_replicate(f"truth[{site.name!r}]", given, replicates)
        return self.replace(description=None, as_first_read=None)

    def reset(self, key: Array, replicate: Array) -> Self:
        latents = _instance(self.program, self.latents, key, replicate)
        if self.contexts is not None:
            return self.replace(latents=latents)
        means = self.program.expected_reward(latents)
        return self.replace(latents=latents, means=means, best=best_means(means, self.space))

    def features(self, key: Array, round: Array) -> Array | None:
        return None if self.contexts is None else self.contexts.draw(key, round)

    def expected_rewards(self) -> Array | None:
        return self.means

    def step(
        self, key: Array, context: Context, decision: Decision
    ) -> tuple[Self, Rows, dict[str, Array]]:
        rows, means, best = Rows.answering(context, decision, None), self.means, self.best
        reward = self.program.sample_reward(key, self.latents, rows.arm, rows.x)
        if means is None:
            means = self.program.expected_reward(self.latents, context.x)
            best = best_means(means, self.space)
        return self, rows._replace(reward=reward), regret_metrics(means, decision.arm, best)

    def check_draws(self) -> None:
        """Raise unless rewards are drawn from the density that they are fitted with."""
        with lanes.settings():
            is_misdrawn = np.asarray(_misdrawn(self.program, self.latents, self.contexts))
        if is_misdrawn.any():
            raise ModelError(
                f"{self.program.source.name} cannot serve as an environment: site "
                f"{self.program.likelihood_sites[is_misdrawn.argmax()]!r} is scaled, a factor, "
                "dependent on the reward or censored at no known limit, so rewards would be drawn "
                "from another density than they are fitted with. Compute a censoring flag as "
                "reward >= limit, or write a second model that only draws the rewards."
            )

    def _signal_to_noise(self, supports: list[Support]) -> float:
        exact = all(s.integer and max(-s.low, s.high) <= _SMALL_INTEGER for s in supports)
        if exact and self.contexts is None:
            return 0.0
        if not exact and any(support.values is not None for support in supports):
            return np.inf  # sums of a few fractions round the same way each time
        with lanes.settings():
            ratio, size = map(float, _extremes(self.program, self.latents, self.contexts))
        return size if exact else np.inf if np.isnan(ratio) else max(ratio, size)


def _instance(program: Program, truth: Latents, key: Array, replicate: Array) -> Latents:
    shapes = {site.name: site.shape for site in program.latents}
    given = {
        name: value if value.shape == shapes[name] else value[replicate % len(value)]
        for name, value in jax.tree.map(jnp.asarray, truth).items()
    }
    return program.sample_prior(key, given)


@partial(lanes.jit, effort="none")
def _misdrawn(program: Program, truth: Latents, contexts: Contexts | None) -> Array:
    latent_key, x_key, reward_key = random.split(threefry.seed_key(0), 3)
    arm = jnp.arange(_TRIAL_ROWS, dtype="int32") % program.arms
    x = None if contexts is None else contexts.draw(x_key, jnp.int32(0))[arm]
    latents = _instance(program, truth, latent_key, jnp.int32(0))
    rewards = program.by_site(program.sample_reward(reward_key, latents, arm, x))
    return misdrawn_sites(program, latents, arm, x, rewards)


@partial(lanes.jit, effort="some")
def _extremes(program: Program, truth: Latents, contexts: Contexts | None) -> tuple[Array, Array]:
    """The largest signal-to-noise ratio and the largest feature, over some instances."""

    def of_instance(replicate: Array) -> tuple[Array, Array]:
        latent_key, x_key = random.split(jax.random.fold_in(threefry.seed_key(0), replicate))
        x = None if contexts is None else contexts.draw(x_key, replicate)
        ratio = program.signal_to_noise(_instance(program, truth, latent_key, replicate), x)
        return ratio, jnp.zeros(()) if x is None else jnp.abs(x).max()

    count = max(1, min(_PROBES, 100_000 // program.arms))
    ratios, sizes = jax.lax.map(of_instance, jnp.arange(count))
    return ratios.max(), sizes.max()


def _checked_truth(program: Program, truth: Any, labels: Labels) -> Latents:
    if not isinstance(truth, Mapping):
        raise TypeError(f"truth must be a dict by site name, but it is {checks.brief(truth)}.")
    sites, latents = {site.name: site for site in program.latents}, {}
    for name, value in truth.items():
        if name not in sites:
            raise ValueError(
                f"truth names {name!r}, which is not a latent site. "
                f"{checks.suggestion(name, sites)}"
            )
        array = checks.array(
            f"truth[{name!r}]", labelling.aligned(f"truth[{name!r}]", value, labels)
        )
        if sites[name].shape not in (array.shape, array.shape[1:]) or array.size == 0:
            raise ValueError(
                f"truth[{name!r}] must have the site's shape, {sites[name].shape}, or one such row "
                f"for each replicate, but it has shape {array.shape}."
            )
        whole = sites[name].discrete and (array % 1 == 0).all()
        latents[name] = array.astype(np.int32) if whole else array
    if latents:
        with lanes.settings():
            for name, possible in _possible(program, latents).items():
                if not possible:
                    raise ValueError(
                        f"truth[{name!r}] holds a value that its prior rules out. Give values "
                        "within the site's support."
                    )
    return latents  # type: ignore[return-value]


@lanes.jit
def _possible(program: Program, truth: Latents) -> dict[str, Array]:
    shapes = {site.name: site.shape for site in program.latents}
    shared = {name: value for name, value in truth.items() if value.shape == shapes[name]}
    sites = program.sites(shared, *program.blank_rows(1))
    return {name: jnp.all(sites[name]["fn"].support(value)) for name, value in truth.items()}
