"""Ready-made models of rewards given features."""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from bayesbandit import checks
from bayesbandit.models.ready_made import ReadyMade
from bayesbandit.tracing import Source


def _score(arm: Array, x: Array, sd: Array) -> Array:
    """`sd` is `[d]` for weights that the arms share, and `[K, d]` for weights of their own."""
    weights = numpyro.sample("weights", dist.Normal(0, sd))
    return ((weights if sd.ndim == 1 else weights[arm]) * x.reshape(len(arm), -1)).sum(axis=1)


def linear_gaussian(
    arm: Array, x: Any = None, reward: Any = None, *, sd: Array, noise: Array
) -> None:
    numpyro.sample("reward", dist.Normal(_score(arm, x, sd), noise), obs=reward)


def logistic(arm: Array, x: Any = None, reward: Any = None, *, sd: Array) -> None:
    numpyro.sample("reward", dist.Bernoulli(logits=_score(arm, x, sd)), obs=reward)


class _Regression(ReadyMade):
    def __init__(
        self, fn: Callable[..., Any], arms: Any, per_arm: bool | None, **params: Any
    ) -> None:
        if per_arm not in (None, True, False):
            raise ValueError(f"per_arm must be True, False or None, but it is {per_arm!r}.")
        self.per_arm = per_arm
        super().__init__(fn, arms, **{k: checks.array(k, v) for k, v in params.items()})

    def _arguments(self) -> dict[str, Any]:
        return self.params | {"per_arm": self.per_arm}

    def _entry_shape(self, name: str) -> None:
        return None

    def _program_parts(
        self, labels: checks.Labels, x_shape: tuple[int, ...] | None, x_per_arm: bool
    ) -> tuple[Source, dict[str, Any]]:
        if self.per_arm is False and not x_per_arm:
            raise ValueError(
                "The arms share their features, so with shared weights they would all score alike. "
                "Pass per_arm=True."
            )
        size, sd = int(np.prod(x_shape or ())), self.params["sd"]
        shape = (len(labels), size) if self.per_arm or not x_per_arm else (size,)
        if x_shape is not None and sd.shape not in ((), (size,), shape):
            raise ValueError(
                f"sd must be one number or one for each of the {size} features, but it has shape "
                f"{sd.shape}."
            )
        return self._source, self.params | {
            "sd": sd * np.ones(shape) if x_shape is not None else sd
        }


class LinearGaussian(_Regression):
    """`weights ~ Normal(0, sd)` and `reward ~ Normal(x . weights, noise)`, updated exactly.

    Parameters
    ----------
    sd
        One number, or one for each feature. There is no intercept unless x has a column of ones.
    per_arm
        Whether each arm has weights of its own. By default it does where an environment gives all
        arms the same features. Otherwise, and in `fit`, they are shared.
    """

    def __init__(
        self, sd: Any = 1, noise: float = 1, *, per_arm: bool | None = None, arms: Any = None
    ) -> None:
        super().__init__(linear_gaussian, arms, per_arm, sd=sd, noise=checks.number("noise", noise))


class Logistic(_Regression):
    """`weights ~ Normal(0, sd)` and `reward ~ Bernoulli(sigmoid(x . weights))`.

    The arguments are those of `LinearGaussian`.
    """

    def __init__(self, sd: Any = 1, *, per_arm: bool | None = None, arms: Any = None) -> None:
        super().__init__(logistic, arms, per_arm, sd=sd)
