"""Ready-made models of rewards given features."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from bayesbandit.data import checks, features, labelling
from bayesbandit.data.labelling import Labels
from bayesbandit.data.schema import Schema
from bayesbandit.models import conflicts
from bayesbandit.models.binding import Binding
from bayesbandit.models.conflicts import ONE, Conflict, Sample
from bayesbandit.models.ready_made import ReadyMade
from bayesbandit.tracing import Source

_LOG_ODDS_SD = 2.5


def _score(arm: Array, x: Array, sd: Array, intercept_sd: Array | None) -> Array:
    """`sd` is `[d]` for weights that the arms share, and `[K, d]` for weights of their own."""

    def of_rows(latent: Array) -> Array:
        return latent if sd.ndim == 1 else latent[arm]

    weights = numpyro.sample("weights", dist.Normal(0, sd))
    score = (of_rows(weights) * x.reshape(len(arm), -1)).sum(axis=1)
    if intercept_sd is None:
        return score
    return score + of_rows(numpyro.sample("intercept", dist.Normal(0, intercept_sd)))


def linear_gaussian(
    arm: Array,
    x: Any = None,
    reward: Any = None,
    *,
    sd: Array,
    noise: Array,
    intercept_sd: Any = None,
) -> None:
    numpyro.sample("reward", dist.Normal(_score(arm, x, sd, intercept_sd), noise), obs=reward)


def logistic(
    arm: Array, x: Any = None, reward: Any = None, *, sd: Array, intercept_sd: Any = None
) -> None:
    numpyro.sample("reward", dist.Bernoulli(logits=_score(arm, x, sd, intercept_sd)), obs=reward)


def _by_column(sd: Any, schema: Schema) -> Any:
    """Prior sds in the order of the columns, if they are given by feature."""
    if (named := labelling.by_label(sd)) is None:
        return sd
    if set(named) != set(schema.names):
        raise ValueError(
            f"sd must name the features {list(schema.names)}, but it names {list(named)}."
        )
    return [named[feature.name] for feature in schema.features for _ in feature.headings]


class _Regression(ReadyMade):
    """What `LinearGaussian` and `Logistic` have in common."""

    def __init__(
        self,
        fn: Callable[..., Any],
        arms: Any,
        per_arm: bool | None,
        intercept: bool | None,
        levels: Any,
        **params: Any,
    ) -> None:
        for name, value in {"per_arm": per_arm, "intercept": intercept}.items():
            if value not in (None, True, False):
                raise ValueError(f"{name} must be True, False or None, but it is {value!r}.")
        self.per_arm, self.intercept = per_arm, intercept
        self.levels = features.checked_levels(levels)
        super().__init__(fn, arms, **params)
        if self.levels:
            self._source = dataclasses.replace(self._source, levels=self.levels)

    def conflict(self, binding: Binding, sample: Sample) -> Conflict | None:
        assert binding.schema is not None
        return super().conflict(binding, sample._replace(x=binding.schema.indicators(sample.x)))

    @property
    def needs_arm_features(self) -> bool:
        return self.per_arm is False

    def as_first_read(self) -> Self:
        return self.with_params(intercept=False) if self.intercept is None else self

    def own_labels(self) -> Labels | None:
        return self.labels

    def _arguments(self) -> dict[str, Any]:
        intercept = {} if self.intercept is None else {"intercept": self.intercept}
        levels = {"levels": self.levels} if self.levels else {}
        return super()._arguments() | {"per_arm": self.per_arm} | intercept | levels

    def _entry_shape(self, name: str) -> None:
        return None

    def _whole_truth(self, truth: Any, binding: Binding) -> Any:
        """Whoever gives the weights alone means no intercepts, and not random ones."""
        intercept_sd = binding.program.params.get("intercept_sd")
        if isinstance(truth, Mapping) and "weights" in truth and intercept_sd is not None:
            return {"intercept": np.zeros_like(intercept_sd)} | dict(truth)
        return truth

    def _program_parts(
        self, labels: Labels, schema: Schema | None
    ) -> tuple[Source, dict[str, Any]]:
        if schema is None:
            return self._source, dict.fromkeys(self.params, np.ones(()))
        if self.per_arm is False and not schema.per_arm:
            raise ValueError(
                "The arms share their features, so with shared weights they would all score alike. "
                "Pass per_arm=True."
            )
        encoded, has_own = schema.with_indicators(), self.per_arm or not schema.per_arm
        params: dict[str, Any] = self.params | {"sd": _by_column(self.params["sd"], encoded)}
        params = {name: np.asarray(value, float) for name, value in params.items()}
        size, sd = int(np.prod(encoded.shape)), params["sd"]
        shape = (len(labels), size) if has_own else (size,)
        if sd.shape not in ((), (size,), shape):
            raise ValueError(
                f"sd must be one number or one for each of the {size} features, but it has shape "
                f"{sd.shape}."
            )
        params["sd"] = sd * np.ones(shape)
        if has_own if self.intercept is None else self.intercept:
            least = params.get("noise", _LOG_ODDS_SD)
            params["intercept_sd"] = np.asarray(np.maximum(params["sd"].max(axis=-1), least))
        return self._source, params


class LinearGaussian(_Regression):
    """`reward ~ Normal(intercept + x . weights, noise)`, with Normal priors, updated exactly.

    Parameters
    ----------
    sd
        The prior sd of the weights: one number, or one for each feature, by position or name. That
        of an intercept is the largest of them and `noise`.
    noise
        The sd of a reward about its mean.
    per_arm
        Whether each arm has weights of its own. By default it does, unless an environment or
        `choose` gives each arm features of its own.
    intercept
        Whether there is one. By default, arms with their own weights have their own intercepts.
    levels
        The labels of each text feature, if the first rows may not show them all. Each label gets
        a weight of its own, named as in "region=north".
    """

    _contradicted = staticmethod(conflicts.linear_gaussian)

    def __init__(
        self,
        sd: Any = ONE,
        noise: float = ONE,
        *,
        per_arm: bool | None = None,
        intercept: bool | None = None,
        levels: Any = None,
        arms: Any = None,
    ) -> None:
        checks.number("noise", noise)
        super().__init__(linear_gaussian, arms, per_arm, intercept, levels, sd=sd, noise=noise)


class Logistic(_Regression):
    """`reward ~ Bernoulli(sigmoid(intercept + x . weights))`, with Normal priors.

    The arguments are those of `LinearGaussian`. An intercept's prior sd is at least 2.5, which
    allows for rates as low as 0.1%.
    """

    _contradicted = staticmethod(conflicts.logistic)

    def __init__(
        self,
        sd: Any = ONE,
        *,
        per_arm: bool | None = None,
        intercept: bool | None = None,
        levels: Any = None,
        arms: Any = None,
    ) -> None:
        super().__init__(logistic, arms, per_arm, intercept, levels, sd=sd)
