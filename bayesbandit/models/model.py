"""A user's NumPyro function as a prior, and as an environment."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np

from bayesbandit import checks
from bayesbandit.beliefs.exact import exact_belief
from bayesbandit.core import Belief, Environment, Problem, Space, Support
from bayesbandit.envs.generative import Generative
from bayesbandit.tracing import (
    CheckedProgram,
    Conjugacy,
    ModelError,
    NotConjugate,
    Source,
    check_contract,
    check_signature,
    find_conjugacy,
)
from bayesbandit.tracing.captured import with_own_arrays

INFERENCES = ("auto", "conjugate")


class Model:
    """A NumPyro function that describes a bandit.

    Parameters
    ----------
    fn
        `fn(arm, x=None, reward=None, **params)`, called on N rows; `x` may be left out. `arm` holds
        indices from 0, and the site "reward" observes `reward`. Arms are ranked by that site's
        mean, or by a deterministic site "expected_reward" if there is one.
    arms
        The number of arms, or their labels.
    params
        Keyword arguments for `fn`. Floats and arrays are traced, so `with_params` can change them
        without compiling again.

    Examples
    --------
    >>> import numpyro, numpyro.distributions as dist
    >>> def clicks(arm, reward=None):
    ...     rate = numpyro.sample("rate", dist.Beta(2, 50).expand([3]))
    ...     numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)
    >>> Model(clicks, arms=["control", "short", "bold"])
    Model(clicks, arms=['control', 'short', 'bold']): conjugate (Beta-Bernoulli)
    """

    def __init__(
        self, fn: Callable[..., Any], arms: Any, params: Mapping[str, Any] | None = None
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a NumPyro function, but it is {checks.brief(fn)}.")
        if not isinstance(params, Mapping | None):
            raise TypeError(f"params must be a dict by name, but it is {checks.brief(params)}.")
        self.fn = fn
        self._snapshot = with_own_arrays(fn, snapshot=True)
        self.labels: checks.Labels | None = checks.labels(arms)
        self._set_params(dict(params or {}), None)

    def with_params(self, **changes: Any) -> Self:
        """This model with some `params` changed. New floats and arrays compile nothing."""
        changed = copy.copy(self)
        changed._set_params(self.params | changes, self._source)
        return changed

    def environment(
        self, truth: Mapping[str, Any] | None = None, *, space: Space | None = None
    ) -> Environment:
        """An environment that draws its rewards from this model.

        Parameters
        ----------
        truth
            Values by latent site, each in the site's shape or with one row for each replicate. The
            other latents are drawn from the prior, anew for each replicate.
        space
            The actions allowed.
        """
        labels = self._own_labels("to serve as an environment")
        return Generative(self._bind(labels, None).checked, labels, truth, space)

    def belief(self, problem: Problem, inference: Any = "auto") -> Belief:
        """The prior over a problem's arms, in the form that `inference` updates."""
        self._check_arms(problem.labels)
        binding = self._bind(self.labels or problem.labels, problem.x_shape)
        self._check_rewards(problem, binding)
        return exact_belief(binding.checked.program, self._proof(binding))

    def check_inference(self, inference: Any) -> None:
        """Raise now if `inference` cannot be used with this model."""
        if inference not in INFERENCES:
            raise ValueError(
                f"inference is {inference!r}. {checks.suggestion(inference, INFERENCES)}"
            )
        for binding in self._bindings.values():
            self._proof(binding)

    def __repr__(self) -> str:
        assert self.labels is not None
        arms = list(self.labels) if checks.is_named(self.labels) else len(self.labels)
        engines = "".join(f": {binding.engine}" for binding in list(self._bindings.values())[:1])
        return f"Model({self._source.name}, arms={checks.brief(arms)}){engines}"

    def _set_params(self, params: dict[str, Any], previous: Source | None) -> None:
        self.params = params
        self._bindings: dict[Any, Binding] = {}
        settings = {name: value for name, value in params.items() if not _is_traced(value)}
        reusable = previous is not None and _identical(settings, previous.settings)
        self._source: Source = (
            previous if previous and reusable else Source(self._snapshot, settings)
        )
        check_signature(self._source, params)
        if self.labels is not None and not self._source.takes("x"):
            self._bind(self.labels, None)

    def _traced_params(self, labels: checks.Labels) -> dict[str, Any]:
        traced = self.params.keys() - self._source.settings.keys()
        return {name: np.array(self.params[name]) for name in sorted(traced)}

    def _bind(self, labels: checks.Labels, x_shape: tuple[int, ...] | None) -> "Binding":
        x_shape = x_shape if self._source.takes("x") else None
        if (labels, x_shape) not in self._bindings:
            with jax.enable_x64(True):
                params = self._traced_params(labels)
                checked = check_contract(self._source, params, len(labels), x_shape)
                self._bindings[labels, x_shape] = Binding(checked)
        return self._bindings[labels, x_shape]

    def _proof(self, binding: "Binding") -> Conjugacy:
        if binding.proof is None:
            raise ModelError(
                f"{self._source.name} is not conjugate: {binding.obstacle}. Exact updates need "
                "one of Beta-Bernoulli, Gamma-Poisson, Gamma-Exponential, Normal-Normal, "
                "Normal-Inverse-Gamma or Dirichlet-Categorical, with fixed hyperparameters."
            )
        return binding.proof

    def _own_labels(self, purpose: str) -> checks.Labels:
        if self.labels is None:
            raise ValueError(f"{self!r} needs arms= {purpose}. Give a count or a list of labels.")
        return self.labels

    def _check_arms(self, labels: checks.Labels) -> None:
        if self.labels is None:
            return
        if len(labels) != len(self.labels):
            raise ValueError(
                f"The model has {len(self.labels)} arms, but the environment has {len(labels)}. "
                "Give both the same arms."
            )
        if checks.is_named(labels) and checks.is_named(self.labels) and labels != self.labels:
            raise ValueError(
                f"The model's arms are {checks.brief(list(self.labels))}, but the environment's "
                f"are {checks.brief(list(labels))}. Give both the same labels in the same order."
            )

    def _check_rewards(self, problem: Problem, binding: "Binding") -> None:
        who, supports = f"The model {self._source.name}", binding.checked.supports
        fix = "Use a model whose likelihood allows them."
        if len(supports) == 1:
            problem.require_rewards(next(iter(supports.values())), who, fix)
            return
        given: dict[str, Support] = problem.rewards if isinstance(problem.rewards, dict) else {}
        if given.keys() != supports.keys() or not all(supports[n].covers(given[n]) for n in given):
            raise ValueError(
                f"{who} observes the sites {list(supports)}, which the environment does not give. "
                "Simulate from a model with the same sites."
            )


class Binding:
    """A model checked for one set of arms and features, and what is known of its conjugacy."""

    def __init__(self, checked: CheckedProgram) -> None:
        self.checked = checked
        self.proof: Conjugacy | None = None
        self.obstacle = ""
        try:
            self.proof = find_conjugacy(checked.program)
        except NotConjugate as reason:
            self.obstacle = str(reason)

    @property
    def engine(self) -> str:
        return (
            f"conjugate ({self.proof.family})" if self.proof else f"not conjugate ({self.obstacle})"
        )


def _is_traced(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(item, float) for item in value)
    if hasattr(value, "dtype") and np.ndim(value) > 0:
        return np.asarray(value).dtype.kind in "biuf"
    return isinstance(value, float | np.floating)


def _identical(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return first.keys() == second.keys() and all(first[name] is second[name] for name in first)
