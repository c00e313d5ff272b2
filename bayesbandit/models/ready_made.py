"""The standard conjugate models, written as the NumPyro functions that a user would write.

Each hyperparameter is one number, a list with one for each arm, or a dict by label. `arms` may be
left out where the environment gives it.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array

from bayesbandit.data import checks, labelling
from bayesbandit.data.labelling import Labels
from bayesbandit.data.schema import Schema
from bayesbandit.models import conflicts
from bayesbandit.models.binding import Binding
from bayesbandit.models.conflicts import ONE, ZERO, Conflict, Default, Sample
from bayesbandit.models.model import Model
from bayesbandit.tracing import Source
from bayesbandit.tracing.distributions import Valued

_UNBOUNDED = ("mean", "values")


class ReadyMade(Model):
    """A model whose `params` are sized for the arms when those become known."""

    _is_ready_made = True
    _contradicted: Callable[..., conflicts.Misfit | None] | None = None

    def __init__(self, fn: Callable[..., Any], arms: Any, **params: Any) -> None:
        self.fn, self.params, self._source = fn, {}, shared_source(fn)
        self.labels = None if arms is None else labelling.labels(arms)
        self._bindings = {}
        self._defaults = {name: v for name, v in params.items() if isinstance(v, Default)}
        for name, value in params.items():
            limits: dict[str, Any] = {} if name in _UNBOUNDED else {"above": 0}
            if (named := labelling.by_label(value)) is None:
                self.params[name] = checks.array(name, value, **limits)
            for label, entry in (named or {}).items():
                checks.array(f"{name}[{label!r}]", entry, **limits)
            if isinstance(value, Mapping | pd.Series | pd.DataFrame):  # the arms may come later
                self.params[name] = copy.deepcopy(value)
        if self.labels is not None:
            for name in (name for name in self.params if self._entry_shape(name) is not None):
                self._sized(name, self.labels)

    def with_params(self, **changes: Any) -> Self:
        return type(self)(**self._arguments() | changes, arms=self.labels)

    def with_arms(self, labels: Labels, priors: Sequence[Mapping[str, Any]]) -> Self:
        by_arm = [name for name in self.params if self._entry_shape(name) is not None]
        if unknown := [name for prior in priors for name in prior if name not in by_arm]:
            raise ValueError(
                f"prior names {unknown[0]!r}, which an arm of {type(self).__name__} does not have. "
                f"{checks.suggestion(unknown[0], by_arm)}"
            )
        arguments, old = dict(self._arguments()), labels[: len(labels) - len(priors)]
        for name in by_arm:
            entries = self._sized(name, old)
            for label, prior in zip(labels[len(old) :], priors, strict=True):
                if name not in prior and (entries[: len(old)] != entries[0]).any():
                    raise ValueError(
                        f"The arms have their own values of {name}, so {label!r} needs one too. "
                        f"Pass prior={{{name!r}: ...}}."
                    )
                entry = checks.array(f"prior[{name!r}]", prior.get(name, entries[0]))
                entries = np.concatenate([entries, np.broadcast_to(entry, entries[:1].shape)])
            is_shared = (entries == entries[0]).all()
            if not (is_shared and name in self._defaults):
                arguments[name] = entries[0] if is_shared else entries
        return type(self)(**arguments, arms=labels)

    def _arguments(self) -> dict[str, Any]:
        return self.params | self._defaults

    def _signature(self, **changes: Any) -> str:
        shown = {name: _plain(value) for name, value in (self._arguments() | changes).items()}
        shown |= {} if self.labels is None else {"arms": self._shown_arms()}
        arguments = ", ".join(f"{name}={checks.brief(value)}" for name, value in shown.items())
        return f"{type(self).__name__}({arguments})"

    @property
    def assumes_scale(self) -> bool:
        return self._contradicted is not None

    def conflict(self, binding: Binding, sample: Sample) -> Conflict | None:
        if self._contradicted is None:
            return None
        if (found := self._contradicted(sample, **binding.program.params)) is None:
            return None
        changed = self._defaults.keys() | found.blamed
        better = self._signature(**{k: v for k, v in found.better.items() if k in changed})
        is_default = not self._defaults.keys().isdisjoint(found.blamed)
        return Conflict(self._signature(), found.reason, better, is_default)

    def own_labels(self) -> Labels | None:
        if self.labels is None:
            for name, value in self.params.items():
                if (named := labelling.by_label(value)) is not None:
                    return tuple(named)
                if (shape := self._entry_shape(name)) is not None and value.ndim > len(shape):
                    return labelling.labels(len(value))
        return self.labels

    def _entry_shape(self, name: str) -> tuple[int, ...] | None:
        """The shape of one arm's entry in a parameter, or None if arms share the parameter."""
        return ()

    def _program_parts(
        self, labels: Labels, schema: Schema | None
    ) -> tuple[Source, dict[str, Any]]:
        return self._source, {name: self._sized(name, labels) for name in self.params}

    def _sized(self, name: str, labels: Labels) -> np.ndarray:
        value, entry = self.params[name], self._entry_shape(name)
        if entry is None:
            return np.asarray(value, float)
        if isinstance(value, pd.DataFrame):
            value = value.loc[list(labels)] if labelling.is_by_arm(value, labels) else value
        elif (named := labelling.by_label(value, labels)) is not None:
            order = labels if labelling.is_named(labels) else self._required_labels("")
            order = labels if named.keys() == set(labels) else order
            entries = labelling.aligned(name, value, order)
            value = np.stack(np.broadcast_arrays(*entries, np.zeros(entry))[:-1], dtype=float)
        value = np.asarray(value, float)
        if value.shape not in ((), entry, (len(labels), *entry)):
            raise ValueError(
                f"{name} must be one number, or have shape {(len(labels), *entry)} for "
                f"{len(labels)} arms, but it has shape {value.shape}."
            )
        return np.broadcast_to(value, (len(labels), *entry)).copy()


@cache
def shared_source(fn: Callable[..., Any]) -> Source:
    return Source(fn, {}, encodes=True)


def _plain(value: Any) -> Any:
    if (named := labelling.by_label(value)) is not None:
        return dict(named)
    return float(value) if isinstance(value, Default) else np.asarray(value).tolist()


def beta_bernoulli(arm: Array, reward: Any = None, *, alpha: Array, beta: Array) -> None:
    rate = numpyro.sample("rate", dist.Beta(alpha, beta))
    numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)


class BetaBernoulli(ReadyMade):
    """`rate ~ Beta(alpha, beta)` and `reward ~ Bernoulli(rate)`, for each arm."""

    def __init__(self, alpha: Any = 1, beta: Any = 1, *, arms: Any = None) -> None:
        super().__init__(beta_bernoulli, arms, alpha=alpha, beta=beta)


def normal_normal(arm: Array, reward: Any = None, *, mean: Array, sd: Array, noise: Array) -> None:
    mu = numpyro.sample("mu", dist.Normal(mean, sd))
    numpyro.sample("reward", dist.Normal(mu[arm], noise[arm]), obs=reward)


class NormalNormal(ReadyMade):
    """`mu ~ Normal(mean, sd)` and `reward ~ Normal(mu, noise)`, for each arm."""

    _contradicted = staticmethod(conflicts.normal_normal)

    def __init__(
        self, mean: Any = ZERO, sd: Any = ONE, noise: Any = ONE, *, arms: Any = None
    ) -> None:
        super().__init__(normal_normal, arms, mean=mean, sd=sd, noise=noise)


def normal_inverse_gamma(
    arm: Array, reward: Any = None, *, mean: Array, kappa: Array, alpha: Array, beta: Array
) -> None:
    variance = numpyro.sample("variance", dist.InverseGamma(alpha, beta))
    mu = numpyro.sample("mu", dist.Normal(mean, jnp.sqrt(variance / kappa)))
    numpyro.sample("reward", dist.Normal(mu[arm], jnp.sqrt(variance[arm])), obs=reward)


class NormalInverseGamma(ReadyMade):
    """Normal rewards of unknown mean and variance, for each arm.

    `variance ~ InverseGamma(alpha, beta)` and `mu ~ Normal(mean, sqrt(variance / kappa))`.
    """

    _contradicted = staticmethod(conflicts.normal_inverse_gamma)

    def __init__(
        self,
        mean: Any = ZERO,
        kappa: Any = ONE,
        alpha: Any = ONE,
        beta: Any = ONE,
        *,
        arms: Any = None,
    ) -> None:
        super().__init__(normal_inverse_gamma, arms, mean=mean, kappa=kappa, alpha=alpha, beta=beta)


def gamma_poisson(arm: Array, reward: Any = None, *, alpha: Array, beta: Array) -> None:
    rate = numpyro.sample("rate", dist.Gamma(alpha, beta))
    numpyro.sample("reward", dist.Poisson(rate[arm]), obs=reward)


class GammaPoisson(ReadyMade):
    """`rate ~ Gamma(shape alpha, rate beta)` and `reward ~ Poisson(rate)`, for each arm."""

    _contradicted = staticmethod(conflicts.gamma_poisson)

    def __init__(self, alpha: Any = ONE, beta: Any = ONE, *, arms: Any = None) -> None:
        super().__init__(gamma_poisson, arms, alpha=alpha, beta=beta)


def gamma_exponential(arm: Array, reward: Any = None, *, alpha: Array, beta: Array) -> None:
    rate = numpyro.sample("rate", dist.Gamma(alpha, beta))
    numpyro.sample("reward", dist.Exponential(rate[arm]), obs=reward)


class GammaExponential(ReadyMade):
    """`rate ~ Gamma(shape alpha, rate beta)` and `reward ~ Exponential(rate)`, for each arm.

    Arms are ranked by their mean reward, 1 / rate.
    """

    _contradicted = staticmethod(conflicts.gamma_exponential)

    def __init__(self, alpha: Any = ONE, beta: Any = ONE, *, arms: Any = None) -> None:
        super().__init__(gamma_exponential, arms, alpha=alpha, beta=beta)


def dirichlet_categorical(arm: Array, reward: Any = None, *, values: Array, alpha: Array) -> None:
    probs = numpyro.sample("probs", dist.Dirichlet(alpha))
    numpyro.sample("reward", Valued(probs[arm], values), obs=reward)


class DirichletCategorical(ReadyMade):
    """`probs ~ Dirichlet(alpha)` for each arm, and the reward is one of `values`.

    `alpha` is one number, one for each value, or `[arms, values]`.
    """

    def __init__(self, values: Any, alpha: Any = 1, *, arms: Any = None) -> None:
        listed = checks.array("values", values)
        if listed.ndim != 1 or np.unique(listed).size < max(listed.size, 2):
            raise ValueError(
                f"values must list two or more distinct rewards, but it is {checks.brief(values)}. "
                "Merge categories of equal value by adding their alphas."
            )
        super().__init__(dirichlet_categorical, arms, values=listed, alpha=alpha)

    def _entry_shape(self, name: str) -> tuple[int, ...] | None:
        return None if name == "values" else self.params["values"].shape
