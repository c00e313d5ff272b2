"""What policies and environments pass to each other: K arms, M slots in an action, N rows."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

EMPTY = -2
"""The arm in a slot that an action leaves empty, as a short path does."""

_DENSE_ARMS, _DENSE_CELLS, _FEW_ROWS = 256, 4096, 16


class Context(NamedTuple):
    """What a policy may see before it acts.

    Attributes
    ----------
    round
        The number of earlier rounds, so 0 at first.
    x
        Each arm's features `[K, ...]`, or None. Features of the round are repeated for every arm.
    """

    round: Array
    x: Array | None = None


class Decision(NamedTuple):
    """The arms to pull `[M]`.

    Attributes
    ----------
    probs
        Where known, the probabilities `[K]` they were drawn with, or each slot's own `[M, K]`.
    option
        Anything else `[M]` that an environment lets a slot decide.
    """

    arm: Array
    probs: Array | None = None
    option: Array | None = None


class Cumulants(NamedTuple):
    """Each arm's cumulant generating function (CGF), as that of a shifted Gamma variable.

    All are `[K]`. Without `skewness` the arms are Gaussian.
    """

    mean: Array
    sd: Array
    skewness: Array | None = None


class Joint(NamedTuple):
    """Joint `draws[K, S]` of the expected rewards, with `weights[S]` that sum to 1."""

    draws: Array
    weights: Array

    def among(self, available: Array | None) -> "Joint":
        """These draws, with the arms that are not `available[K]` at minus infinity."""
        if available is None:
            return self
        return self._replace(draws=jnp.where(available[:, None], self.draws, -jnp.inf))

    def wins(self) -> Array:
        """Each draw's weight `[K, S]`, shared among the arms that are best in it."""
        best = (self.draws == self.draws.max(axis=0)).astype(float)
        return best * (self.weights / best.sum(axis=0))


class Rows(NamedTuple):
    """Observations. A row that is not `valid` is padding, and must change nothing.

    Attributes
    ----------
    arm, reward, valid
        Each `[N]`.
    x
        The pulled arm's features `[N, ...]`, or None.
    probs
        The probabilities `[N, K]` of the decision behind each row, or None. They are zeros for a
        row that the policy did not choose.
    repeats
        How many identical observations `[N]` each row counts as, or None for one each. Totals and
        discounting set it, and `weights` and `sum_by_arm` allow for it.
    round, span
        When each row's arm was chosen `[N]`. Totals are spread over `span` rounds that end then.
    """

    arm: Array
    reward: Any
    valid: Array
    x: Array | None = None
    probs: Array | None = None
    repeats: Array | None = None
    round: Array | None = None
    span: Array | None = None

    @classmethod
    def answering(cls, context: Context, decision: Decision, reward: Any) -> "Rows":
        """One row for each of a decision's arms, given their rewards `[M]`."""
        arm, probs, _ = decision
        return cls(
            arm,
            reward,
            valid=arm != EMPTY,
            x=None if context.x is None else context.x[arm],
            probs=None if probs is None else jnp.broadcast_to(probs, (*arm.shape, probs.shape[-1])),
            round=jnp.full(arm.shape, context.round),
        )

    @property
    def weights(self) -> Array:
        """The number of observations `[N]` in each row, which is 0 for padding."""
        return jnp.where(self.valid, 1.0 if self.repeats is None else self.repeats, 0).astype(float)

    def sum_by_arm(self, values: ArrayLike, arms: int) -> Array:
        """Sum `values` (`[N]`, or one number) over each arm's observations, giving `[K]`."""
        return self.added_to(jnp.zeros(arms, "int32"), values)

    def added_to(self, totals: ArrayLike, values: ArrayLike) -> Array:
        """`totals[K]` plus `sum_by_arm(values)`. Of many arms, it touches only those pulled."""
        values = jnp.broadcast_to(jnp.asarray(values), self.arm.shape)
        values = values if self.repeats is None else values * self.repeats
        totals = jnp.asarray(totals, jnp.result_type(totals, values))
        arm, values = jnp.where(self.valid, self.arm, -1), values.astype(totals.dtype)
        if totals.size > _DENSE_ARMS or arm.size * totals.size > _DENSE_CELLS:
            # Many rows are summed first, or each would be rounded to the size of the total.
            start = totals if arm.size <= _FEW_ROWS else jnp.zeros_like(totals)
            added = start.at[arm].add(values, mode="drop", wrap_negative_indices=False)
            return added if start is totals else totals + added
        # Comparing with every arm vectorises, and scattering does not.
        pulled = arm[:, None] == jnp.arange(totals.size, dtype="int32")
        cells = jnp.where(pulled, values[:, None], jnp.zeros((), values.dtype))
        return totals + (cells[0] if arm.size == 1 else cells.sum(axis=0, dtype=values.dtype))
