"""A user's NumPyro function as a prior, and as an environment."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from bayesbandit.backend import lanes
from bayesbandit.core import Belief, Environment, Problem, Simulable, Space
from bayesbandit.data import checks, features, labelling
from bayesbandit.data.features import Wanted
from bayesbandit.data.labelling import Labels
from bayesbandit.data.schema import Schema
from bayesbandit.envs.contexts import Contexts
from bayesbandit.envs.generative import Generative
from bayesbandit.models import observations
from bayesbandit.models.binding import Binding, check_inference, wanted_by
from bayesbandit.models.calibration import Calibration, check_calibration
from bayesbandit.models.conflicts import Conflict, Sample
from bayesbandit.models.posterior import Posterior
from bayesbandit.tracing import ModelError, Source, check_contract, check_signature
from bayesbandit.tracing.captured import with_own_arrays
from bayesbandit.tracing.signature import named_features


class Model(Simulable):
    """A NumPyro function that describes a bandit.

    Parameters
    ----------
    fn
        `fn(arm, age, region, reward=None, **params)`, called on N rows. `arm` holds indices from 0,
        and the site "reward" observes `reward`. Any other argument with no default is a feature,
        taken by name from a table; `x` gets all of them as one array. Arms are ranked by the
        reward's mean, or by a deterministic site "expected_reward" if there is one.
    arms
        The number of arms, or their labels.
    params
        Keyword arguments for `fn`. Floats and arrays are traced, so `with_params` can change them
        without compiling again.
    levels
        For each feature that is text or a category, its labels in the order of the codes that `fn`
        gets. The default is a categorical column's own order, or else the first table's, sorted.

    Examples
    --------
    >>> import numpyro, numpyro.distributions as dist
    >>> def clicks(arm, reward=None):
    ...     rate = numpyro.sample("rate", dist.Beta(2, 50).expand([3]))
    ...     numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)
    >>> Model(clicks, arms=["control", "short", "bold"])
    Model(clicks, arms=['control', 'short', 'bold']): conjugate (Beta-Bernoulli)
    """

    _is_ready_made = False
    _trusts_proof = True

    def __init__(
        self,
        fn: Callable[..., Any],
        arms: Any,
        params: Mapping[str, Any] | None = None,
        *,
        levels: Mapping[str, Any] | None = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a NumPyro function, but it is {checks.brief(fn)}.")
        if not isinstance(params, Mapping | None):
            raise TypeError(f"params must be a dict by name, but it is {checks.brief(params)}.")
        self.fn = fn
        self.labels: Labels | None = labelling.labels(arms)
        self.params: dict[str, Any] = {}
        self._source = Source(
            with_own_arrays(fn, snapshot=True), {}, (), features.checked_levels(levels)
        )
        self._set_params(params or {})

    def with_params(self, **changes: Any) -> Self:
        """This model with some `params` changed. New floats and arrays compile nothing."""
        changed = copy.copy(self)
        changed._set_params(changes)
        return changed

    def fit(
        self,
        arm: Any,
        reward: Any = None,
        x: Any = None,
        inference: Any = "auto",
        seed: int = 0,
        *,
        weight: Any = None,
        trials: Any = None,
        successes: Any = None,
        count: Any = None,
        mean: Any = None,
        variance: Any = None,
    ) -> Posterior:
        """The posterior given rows of data or their totals, computed in float64.

        Parameters
        ----------
        arm
            Each row's arm label.
        reward
            Each row's reward; a dict or DataFrame by site name if the model observes several.
        x
            Each row's features, if the model takes any: a table, a dict of columns or an array.
        inference
            "auto" is exact where possible and otherwise "smc". The others are "conjugate", "nuts",
            "svi", "laplace", or an engine with settings, such as `SMC(particles=8192)`.
        weight
            How many times each row counts. It may be a fraction.
        trials, successes
            Totals of rewards that are 0 or 1, in place of `reward`.
        count, mean, variance
            Totals of other rewards. `variance` is the sample variance, as pandas gives it, and may
            be left out where the model does not estimate the noise.
        """
        totals = {"trials": trials, "successes": successes, "count": count, "mean": mean}
        prior = self._prior(x, inference, seed)
        return prior.update(arm, reward, x, weight=weight, variance=variance, **totals)

    def check_calibration(
        self,
        arm: Any,
        x: Any = None,
        inference: Any = "auto",
        seed: int = 0,
        *,
        replicates: int = 200,
        progress: bool | None = None,
    ) -> Calibration:
        """Check that `fit` is right for this model, by simulation-based calibration.

        Each replicate draws a truth from the prior and rewards from that truth, fits them, and
        ranks the truth among the posterior's draws (Talts and others, 2018).

        Parameters
        ----------
        arm, x
            The rows to draw rewards for, such as those of your data.
        inference
            The engine to check, as in `fit`.
        progress
            Whether to show a bar. The default shows one after 3 s.
        """
        replicates = checks.count("replicates", replicates, least=20, most=100_000)
        binding = self._fitted_binding(x, inference)
        values = observations.read_features(binding.layout, x)[0]
        indices = observations.read_design(binding.layout, arm, values)
        checks.count("the number of rows in arm", indices.size)
        prior_for = partial(Posterior.before_data, self, binding, inference)
        seed = checks.count("seed", seed, least=0)
        return check_calibration(binding, prior_for, indices, values, replicates, seed, progress)

    def prior_predictive(self, arm: Any = None, x: Any = None, seed: int = 0) -> Any:
        """Draws of the latents, expected rewards and rewards before any data, for ArviZ.

        Parameters
        ----------
        arm, x
            The rows to predict. The default is one row for each arm.
        """
        prior = self._prior(x, "auto", seed)
        return prior.predictive_as_prior(prior.labels if arm is None else arm, x)

    def environment(
        self,
        truth: Mapping[str, Any] | None = None,
        *,
        context: Any = None,
        space: Space | None = None,
    ) -> Environment:
        """An environment that draws its rewards from this model.

        Parameters
        ----------
        truth
            Values by latent site, each in the site's shape or with one row for each replicate. The
            other latents are drawn from the prior, anew for each replicate.
        context
            For a model that takes features: a table of visitors, one of whom is drawn for each
            round; or `function(key)` or `function(key, round)`. That gives `[d]` for all arms,
            `[K, d]` with a row for each, or a dict by name, in which `[K]` is a value for each arm
            and a category is a code.
        space
            The actions allowed.
        """
        labels = self._required_labels("to serve as an environment")
        contexts = None if context is None else Contexts(context, len(labels), self.wanted)
        schema = None if contexts is None else contexts.schema
        binding = self.bound(labels, schema, "Use model.environment(context=...).")
        if contexts is not None and contexts.table is not None:
            observations.check_indices(
                binding.program, np.zeros(len(contexts.table)), contexts.table
            )

        def as_first_read() -> Environment:
            return self.as_first_read().environment(truth, context=context, space=space)

        complete = self._whole_truth(truth, binding)
        world = Generative(binding.checked, labels, complete, space, contexts, as_first_read)
        if not self._is_ready_made:  # the check costs a compilation
            world.check_draws()
        return world

    def belief(self, problem: Problem, inference: Any = "auto") -> Belief:
        """The prior over a problem's arms, in the form that `inference` updates."""
        binding = self.binding(problem)
        binding.program.require_proper("a bandit must draw from its prior before there are data")
        self._check_rewards(problem, binding)
        rows = max((problem.horizon or 0) * problem.space.slots, problem.most_rows)
        with lanes.settings():
            return binding.belief(inference, 0 if problem.live else rows, thorough=problem.live)

    def binding(self, problem: Problem) -> Binding:
        """This model, checked for a problem's arms and features."""
        self._check_arms(problem.labels)
        fix = "Pass x=." if problem.live else "Use an environment that has features."
        return self.bound(self.labels or problem.labels, problem.schema, fix)

    @property
    def takes_features(self) -> bool:
        """Whether the function names any features, or has an argument `x`."""
        return self._source.takes_features

    @property
    def wanted(self) -> Wanted:
        """The columns that it takes from a table."""
        return wanted_by(self._source)

    @property
    def needs_arm_features(self) -> bool:
        """Whether arms differ only by their features, so that x is known to describe arms."""
        return False

    def own_labels(self) -> Labels | None:
        """The arms, if the model fixes them."""
        return self.labels

    def with_arms(self, labels: Labels, priors: Sequence[Mapping[str, Any]]) -> Self:
        """This model for `labels`, whose last arms are new and have the given `priors`."""
        raise ValueError(
            f"{self._signature()} fixes its number of arms. Give a model for all {len(labels)} "
            f"arms, in the order {checks.brief(list(labels))}, as add_arm(arm, model=...)."
        )

    @property
    def assumes_scale(self) -> bool:
        """Whether `conflict` can find anything."""
        return False

    def conflict(self, binding: Binding, sample: Sample) -> Conflict | None:
        """How rewards contradict the hyperparameters of a ready-made model, if they do."""
        return None

    def without_proof(self) -> Self:
        """This model, never to be updated exactly, as real rows contradicted its proof."""
        doubted = copy.copy(self)
        doubted._trusts_proof, doubted._bindings = False, {}
        return doubted

    def as_first_read(self) -> Self:
        """The model that the same line meant in 0.1.0, to recognise what that release stored."""
        return self

    def check_inference(self, inference: Any) -> None:
        """Raise now if `inference` cannot be used with this model."""
        check_inference(inference)
        for binding in self._bindings.values():
            binding.engine(inference)

    def describe(self, inference: Any = "auto") -> str:
        """This model, with the engine that `inference` gives it and why, if that is known yet."""
        engines = [f": {binding.describe(inference)}" for binding in self._bindings.values()]
        return self._signature() + "".join(engines[-1:])

    def __repr__(self) -> str:
        return self.describe()

    def _signature(self) -> str:
        return f"Model({self._source.name}, arms={checks.brief(self._shown_arms())})"

    def _shown_arms(self) -> Any:
        labels = self.labels or ()
        return list(labels) if labelling.is_named(labels) else len(labels)

    def _set_params(self, changes: Mapping[str, Any]) -> None:
        assert self.labels is not None
        traced, settings = {}, {}
        for name, value in changes.items():
            if isinstance(value, pd.Series) and len(value) == len(self.labels):
                value = np.asarray(
                    labelling.aligned(f"params[{name!r}]", value, self.labels, False)
                )
            elif labelling.is_by_arm(value, self.labels):
                value = value.loc[list(self.labels)]
            if _is_traced(value):
                traced[name] = np.array(value)
            else:
                settings[name] = with_own_arrays(value, snapshot=True)
        self.params = self.params | traced | settings
        source, named = self._source, named_features(self._source.function, self.params)
        if settings or traced.keys() & source.settings.keys() or named != source.features:
            kept = {k: v for k, v in source.settings.items() if k not in traced}
            self._source = dataclasses.replace(source, settings=kept | settings, features=named)
        if unused := [name for name in source.levels if name not in named]:
            raise ValueError(
                f"levels names {unused[0]!r}, which {source.name} does not take as a feature. Give "
                "it an argument of that name, with no default."
            )
        check_signature(self._source, self.params)
        self._bindings: dict[tuple[Labels, Schema | None], Binding] = {}
        if not self.takes_features:
            self.bound(self.labels, None)

    def _program_parts(
        self, labels: Labels, schema: Schema | None
    ) -> tuple[Source, dict[str, Any]]:
        """The function to run for these arms and features, and its traced parameters."""
        traced = self.params.keys() - self._source.settings.keys()
        return self._source, {name: self.params[name].copy() for name in sorted(traced)}

    def _whole_truth(self, truth: Any, binding: Binding) -> Any:
        """A world's given latents, and any that follow from them."""
        return truth

    def bound(self, labels: Labels, schema: Schema | None, fix: str = "Pass x=.") -> Binding:
        """This model, checked for these arms and features. `fix` says how to give features."""
        key = labels, schema if self.takes_features else None
        if schema is None and (named := self._source.features):
            raise ModelError(
                f"{self._source.name} needs the features {list(named)}. {fix} A setting goes in "
                "params=."
            )
        if key not in self._bindings:
            try:
                with lanes.settings():
                    checked = check_contract(*self._program_parts(*key), len(labels), key[1])
                    binding = Binding(checked, labels, self._is_ready_made)
                    self._bindings[key] = binding if self._trusts_proof else binding.without_proof()
            except (TypeError, AttributeError, IndexError, AssertionError) as error:
                if schema is None and self.takes_features:
                    raise ValueError(f"{self._source.name} needs features x. {fix}") from error
                error.add_note(
                    f"This came from running {self._source.name}. It gets JAX arrays, and "
                    "distributions need arrays too: convert lists and pandas columns by "
                    "jnp.asarray, and give values by arm as a pandas Series and not a dict."
                )
                raise
        return self._bindings[key]

    def _prior(self, x: Any, inference: Any, seed: int) -> Posterior:
        binding = self._fitted_binding(x, inference)
        return Posterior.before_data(self, binding, inference, checks.count("seed", seed, least=0))

    def _fitted_binding(self, x: Any, inference: Any) -> Binding:
        check_inference(inference)
        schema = None if x is None else features.read(x, None, self.wanted)[1]
        if schema is not None and self.needs_arm_features:
            schema = schema._replace(per_arm=True)
        return self.bound(self._required_labels("to be fitted"), schema)

    def _required_labels(self, purpose: str) -> Labels:
        if (labels := self.own_labels()) is None:
            raise ValueError(
                f"{self._signature()} needs arms= {purpose}. Give a count or a list of labels."
            )
        return labels

    def _check_arms(self, labels: Labels) -> None:
        if self.labels is None or labels == self.labels:
            return
        if len(labels) != len(self.labels):
            raise ValueError(
                f"The model has {len(self.labels)} arms, but the environment has {len(labels)}. "
                "Give both the same arms."
            )
        both_named = labelling.is_named(labels) and labelling.is_named(self.labels)
        if both_named or set(labels) == set(self.labels):
            raise ValueError(
                f"The model's arms are {checks.brief(list(self.labels))}, but the environment's "
                f"are {checks.brief(list(labels))}. Give both the same labels in the same order."
            )

    def _check_rewards(self, problem: Problem, binding: Binding) -> None:
        who, supports = f"The model {self._source.name}", binding.checked.supports
        fix = "Use a model whose likelihood allows them."
        if len(supports) == 1:
            problem.require_rewards(next(iter(supports.values())), who, fix)
            return
        problem.require_sites(supports, who)


def _is_traced(value: Any) -> bool:
    if isinstance(value, list | tuple):
        numbers = all(isinstance(item, int | float) for item in value)
        return numbers and any(isinstance(item, float) for item in value)
    if hasattr(value, "dtype") and np.ndim(value) > 0:
        return np.asarray(value).dtype.kind in "biuf"
    return isinstance(value, float | np.floating)
