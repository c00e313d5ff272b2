"""The interface of action spaces."""

from abc import abstractmethod
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from bayesbandit.core.component import Component
from bayesbandit.core.records import Decision
from bayesbandit.data.labelling import Labels


class Space(Component):
    """The actions that are allowed: each fills M slots with arms."""

    arms: eqx.AbstractVar[int]
    slots: eqx.AbstractVar[int]
    ordinal: eqx.AbstractClassVar[bool]
    """Whether the best action depends only on the order of the scores."""

    @abstractmethod
    def prepare(self, arms: int) -> "Space":
        """This space over `arms` arms, or an error if it cannot be."""

    def over(self, labels: Labels) -> "Space":
        """`prepare`, for a space that may name its arms."""
        return self.prepare(len(labels))

    @property
    def labels(self) -> Labels | None:
        """Its own names for the arms, if it has any."""
        return None

    @property
    def is_single(self) -> bool:
        """Whether an action is any one arm, so that it has propensities."""
        return self.slots == 1 and self.ordinal

    def flattened(self, values: np.ndarray, axes: Any = None) -> np.ndarray:
        """Values by arm `[..., K]`, from any other layout that is natural to this space.

        `axes` are a DataFrame's index and columns.
        """
        return values

    def for_masks(self) -> "Space":
        """This space, able to avoid any arm."""
        return self

    def definition(self) -> str | None:
        """Whatever defines the actions and is not in the repr, to tell stored spaces apart."""
        return None

    @abstractmethod
    def best(self, key: Array, scores: Array) -> Array:
        """The arms `[M]` with the largest total of `scores[K]`, with ties broken at random.

        A NaN score gives arm -1, which stops a simulation with an error.
        """

    @abstractmethod
    def random(self, key: Array) -> Array:
        """The arms `[M]` of a random action."""

    def decide(self, key: Array, scores: Array) -> Decision:
        """`best`, with its probabilities where the action is a mixed strategy."""
        return Decision(self.best(key, scores))

    def best_probs(self, scores: Array) -> Array | None:
        """The probabilities `[K]` behind `best`, where an action is a single arm."""
        return None

    @property
    def available(self) -> Array | None:
        """Which arms `[K]` may be chosen in this round, or None for all."""
        return None

    def masked(self, values: Array, fill: ArrayLike) -> Array:
        """`values[K]`, with `fill` for the arms that are not available."""
        return values if self.available is None else jnp.where(self.available, values, fill)
