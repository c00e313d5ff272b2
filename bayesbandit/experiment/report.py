"""What an experiment's posterior says. Looking changes nothing."""

import warnings
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayesbandit.backend import lanes, threefry
from bayesbandit.core import Belief, Joint, Policy
from bayesbandit.data import checks, tables
from bayesbandit.data.logs import AnalysisWarning
from bayesbandit.experiment.actions import best_actions
from bayesbandit.experiment.deployment import Deployment, PolicyState
from bayesbandit.experiment.recorder import Learner
from bayesbandit.inference import fitting
from bayesbandit.inference.history import Columns
from bayesbandit.models import BetaBernoulli, Model, NormalInverseGamma, Posterior, observations
from bayesbandit.models.summary import ranked, summarise
from bayesbandit.policies import Discounted, Greedy
from bayesbandit.policies.learning import believers, model_of
from bayesbandit.spaces import TopK
from bayesbandit.storage.ledger import Ledger

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FEWEST_STAGES, _STAGES = 5, 40
_SUSPECT_RUN = 20  # rewards, with none of 0, after which the zeros look unreported


class Report:
    """Summaries and plots of an experiment, as it stands until the ledger's next call."""

    def __init__(self, ledger: Ledger, learner: Learner) -> None:
        self.ledger, self.learner, self.labels = ledger, learner, learner.setup.labels
        self.rows, self.waiting = ledger.rewarded(), ledger.pending()
        arms = len(self.labels)
        self.counts = np.bincount(self.rows["arm"], self.rows["count"], arms).astype(np.int64)
        self.pending = np.bincount(self.waiting["arm"], minlength=arms)
        self.is_binary = (
            np.isin(self.rows["reward"], (0, 1)).all() and not self.rows["variance"].any()
        )
        self._keys = partial(threefry.key_words, learner.setup.seed, 3, len(self.rows))

    @property
    def lacks_zeros(self) -> bool:
        """Whether it looks as if only conversions have been reported."""
        is_open = np.isin(self.rows["call"], self.waiting["call"])
        recent, settled = self.rows["reward"][is_open, 0], self.rows["reward"][~is_open, 0]
        if min(recent.size, len(self.waiting)) < _SUSPECT_RUN or not recent.all():
            return False
        # Unless the settled rows show that zeros are rare, they have gone unreported.
        zeros = (
            np.average(settled == 0, weights=self.rows["count"][~is_open]) if settled.size else 0
        )
        return bool(
            zeros * recent.size > _SUSPECT_RUN / 2 or (not settled.size and (recent == 1).all())
        )

    def summary(self, x: Any, level: float, control: Any = None, top: Any = None) -> pd.DataFrame:
        if self.lacks_zeros:
            warnings.warn(
                f"{len(self.waiting):,} choices are pending, and none made with them has had a 0. "
                "If no reward means 0, call close_pending(), or the posterior is far too high.",
                AnalysisWarning,
                3,
            )
        table = self.summarised(x, level, control, top=top)[0]
        return table if top is None else ranked(table)

    def summarised(
        self, x: Any, level: float, control: Any = None, needs_draws: bool = False, top: Any = None
    ) -> tuple[pd.DataFrame, Joint]:
        deployment, state = self._fitted
        belief, active = deployment.belief(state), self.ledger.active
        with lanes.settings():
            belief = fitting.refreshed(belief, self._keys)
        arguments = belief, deployment.layout, self._keys(2, 0), self._context(x), level
        space = (self.learner.deployment or deployment).space
        needs_draws = needs_draws or not space.is_single
        table, joint = summarise(
            *arguments, control=control, top=top, available=active, needs_draws=needs_draws
        )
        if not space.is_single:
            table = table.assign(
                prob_best=best_actions(space, active, joint)[0], expected_loss=np.nan
            )
        table.insert(0, "n", self.counts)
        table.insert(7, "pending", self.pending)
        return table if active.all() else table.assign(retired=~active), joint

    @cached_property
    def posterior(self) -> Posterior:
        deployment, state = self._fitted
        binding, rows, policy = deployment.binding, self.rows, self.learner.policy
        model = model_of(policy)
        if binding is None:
            raise ValueError(
                "A belief of your own has no latents to draw. Use summary() or plot(), or write it "
                "as a Model."
            )
        data = None
        # Totals and discounted rows are not observations that ArviZ could check one by one.
        if len(rows) and not (rows["span"].any() or deployment.is_discounted):
            rewards = dict(zip(deployment.sites, rows["reward"].T, strict=True))
            x = None if binding.program.x_shape is None else rows["x"]
            data = Columns(rows["arm"].astype("int32"), x, observations.filled(binding, rewards))
        return Posterior(
            model or self._standard_model(),
            binding,
            deployment.belief(state),
            believers(policy)[0].inference if model else "auto",
            self.learner.setup.seed,
            data,
            self.counts if data is None else None,
        )

    def history(self, x: Any, level: float) -> pd.DataFrame:
        """Summaries after more and more of the rows, indexed by their number and the arm.

        Rows are taken in the order of their choices, as those whose rewards come first may differ.
        """
        deployment, context, rows = self._fitted[0], self._context(x), self.rows
        seen = rows["count"].cumsum()
        # A day's totals are one step, as its successes and failures are separate rows.
        ends = np.flatnonzero((rows["span"] == 0) | (np.diff(rows["call"], append=-1) != 0))
        wanted = np.arange(1, _STAGES + 1) / _STAGES * seen[-1]
        ends = np.unique(ends[np.minimum(seen[ends].searchsorted(wanted), ends.size - 1)]) + 1
        state, stages, is_pulled = deployment.start, {}, np.zeros(len(self.labels), bool)
        for end, piece in zip(ends, np.split(rows, ends[:-1]), strict=True):
            state = deployment.learn(state, piece, self.ledger.vectors)[0]
            arguments = (
                deployment.belief(state),
                deployment.layout,
                self._keys(2, 0),
                context,
                level,
            )
            stages[seen[end - 1]] = table = summarise(*arguments, rough=True, needs_draws=False)[0]
            is_pulled[piece["arm"]] = True
            table.loc[~is_pulled, ["mean", "lower", "upper"]] = np.nan
            table.index = self._shown
        return pd.concat(stages, names=["rewards"])

    def allocation(self) -> pd.DataFrame:
        """Each arm's share of the pulls, in stretches that are indexed by their last round."""
        rows = self.ledger.rows
        stretches = int(np.clip(self.ledger.rounds // 50, _FEWEST_STAGES, _STAGES))
        stretch = (rows["round"] / self.ledger.rounds * stretches).astype(np.int64)
        weights, arms = np.where(rows["span"] > 0, rows["count"], 1), len(self.labels)
        counts = np.bincount(stretch * arms + rows["arm"], weights, stretches * arms).reshape(
            -1, arms
        )
        ends = pd.Series(rows["round"] + 1).groupby(stretch).max()
        counts = counts[ends.index]
        return pd.DataFrame(counts / counts.sum(1, keepdims=True), ends, self._shown)

    def plot(self, what: str, x: Any, level: float, ax: "Axes | None") -> "Axes":
        from bayesbandit import plots

        if what not in (kinds := ("posterior", "allocation", "history")):
            raise ValueError(f"what is {what!r}. {checks.suggestion(what, kinds)}")
        if what == "posterior":
            table, joint = self.summarised(x, level, needs_draws=True)
            return plots.posteriors(table.set_axis(self._shown), joint, level, ax)
        if not (self.ledger.size if what == "allocation" else len(self.rows)):
            raise ValueError(f"There is no {what} to plot yet. Record some choices and rewards.")
        if what == "allocation":
            return plots.allocation(self.allocation(), ax)
        return plots.history(self.history(x, level), level, ax)

    def display(self, place: str) -> tuple[list[str], pd.DataFrame]:
        lines = [
            f"Experiment in {place}: {self.counts.sum():,} rewards, {len(self.waiting):,} pending",
            repr(self.learner.policy),
        ]
        deployment = self.learner.deployment
        if deployment is None or (
            deployment.layout.schema is not None
            and (deployment.binding or _has_own_belief(self.learner.policy))
        ):
            counts = {"n": self.counts, "pending": self.pending}
            return lines, pd.DataFrame(counts, tables.arm_index(self.labels))
        if self.lacks_zeros:
            lines.append("Zeros seem to be unreported: see close_pending().")
        return lines, self.summarised(None, 0.95)[0]

    @property
    def _shown(self) -> pd.Index:
        pairs = zip(self.labels, self.ledger.active, strict=True)
        return tables.arm_index(
            label if active else f"{label} (retired)" for label, active in pairs
        )

    @cached_property
    def _fitted(self) -> tuple[Any, PolicyState]:
        """The policy's own model or belief, or else a standard one, with its state."""
        policy, setup, deployment, state, _ = self.learner
        if model_of(policy) is not None or (deployment and _has_own_belief(policy)):
            if deployment is None:
                raise ValueError("The model needs features, and has seen none yet. Pass x=.")
            return deployment, state
        observer: Policy = Greedy(self._standard_model())
        for part in policy.parts():
            observer = (
                Discounted(observer, part.discount) if isinstance(part, Discounted) else observer
            )
        deployment = Deployment(observer, TopK(1), setup)
        return deployment, deployment.learn(deployment.start, self.rows, self.ledger.vectors)[0]

    def _standard_model(self) -> Model:
        """For other rewards than 0 and 1, a prior on their own scale that is worth little."""
        if self.is_binary:
            return BetaBernoulli()
        arm, count, reward = self.rows["arm"], self.rows["count"], self.rows["reward"][:, 0]
        centre = np.average(reward, weights=count)
        means = np.bincount(arm, count * (reward - centre), len(self.labels)) / np.maximum(
            self.counts, 1
        )
        squares = count @ (reward - centre - means[arm]) ** 2 + (count - 1) @ self.rows["variance"]
        between = np.average(means**2, weights=self.counts)
        noise = squares / max(count.sum() - np.count_nonzero(self.counts), 1) or between or 1.0
        return NormalInverseGamma(centre, 0.01 * noise / (noise + between), 1, noise)

    def _context(self, x: Any) -> Any:
        layout, rows = self._fitted[0].layout, self.ledger.rows
        if x is None and layout.schema is not None and len(rows):
            if layout.schema.per_arm:
                raise ValueError(
                    "The arms have features of their own. Pass x=, with a row for each."
                )
            return observations.Population(rows["x"], np.maximum(rows["count"], 1))
        return observations.as_context(layout, observations.read_comparison(layout, x))


def _has_own_belief(policy: Policy) -> bool:
    given = (part.model for part in believers(policy))
    return any(isinstance(belief, Belief) and belief.is_posterior for belief in given)
