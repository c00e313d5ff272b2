"""What `Model.fit` returns."""

import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np
import pandas as pd

from bayesbandit.backend import lanes, threefry
from bayesbandit.core import Belief, Joint
from bayesbandit.data import tables
from bayesbandit.data.schema import Schema
from bayesbandit.inference import fitting
from bayesbandit.inference.history import Columns
from bayesbandit.models import guard, observations
from bayesbandit.models.binding import Binding
from bayesbandit.models.conflicts import Sample, Schedule
from bayesbandit.models.observations import Observed
from bayesbandit.models.summary import draw_latents, expected, ranked, summarise
from bayesbandit.tracing import Program

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from bayesbandit.models.model import Model

_MOST_EXPANDED = 1_000_000  # rewards that weighted rows are written out as


class Posterior:
    """A model's posterior. It never changes: `update` returns a new one.

    Attributes
    ----------
    labels
        The arms.
    """

    def __init__(
        self,
        model: "Model",
        binding: Binding,
        belief: Belief,
        inference: Any,
        seed: int,
        data: Columns | None = None,
        counts: np.ndarray | None = None,
    ) -> None:
        """`belief` has seen `data`, or else rows that are known only by their `counts` by arm."""
        self.labels = binding.labels
        self._model, self._inference, self._schedule = model, inference, Schedule()
        self._binding, self._belief, self._seed, self._updates = binding, belief, seed, 0
        program = binding.program
        x = None if program.x_shape is None else np.zeros((0, *program.x_shape))
        empty = Columns(np.zeros(0, np.int32), x, {s.name: np.zeros(0) for s in program.observed})
        self._seen, self._unlisted = Observed.of(data or empty), 0 if counts is None else counts

    @classmethod
    def before_data(cls, model: "Model", binding: Binding, inference: Any, seed: int) -> Self:
        """The prior."""
        with lanes.settings():
            belief = binding.belief(inference, 0, thorough=True)
            belief = fitting.started(belief, threefry.key_words(seed, 0, 0, 0))
        return cls(model, binding, belief, inference, seed)

    @property
    def engine(self) -> str:
        """How it was computed, and why."""
        return self._binding.describe(self._inference, fitting.why_chains(self._belief))

    @property
    def data(self) -> Columns:
        """All the rows so far, without their weights."""
        return self._seen.columns

    @property
    def x_names(self) -> tuple[str, ...] | None:
        """The names of the features' columns. A ready-made regression has a weight for each."""
        if (schema := self._binding.schema) is None:
            return None
        return (schema.with_indicators() if self._program.source.encodes else schema).headings

    def update(
        self,
        arm: Any,
        reward: Any = None,
        x: Any = None,
        *,
        weight: Any = None,
        trials: Any = None,
        successes: Any = None,
        count: Any = None,
        mean: Any = None,
        variance: Any = None,
    ) -> Self:
        """The posterior after more rows or totals, given as to `Model.fit`."""
        named = {"reward": reward, "weight": weight, "trials": trials, "successes": successes}
        named |= {"count": count, "mean": mean, "variance": variance}
        given = {name: values for name, values in named.items() if values is not None}
        parts = {} if reward is None else observations.by_site(self._binding.sites, reward)
        tables.check_order({"arm": arm, "x": x, **given, "reward": None, **parts})
        values, schema = observations.read_features(self._binding.layout, x)
        earlier = self._taking(schema)
        with lanes.settings():
            new = observations.read(earlier._binding, arm, given, values)
            if new.count.size == 0:
                return self
            updated, troubles = earlier._after(new)
        first_part = next(iter(new.columns.reward.values()))
        updated._schedule = self._schedule.after(first_part, new.count.sum())
        if updated._schedule.is_due and self._model.assumes_scale:
            updated._schedule = updated._schedule.done()
            (arms, values, rewards), *spread = updated._seen
            sample = Sample(arms, self._program.from_sites(rewards), values, *spread)
            if conflict := self._model.conflict(updated._binding, sample):
                conflict.report()
        fitting.warn(self._program.source.name, troubles)
        return updated

    @cached_property
    def samples(self) -> dict[str, np.ndarray]:
        """Equally weighted draws of each latent site, with the draws first."""
        places = self._binding.layout.places
        with lanes.settings():
            draw = lanes.jit(draw_latents, effort="some", static=(2,))
            draws = draw(self._settled, self._key(1), places)[0]
        return {name: np.moveaxis(np.asarray(values), -1, 0) for name, values in draws.items()}

    @property
    def diagnostics(self) -> dict[str, int]:
        """Counts of refits, and of those that had each kind of trouble. Empty if it is exact."""
        return {name: int(count) for name, count in self._settled.diagnostics().items()}

    def expected_rewards(self, x: Any = None) -> pd.DataFrame:
        """Each arm's expected reward under each of the `samples`, at one row of features."""
        latents = {name: np.moveaxis(values, 0, -1) for name, values in self.samples.items()}
        posterior, context = self._at(x)
        if isinstance(context, observations.Population):
            raise ValueError("x must be one row of features, or a table that is indexed by arm.")
        with lanes.settings():
            draws = lanes.jit(expected)(posterior._program, latents, context)
        return pd.DataFrame(np.asarray(draws).T, columns=tables.arm_index(self.labels))

    def summary(
        self, x: Any = None, level: float = 0.95, *, control: Any = None, top: int | None = None
    ) -> pd.DataFrame:
        """Each arm's expected reward.

        Columns are the number of rows `n`, the posterior `mean` and `sd`, a central interval from
        `lower` to `upper`, the probability of being best `prob_best`, and the `expected_loss` from
        choosing the arm over the best.

        Parameters
        ----------
        x
            For a model that takes features: one row of them; a table of visitors, over which to
            average; or a row for each arm, as a table indexed by arm or an array.
        control
            An arm to compare with. This adds the probability of beating it `prob_better`, the mean
            `difference` from it and the median `lift`, which is the difference as a share of the
            control's mean. Both have intervals.
        top
            A number k. This adds the probability of being among the best k arms `prob_top`, and
            sorts the arms by it.
        """
        table = self._summarised(x, level, control=control, top=top, needs_draws=False)[0]
        table.insert(0, "n", self._counts)
        return table if top is None else ranked(table)

    def plot(
        self,
        x: Any = None,
        level: float = 0.95,
        ax: "Axes | None" = None,
        *,
        top: int | None = None,
    ) -> "Axes":
        """Plot each arm's expected reward: its density, mean, interval and chance of being best.

        With `top=k`, arms are ranked by their chance of being among the best k, which is shown.
        """
        from bayesbandit import plots

        return plots.posteriors(*self._summarised(x, level, top=top), level, ax, top)

    def to_arviz(self, pointwise: bool | None = None) -> Any:
        """The posterior as ArviZ's `InferenceData` (0.x) or `DataTree` (1.x).

        Parameters
        ----------
        pointwise
            Whether to add the groups `log_likelihood` and `posterior_predictive`, which hold a
            number for every draw and row. The default adds them up to 20 million numbers.
        """
        from bayesbandit.models import export

        rows = None if np.any(self._unlisted) else self._seen.one_by_one(_MOST_EXPANDED)
        with lanes.settings():
            chains, statistics = fitting.sampler_report(self._settled)
            draws = export.Exporter(self._binding, self.samples, chains, self._key(3))
            return draws.as_posterior(rows, statistics, pointwise)

    def predictive_as_prior(self, arm: Any, x: Any) -> Any:
        """These draws and their predictions for some rows, in ArviZ's groups for a prior."""
        from bayesbandit.models import export

        values = observations.read_features(self._binding.layout, x)[0]
        indices = observations.read_design(self._binding.layout, arm, values)
        with lanes.settings():
            return export.Exporter(self._binding, self.samples, 1, self._key(3)).as_prior(
                indices, values
            )

    def draws_after(self, new: Observed) -> tuple[dict[str, np.ndarray], list[str]]:
        """The `samples` after checked rows, and what may be wrong with them. It never warns."""
        updated, troubles = self._after(new)
        updated._settled, more = fitting.settled(updated._belief, updated._key)
        return updated.samples, troubles + more

    def __repr__(self) -> str:
        table = "" if self._program.x_shape is not None else f"\n{self.summary()}"
        name, rows = self._program.source.name, self._counts.sum()
        return f"Posterior of {name}, {rows:,} rows: {self.engine}{table}"

    @property
    def _program(self) -> Program:
        return self._binding.program

    @property
    def _counts(self) -> np.ndarray:
        counts = np.bincount(self.data.arm, self._seen.count, len(self.labels)) + self._unlisted
        return counts if (counts % 1).any() else counts.astype(np.int64)

    def _after(self, new: Observed) -> tuple[Self, list[str]]:
        """The posterior after checked rows, and what may be wrong with its fit."""
        updated = copy.copy(self)
        for cached in ("_settled", "samples"):
            vars(updated).pop(cached, None)
        updated._updates += 1
        updated._seen = jax.tree.map(lambda *parts: np.concatenate(parts), self._seen, new)
        rows = fitting.merged(new.as_rows(self._binding), updated._key(7))
        updated._belief, troubles = fitting.absorb(self._belief, rows, updated._key)
        if guard.confirms_proof(self._binding, updated._belief, rows, updated._key(8)):
            return updated, troubles
        inference = "conjugate" if np.any(self._unlisted) else self._inference  # no rows to refit
        doubted = self._model.without_proof(), self._binding.without_proof()
        return self.before_data(*doubted, inference, self._seed)._after(updated._seen)

    def _at(self, x: Any) -> tuple[Self, np.ndarray | observations.Population | None]:
        """This posterior as it takes the features `x`, and what they say to compare the arms at."""
        comparison = observations.read_comparison(self._binding.layout, x)
        posterior = self._taking(comparison.schema)
        return posterior, observations.as_context(posterior._binding.layout, comparison)

    def _taking(self, schema: Schema | None) -> Self:
        """The same posterior, for features of which some integers have become real."""
        if schema == self._binding.schema:
            return self
        wider = copy.copy(self)
        vars(wider).pop("_settled", None)
        wider._binding = self._model.bound(self.labels, schema)
        wider._belief = jax.tree.map(
            lambda part: wider._program if isinstance(part, Program) else part,
            self._belief,
            is_leaf=lambda part: isinstance(part, Program),
        )
        return wider

    def _summarised(self, x: Any, level: float, **options: Any) -> tuple[pd.DataFrame, Joint]:
        posterior, context = self._at(x)
        layout = posterior._binding.layout
        return summarise(posterior._settled, layout, self._key(2), context, level, **options)

    def _key(self, purpose: int, step: int = 0) -> np.ndarray:
        return threefry.key_words(self._seed, self._updates, purpose, step)

    @cached_property
    def _settled(self) -> Belief:
        """The belief, with equal weights on its draws."""
        if not self._seen.count.size:
            self._program.require_proper("there are no rows yet")
        with lanes.settings():
            belief, troubles = fitting.settled(self._belief, self._key)
        fitting.warn(self._program.source.name, troubles)
        return belief
