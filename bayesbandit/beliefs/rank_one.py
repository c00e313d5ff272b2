"""The posterior of pairs that succeed with probability u_i u_j, by Gibbs sampling."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesbandit import random
from bayesbandit.beliefs.sample_means import Tally
from bayesbandit.core import Belief, Context, Draws, Problem, Rows, Support
from bayesbandit.core.component import UNPREPARED
from bayesbandit.data import checks
from bayesbandit.spaces.matching import Pairing

_MOST_SWEEPS = 500


class RankOneGibbs(Belief):
    """A reward is the AND of two hidden coins, one for each item, with Beta priors on their biases.

    An update redraws which coins were heads in the failures, with one sweep for each new round.
    Given those, the biases are independent Betas, from which each round takes its own draw.
    """

    alpha: float
    beta: float
    ends: Array = eqx.field(repr=False)
    incident: Array = eqx.field(repr=False)
    """For each item, where it is in the flattened `ends`, padded with an index past the end."""
    tally: Tally = eqx.field(repr=False)
    heads: Array = eqx.field(repr=False)
    slots: int = eqx.field(static=True, repr=False)
    waits_for_features: ClassVar[bool] = False
    is_posterior: ClassVar[bool] = False

    def __init__(self, alpha: float = 1, beta: float = 1) -> None:
        self.alpha, self.beta = (
            checks.number(*p, above=0) for p in (("alpha", alpha), ("beta", beta))
        )
        self.ends = self.incident = self.tally = self.heads = UNPREPARED
        self.slots = 1

    def prepare(self, problem: Problem) -> Self:
        space = problem.space
        if not isinstance(space, Pairing):
            raise ValueError(
                "A rank-one policy needs envs.RankOne, or a space of Pairs or Matching."
            )
        problem.require_rewards(Support(0, 1, integer=True), "A rank-one policy", "Write a model.")
        ends = space.arm_ends()
        order, degrees = (
            ends.ravel().argsort(kind="stable"),
            np.bincount(ends.ravel(), minlength=space.items),
        )
        incident = np.full((space.items, degrees.max()), ends.size, np.int32)
        incident[np.arange(degrees.max()) < degrees[:, None]] = order
        return self.replace(
            ends=ends,
            incident=incident,
            tally=Tally.empty(space.arms),
            heads=np.zeros(space.items),
            slots=space.slots,
        )

    def update(self, key: Array, rows: Rows) -> Self:
        tally = self.tally.add(rows)
        flips = self._flips(tally)

        def sweep(number: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
            bias_key, *coin_keys = random.split(jax.random.fold_in(key, number), 3)
            odds = jnp.exp(jnp.clip(self._log_odds(bias_key, *state), -25, 25))
            first, second = odds[self.ends[0]], odds[self.ends[1]]
            # A failure is heads and tails, tails and heads, or two tails, in these odds to 1.
            failures = tally.count - tally.total
            ours = random.binomial(coin_keys[0], failures, first / (1 + first + second))
            theirs = random.binomial(coin_keys[1], failures - ours, second / (1 + second))
            return self._by_item(tally.total + ours, tally.total + theirs), flips

        state = self.heads, self._flips(self.tally)
        if rows.repeats is None and rows.arm.size <= self.slots:
            return self.replace(tally=tally, heads=sweep(0, state)[0])
        sweeps = jnp.clip(rows.weights.sum() / self.slots, 1, _MOST_SWEEPS).astype("int32")
        return self.replace(tally=tally, heads=lax.fori_loop(jnp.int32(0), sweeps, sweep, state)[0])

    def biases(self, key: Array) -> Array:
        """One draw of each item's u."""
        return jax.nn.sigmoid(self._log_odds(key, self.heads, self._flips(self.tally)))

    def sample(self, key: Array, context: Context) -> Array:
        biases = self.biases(key)
        return biases[self.ends[0]] * biases[self.ends[1]]

    def marginals(self, context: Context) -> Draws:
        """Given the hidden coins, so narrower than the posterior."""
        return Draws(*self.joint(jax.random.key(0), context))

    def _log_odds(self, key: Array, heads: Array, flips: Array) -> Array:
        smallest = jnp.minimum(self.alpha, self.beta)
        return random.logit_beta(key, self.alpha + heads, self.beta + (flips - heads), smallest)

    def _by_item(self, first: Array, second: Array) -> Array:
        # Fused into the lookup, the binomial draws behind these would not be vectorised.
        first, second = lax.optimization_barrier((first, second))
        return jnp.concatenate([first, second, jnp.zeros(1)])[self.incident].sum(axis=1)

    def _flips(self, tally: Tally) -> Array:
        return self._by_item(tally.count, tally.count)
