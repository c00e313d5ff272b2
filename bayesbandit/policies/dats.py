"""Doubly-adaptive Thompson sampling."""

from typing import ClassVar, Literal, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from bayesbandit import estimators
from bayesbandit.beliefs import marginals
from bayesbandit.core import Context, Decision, Policy, Problem, Rows, Space
from bayesbandit.core.component import UNPREPARED
from bayesbandit.data import checks
from bayesbandit.policies.learning import draw_from, require_single_arms, required_horizon

_NODES = 32
_ESTIMATORS = {"adr": estimators.ADR, "dr": estimators.DR, "ipw": estimators.IPW}


class DATS(Policy):
    """Thompson sampling from Gaussians around adaptively weighted, doubly robust estimates.

    After Dimakopoulou, Ren and Zhou (2021). Each arm is pulled twice first. An arm is removed for
    good when its chance of beating some other arm falls below 1 / T.

    Parameters
    ----------
    gamma
        The share of uniform exploration among the arms that remain.
    estimator
        "adr", or "dr" and "ipw" for the variants TS-DR and TS-IPW.
    c
        If given, the sampling variance is sum h^2 ((score - mean)^2 + c) / (sum h)^2, and arms are
        pulled once first. `c` has the units of a squared reward, and at c = 1 this form often
        removes the best arm. The default variance has no units.
    clip
        If given, raise propensities to at least this in the estimator, and remove no arms.
    """

    gamma: float
    c: float | None
    clip: float | None
    estimator: Literal["adr", "dr", "ipw"] = eqx.field(static=True)
    state: estimators.Estimator = eqx.field(repr=False)
    exposure: Array = eqx.field(repr=False)
    """The variance of each arm's weighted sum of scores, for rewards of variance 1."""
    active: Array = eqx.field(repr=False)
    threshold: float = eqx.field(repr=False)
    sets_own_floor: ClassVar[bool] = True
    waits_for_features: ClassVar[bool] = False

    def __init__(
        self,
        gamma: float = 0.01,
        *,
        estimator: Literal["adr", "dr", "ipw"] = "adr",
        c: float | None = None,
        clip: float | None = None,
    ) -> None:
        if estimator not in _ESTIMATORS:
            raise ValueError(
                f"estimator is {estimator!r}. {checks.suggestion(estimator, _ESTIMATORS)}"
            )
        self.gamma, self.estimator = checks.number("gamma", gamma, least=0, most=1), estimator
        self.c = None if c is None else checks.number("c", c, least=0)
        self.clip = None if clip is None else checks.number("clip", clip, above=0, least=0, most=1)
        self.state = self.exposure = self.active = UNPREPARED
        self.threshold = 0.0

    def prepare(self, problem: Problem) -> Self:
        require_single_arms(problem, "DATS")
        problem.require_one_reward("DATS")
        horizon = 3 if self.clip else max(required_horizon(problem, "DATS"), 3)
        options = {"clip": self.clip or 0.0, "warm_up": 2 if self.c is None else 1}
        return self.replace(
            state=_ESTIMATORS[self.estimator](problem.arms, **options),
            exposure=np.zeros(problem.arms),
            active=np.ones(problem.arms, bool),
            threshold=float(-special.ndtri(1 / horizon)),
        )

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        mean, variance = self.sampling_distribution()
        active = space.masked(self.active, False)
        if space.available is not None:  # removed arms serve if no other is on offer
            active = jnp.where(active.any(), active, space.available)
        pulls = self.state.rewards.weight
        cold = space.masked(pulls < self.state.warm_up, False)
        warm = jnp.where((active & ~cold).any(), active & ~cold, active)
        best = marginals.Normal(mean, jnp.sqrt(variance)).best_probs(_NODES, warm)
        probs = (1 - self.gamma) * best + self.gamma * warm / warm.sum()
        # An arm that joins late gets an even share, and not a whole batch.
        is_late = pulls.max() > self.state.warm_up
        offered = space.masked(jnp.ones(space.arms), 0).sum()
        share = jnp.where(is_late, cold.sum() / offered, 1.0 * cold.any())
        return draw_from(key, share * cold / jnp.maximum(cold.sum(), 1) + (1 - share) * probs)

    def update(self, key: Array, rows: Rows) -> Self:
        state, (_, weights, probs, _, counts) = self.state.score(rows)
        exposure = weights**2 / probs * (1 + (1 - probs) / jnp.maximum(counts, 1))
        policy = self.replace(state=state, exposure=self.exposure + estimators.total(exposure))
        return policy if self.clip is not None else policy.replace(active=policy._survivors())

    def diagnostics(self) -> dict[str, Array]:
        return {"removed": ~self.active}

    def sampling_distribution(self) -> tuple[Array, Array]:
        """Each arm's mean and variance `[K]`."""
        scores, rewards = self.state.scores, self.state.rewards
        scored = scores.weight > 0
        if self.c is not None:
            return scores.mean, jnp.where(scored, scores.variance(self.c), 1)
        # The scores' own spread is too small until a rare arm has been pulled, so the rewards'
        # noise sets two floors under it. An arm's own noise counts where it exceeds the pooled.
        spare = jnp.maximum(rewards.weight - 1, 0)
        pooled = rewards.second.sum() / jnp.maximum(spare.sum(), 1)
        noise = jnp.maximum(rewards.second / jnp.maximum(spare, 1), jnp.maximum(pooled, 0))
        of_scores = jnp.maximum(noise * self.exposure / scores.weight**2, scores.variance())
        variance = jnp.maximum(jnp.where(scored, of_scores, 0), noise / (spare + 1))
        return jnp.where(scored, scores.mean, rewards.mean), variance

    def _survivors(self) -> Array:
        mean, variance = self.sampling_distribution()
        limit = jnp.full(mean.shape, self.threshold**2)
        if self.c is None:
            # Few pulls say little about an arm's noise: Wallace's bound on Student's t allows for
            # it.
            spare = jnp.maximum(self.state.rewards.weight - 1, 1)
            limit = spare * jnp.expm1(limit / (spare - 0.5))
        ready = self.active & (self.state.scores.weight > 0)
        gap, margin = mean - mean[:, None], limit * variance
        beaten = (
            ready & (gap > 0) & (gap**2 > margin + margin[:, None]) & (margin + margin[:, None] > 0)
        )
        return self.active & ~(ready & beaten.any(axis=1))
