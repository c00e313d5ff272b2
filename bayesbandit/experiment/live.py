"""`Experiment`."""

import html
import time
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from bayesbandit.core import Policy, Space
from bayesbandit.data import checks, labelling, tables
from bayesbandit.designs.stopping import StopRule
from bayesbandit.envs.stationary import checked_space
from bayesbandit.experiment import changes, frames, inputs, stopping
from bayesbandit.experiment.drawing import Drawer
from bayesbandit.experiment.reading import Readers
from bayesbandit.experiment.recorder import Learner, Recorder, read_rewards
from bayesbandit.experiment.report import Report
from bayesbandit.experiment.scrutiny import Scrutiny
from bayesbandit.experiment.stopping import Recommendation
from bayesbandit.inference import fitting
from bayesbandit.models import Model, Posterior, observations
from bayesbandit.policies.learning import model_of
from bayesbandit.spaces import Minimax, Product, Seats
from bayesbandit.storage.ledger import Call, Entry, Setup
from bayesbandit.tracing import vectors

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Choice(NamedTuple):
    """One visitor's arm. Where an action has several arms, `id` and `arm` are lists."""

    id: Any
    arm: Hashable | list[Hashable]
    propensity: float


class Experiment:
    """Run a policy on real visitors, whose rewards may come late and in any order.

    Parameters
    ----------
    policy
        Any policy that `simulate` takes. Unless it limits its own probabilities, it is wrapped in
        `WithPropensities`, whose decaying floor keeps the log fit for `estimate`.
    arms
        A count or labels. The default is the model's.
    seed
        A choice depends only on the seed, its id and the calls before it.
    path
        A SQLite file that holds the experiment. The same line opens it again.
    horizon
        The planned number of rounds, for policies that need it.
    space
        The actions allowed, such as `spaces.TopK(3)`. Actions of several arms have no propensities.
    refit
        Accept a policy or horizon that is not the file's, and refit the history with it.

    Examples
    --------
    >>> import bayesbandit as bb
    >>> live = bb.Experiment(bb.Thompson(bb.models.BetaBernoulli()), ["old", "new"], seed=1)
    >>> visits = live.choose(100)
    >>> live.observe(visits.id, visits.arm == "new")
    >>> live.summary().prob_best.idxmax()
    'new'
    """

    def __init__(
        self,
        policy: Policy,
        arms: Any = None,
        *,
        seed: int,
        path: Any = None,
        horizon: int | None = None,
        space: Space | None = None,
        refit: bool = False,
    ) -> None:
        if isinstance(space := checked_space(space), Minimax | Seats | Product):
            raise TypeError(f"An experiment cannot use {space!r}. For architectures, use Search.")
        policy = changes.deployable(policy, space)
        if arms is None and (model := model_of(policy)) is not None:
            arms = model.own_labels()
        if arms is None or (space.labels and not labelling.is_named(labelling.labels(arms))):
            arms = space.labels
        if arms is None:
            raise ValueError(
                "arms is needed, as the policy does not fix them. Give a list or count."
            )
        horizon = None if horizon is None else checks.count("horizon", horizon, most=10**15)
        setup = Setup(checks.count("seed", seed, least=0), inputs.labels(arms), horizon)
        self._recorder = Recorder(policy, space, setup, path, bool(refit))
        self._drawer, self._readers = Drawer(setup.seed), Readers()
        self._scrutiny = Scrutiny(self._recorder)
        self._report: tuple[int, Report] | None = None

    @property
    def policy(self) -> Policy:
        """The policy as deployed, before any data. `simulate` takes it unchanged."""
        with self._recorder.call(write=False):
            return self._recorder.learner.policy

    @property
    def arms(self) -> list[Any]:
        """The arms that can be chosen."""
        with self._recorder.call(write=False) as ledger:
            return [ledger.setup.labels[position] for position in np.flatnonzero(ledger.active)]

    def choose(self, n: int | None = None, x: Any = None, available: Any = None) -> Any:
        """Draw an arm for each of `n` visitors, and record the decisions.

        Parameters
        ----------
        x
            Features: a table with a row for each visitor, or one row for all. For features that
            differ by arm, `[K, d]` or `[n, K, d]`.
        available
            The arms on offer: labels or flags, for all visitors or a row for each.

        Returns
        -------
        A DataFrame of `id`, `arm` and `propensity`, or without `n` or a table of visitors, one
        `Choice`.
        """
        x = tables.as_pandas(x)
        size = (
            inputs.visitors(x, self._recorder.ledger)
            if n is None
            else checks.count("n", n, 0, 10**9)
        )
        count = 1 if size is None else size
        if count == 0:
            return frames.choices(np.zeros(0, self._recorder.ledger.rows.dtype), (), None)
        with self._recorder.call() as ledger:
            if hasattr(available, "columns"):
                tables.check_order({"x": x, "available": available})
            self._scrutiny.before_deciding()
            features, learner = self._contexts(x, size)
            mask = inputs.available(available, count, ledger)
            rows, vectors = self._drawer.draw(learner, ledger, count, mask, features)
            rows["call"] = self._recorder.next_call(learner)
            withheld = available is not None and bool((mask != ledger.active).any())
            reason = "available" if withheld else "x" if learner.deployment.reads_features else None
            call = Call("choose", time.time(), reason)
            self._recorder.commit(learner, Entry(call, rows, vectors))
        labels, single = learner.setup.labels, learner.deployment.space.is_single
        if size is not None:
            has_index = isinstance(x, pd.DataFrame) and not learner.setup.features.per_arm  # type: ignore[union-attr]
            index = x.index if has_index and len(x) == size else pd.RangeIndex(size)
            visitor = None if single else rows["round"] - rows["round"][0]
            table = frames.choices(rows, labels, visitor)
            return table.set_axis(index) if single else table
        if single:
            return Choice(int(rows["id"][0]), labels[rows["arm"][0]], float(rows["propensity"][0]))
        return Choice(rows["id"].tolist(), [labels[arm] for arm in rows["arm"]], np.nan)

    def probabilities(self, x: Any = None, available: Any = None) -> pd.Series:
        """Every arm's probability in the next choice. Nothing is recorded."""
        with self._recorder.call(write=False) as ledger:
            self._scrutiny.before_deciding()
            features, learner = self._contexts(x, None)
            if not learner.deployment.space.is_single:
                raise ValueError("Actions of several arms have no probabilities. Use summary().")
            mask = inputs.available(available, 1, ledger)
            probs = learner.deployment.probs(learner.state, mask, features)[0]
        return pd.Series(probs, tables.arm_index(learner.setup.labels), name="probability")

    def observe(self, ids: Any, rewards: Any) -> None:
        """Record the rewards of earlier choices, in any order.

        Parameters
        ----------
        rewards
            One for each id, or one for all; a dict or DataFrame if the model observes several
            sites.
        """
        with self._recorder.call() as ledger:
            given = ids.id if isinstance(ids, Choice) else ids
            given = given["id"] if hasattr(given, "columns") else given
            found = inputs.pending_ids(given, ledger)
            tables.check_order({"ids": given, "rewards": rewards})
            tables.check_keys(
                "id", given if isinstance(given, pd.Series) else found, "rewards", rewards
            )
            self._reward("observe", ledger.rows[found], rewards)
        self._warn()

    def close_pending(
        self, reward: Any = 0, *, older_than: Any = None, before: int | None = None
    ) -> int:
        """Give `reward` to the choices that have none, and return how many there were.

        If only conversions are reported, the posterior is too high until the rest are closed.

        Parameters
        ----------
        older_than
            Close only choices made at least this long ago, such as "36h" or a timedelta.
        before
            Close only choices with a lower id than this.
        """
        sites = self._recorder.ledger.setup.sites
        if sites and vectors.whole_name(sites) and np.ndim(reward) == 1:
            reward = {name: own[0] for name, own in observations.by_site(sites, reward).items()}
        if isinstance(reward, str) or not (tables.is_scalar(reward) or isinstance(reward, Mapping)):
            raise TypeError(
                f"reward must be one number, but it is {checks.brief(reward)}. Give a time limit "
                "as older_than=."
            )
        with self._recorder.call() as ledger:
            rows = ledger.pending()
            if older_than is not None:
                age = time.time() - ledger.times(rows["call"])
                rows = rows[age >= inputs.seconds("older_than", older_than)]
            if before is not None:
                rows = rows[rows["id"] < checks.count("before", before, least=0)]
            sites = ledger.setup.sites
            self._reward(
                "close",
                rows,
                reward if isinstance(reward, Mapping) else dict.fromkeys(sites, reward),
            )
        self._warn()
        return len(rows)

    def update(
        self,
        arms: Any,
        rewards: Any = None,
        x: Any = None,
        *,
        trials: Any = None,
        successes: Any = None,
        count: Any = None,
        mean: Any = None,
        variance: Any = None,
        name: str | None = None,
    ) -> None:
        """Learn from rows that this experiment did not choose, or from their totals.

        Parameters
        ----------
        arms, rewards, x
            Each row's arm, reward and any features.
        trials, successes
            Totals of rewards that are 0 or 1, in place of `rewards`.
        count, mean, variance
            Totals of other rewards. `variance` is the sample variance, as pandas gives it, and may
            be left out where the model does not estimate the noise.
        name
            A name for these rows, such as their date. It is refused if given again, so that running
            a cell twice cannot count them twice.
        """
        named = {"trials": trials, "successes": successes, "count": count, "mean": mean}
        named |= {"variance": variance, "rewards": rewards}
        given = {kind: values for kind, values in named.items() if values is not None}
        with self._recorder.call() as ledger:
            if name is not None and (name := str(name)) in ledger.names:
                raise ValueError(
                    f"The rows named {name!r} are already recorded. Nothing was added."
                )
            tables.check_order({"arms": arms, "x": x, **given})
            rows, learner = frames.history(self._recorder, arms, given, x)
            if len(rows):
                call = Call("update" if rewards is not None else "totals", time.time(), name)
                self._recorder.commit(self._recorder.learned(learner, rows), Entry(call, rows))
                self._scrutiny.note(rows)
        self._warn()

    def add_arm(self, arm: Hashable, model: Any = None, *, prior: Any = None) -> None:
        """Add an arm, or bring back a retired one.

        Parameters
        ----------
        model
            If the model fixes its number of arms, one with this arm after the others, or a policy
            with such a model. The history is refitted.
        prior
            The arm's own settings in a ready-made model, such as `{"alpha": 2, "beta": 50}`.
        """
        with self._recorder.call():
            changes.add_arm(self._recorder, arm, model, prior)
        self._warn()

    def remove_arm(self, arm: Hashable) -> None:
        """Stop choosing an arm. It keeps its data, and still takes its late rewards."""
        with self._recorder.call():
            changes.remove_arm(self._recorder, arm)

    def refit(self, model: Model | Policy) -> None:
        """Switch to another model or policy, and fit it to the history.

        It replaces every arm's prior. If its model has further arms after the present ones, they
        are added.
        """
        with self._recorder.call():
            changes.switch(self._recorder, model, None)
        self._warn()

    def summary(
        self, x: Any = None, level: float = 0.95, *, control: Any = None, top: int | None = None
    ) -> pd.DataFrame:
        """Each arm's expected reward, as in `Posterior.summary`, and its `pending` choices.

        Retired arms cannot be best. Where an action has several arms, `prob_best` is the chance
        of being in the best action. For a policy without a model, the posterior is that of
        `BetaBernoulli()` if rewards are 0 or 1, and otherwise of a vague Normal model.

        Parameters
        ----------
        x
            The features at which to compare the arms. The default averages over the visitors so
            far.
        control
            An arm to compare with, which adds the differences from it and the lifts over it.
        top
            A number k, to rank the arms by their probability of being among the best k.
        """
        with self._recorder.call(write=False):
            return self._looking(x).summary(x, level, control, top)

    def recommend(
        self,
        rule: StopRule | None = None,
        *,
        max_loss: float | None = None,
        context_free: bool | None = None,
    ) -> Recommendation:
        """Whether to stop, and for which arm. Looking often is safe.

        Parameters
        ----------
        rule
            The default is `StopRule()`, which names a wrong arm in at most 5% of experiments, even
            if the arms share a trend.
        max_loss
            Stop instead once an arm's posterior expected loss is at most this.
        context_free
            True vouches that `x` and `available` say nothing about a visitor's rewards.
        """
        if not isinstance(rule, StopRule | None):
            raise TypeError(f"rule must be a StopRule(...), but it is {checks.brief(rule)}.")
        if max_loss is not None and rule is not None:
            raise ValueError("Give rule or max_loss, and not both.")
        with self._recorder.call(write=False) as ledger:
            self._readers.survey.catch_up(ledger)
            if (advice := stopping.at_once(ledger, self._readers.survey)) is not None:
                return advice
            if max_loss is not None:
                most = checks.number("max_loss", max_loss, above=0)
                return stopping.by_loss(self._looking(None), most, context_free)
            learner, rule = self._recorder.learner, rule or StopRule()
            return stopping.by_rule(ledger, learner, self._readers, rule, context_free)

    def pending(self) -> pd.DataFrame:
        """The choices that have no reward yet: their `id`, `arm`, `propensity` and `time`."""
        with self._recorder.call(write=False) as ledger:
            rows = ledger.pending()
            return frames.choices(rows, ledger.setup.labels, None).assign(
                time=frames.times(ledger, rows)
            )

    def log(
        self,
        *,
        pending: Literal["keep", "drop"] | float = "keep",
        history: bool = True,
        probs: bool | None = None,
    ) -> pd.DataFrame:
        """Every row in time order, for `estimate` and `evaluate`. Totals are in `totals()`.

        Parameters
        ----------
        pending
            Choices without rewards have NaN, which an analysis refuses. "drop" leaves them out, and
            a number stands in for their rewards.
        history
            Whether to include the rows given to `update`. They have no id or propensity.
        probs
            Whether to add a column `p_<arm>` for every arm. The default does up to 100 million
            cells.
        """
        with self._recorder.call(write=False) as ledger:
            return frames.log(ledger, self._recorder.learner, pending, history, probs)

    def totals(self) -> pd.DataFrame:
        """The totals given to `update`: `time`, `arm`, `count`, `mean` and `variance`."""
        with self._recorder.call(write=False) as ledger:
            return frames.totals(ledger)

    def posterior(self) -> Posterior:
        """The posterior as it stands."""
        with self._recorder.call(write=False):
            return self._looking(None).posterior

    def to_arviz(self, pointwise: bool | None = None) -> Any:
        """The posterior for ArviZ, as in `Posterior.to_arviz`."""
        return self.posterior().to_arviz(pointwise)

    def plot(
        self,
        what: Literal["posterior", "allocation", "history"] = "posterior",
        *,
        x: Any = None,
        level: float = 0.95,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Plot the "posterior" now, the "allocation" of visitors, or the posterior's "history"."""
        with self._recorder.call(write=False):
            return self._looking(x).plot(what, x, level, ax)

    def __repr__(self) -> str:
        lines, table = self._display()
        return "\n".join([*lines, table.to_string(float_format="{:.4g}".format)])

    def _repr_html_(self) -> str:
        lines, table = self._display()
        return tables.as_html("<br>".join(map(html.escape, lines)), table)

    def _display(self) -> tuple[list[str], pd.DataFrame]:
        try:
            with self._recorder.call(write=False):
                file, report = self._recorder.file, self._looking(None)
                return report.display(file.path.name if file else "memory")
        except (ValueError, OSError) as error:
            return [f"Experiment: {error}"], pd.DataFrame()

    def _contexts(self, x: Any, size: int | None) -> tuple[Any, Learner]:
        values, features = inputs.contexts(
            x, size, self._recorder.ledger, self._recorder.learner.wanted
        )
        return values, self._recorder.learner_for(features, values)

    def _reward(self, kind: str, rows: np.ndarray, rewards: Any) -> None:
        recorder, learner = self._recorder, self._recorder.learner
        binding = learner.deployment.binding
        if binding and binding.program.has_masks and isinstance(rewards, Mapping):
            rewards = dict.fromkeys(learner.setup.sites, np.nan) | dict(rewards)  # may be hidden
        given = observations.by_site(learner.setup.sites, rewards)
        given = {site: tables.repeated(values, len(rows)) for site, values in given.items()}
        tables.check_lengths({"ids": rows, **given})
        if len(rows):
            rows["reward"] = read_rewards(learner.deployment, rows, given)
            rows["count"], rows["rewarded"] = 1, recorder.ledger.next_call
            rows = rows[rows["id"].argsort()] if len(rows) > 1 else rows
            recorder.commit(recorder.learned(learner, rows), Entry(Call(kind, time.time()), rows))
            self._scrutiny.note(rows)

    def _looking(self, x: Any) -> Report:
        recorder, calls = self._recorder, len(self._recorder.ledger.calls)
        if recorder.learner.deployment is None and x is not None:
            x = tables.as_pandas(x)
            return Report(
                recorder.ledger, self._contexts(x, inputs.visitors(x, recorder.ledger))[1]
            )
        if (model := model_of(recorder.learner.policy)) is not None:
            self._scrutiny.before_deciding(thorough=True)
        deployment = recorder.learner.deployment
        if deployment is None and model and not model.takes_features:
            return Report(recorder.ledger, recorder.learner_for(None, None))
        if x is not None and deployment and deployment.layout.schema:
            wider = observations.read_comparison(deployment.layout, x).schema
            if wider and wider != deployment.layout.schema:  # some integers have fractions here
                schema = wider._replace(per_arm=deployment.setup.features.per_arm)
                return Report(recorder.ledger, recorder.learner_for(schema, None))
        if (
            self._report is None
            or self._report[0] != calls
            or self._report[1].learner is not recorder.learner
        ):
            self._report = calls, Report(recorder.ledger, recorder.learner)
        return self._report[1]

    def _warn(self) -> None:
        """After the commit, so that a warning raised as an error loses no row."""
        with self._recorder.journal.lock:
            self._scrutiny.look()
        troubles, self._recorder.troubles = self._recorder.troubles, []
        if troubles:
            fitting.warn(self._recorder.learner.deployment.binding.program.source.name, troubles)
