"""The interface of an arm's own distribution."""

from abc import abstractmethod
from typing import ClassVar

from jax import Array
from jax.typing import ArrayLike

from bayesbandit.core.component import Component
from bayesbandit.core.records import Cumulants


class Marginals(Component):
    """The distribution of each arm's expected reward, one arm at a time."""

    has_exact_quantiles: ClassVar[bool] = True

    @abstractmethod
    def mean(self) -> Array:
        """The means `[K]`."""

    @abstractmethod
    def sd(self) -> Array:
        """The standard deviations `[K]`."""

    @abstractmethod
    def upper(self, tail: ArrayLike) -> Array:
        """The values `[K]` that are exceeded with probability `tail`."""

    def upper_order(self, tail: ArrayLike) -> Array:
        """An increasing function of `upper`, for families whose quantiles round into ties."""
        return self.upper(tail)

    def cumulants(self) -> Cumulants:
        """The CGFs, or finite stand-ins for them. The default is Gaussian."""
        return Cumulants(self.mean(), self.sd())
