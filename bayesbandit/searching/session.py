"""`Search`, and `search` for the whole loop in one call."""

import math
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import numpy as np
import pandas as pd

from bayesbandit.backend import lanes, threefry
from bayesbandit.core import Problem
from bayesbandit.data import checks, tables
from bayesbandit.inference.fitting import padded_size
from bayesbandit.policies import AdditiveThompson
from bayesbandit.policies.architectures import MOST_TRIALS, Searcher
from bayesbandit.searching.proposing import Exhausted, Options, Proposer
from bayesbandit.spaces import Product
from bayesbandit.storage.fingerprints import fingerprints
from bayesbandit.storage.journal import Journal
from bayesbandit.storage.ledger import PENDING, Call, Entry, Setup

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FIRST_FAILURES = 5  # with no success, after which the objective is taken to be broken


class _AlreadyScored(ValueError):
    """A trial was given a second score."""

    pass


class Trial(NamedTuple):
    """A proposed `architecture`, as a dict by slot. `score` is None until it is known."""

    id: int
    architecture: dict[str, Any]
    score: float | None = None


class Search:
    """Ask for architectures, train them as you like, and tell their scores.

    Parameters
    ----------
    space
        A `spaces.Product`, or a dict from each slot's name to its options.
    method
        The default is `AdditiveThompson()`.
    minimize
        Whether lower scores are better.
    path
        A SQLite file that holds the trials. The same line resumes the search, and several
        processes may share it.

    Examples
    --------
    >>> run = Search({"width": [16, 32, 64], "depth": [1, 2]})
    >>> for trial in run.ask(6):
    ...     run.tell(trial, trial.architecture["width"] - trial.architecture["depth"])
    >>> run.best.architecture
    {'width': 64, 'depth': 1}
    """

    def __init__(
        self,
        space: Product | Mapping[str, Any],
        method: Searcher | None = None,
        *,
        minimize: bool = False,
        seed: int = 0,
        path: Any = None,
    ) -> None:
        self.space = space if isinstance(space, Product) else Product(space)
        self.method = AdditiveThompson() if method is None else method
        if not isinstance(self.method, Searcher):
            raise TypeError(
                "method must be AdditiveThompson(), CMABNAS(), NaiveSampling(), Evolution() or "
                f"RandomSearch(), but it is {checks.brief(method)}."
            )
        self._seed, self._sign = checks.count("seed", seed, least=0), -1 if minimize else 1
        self._journal, self._proposer = Journal(path), Proposer(self.space)
        self._ledger, self._listed = self._journal.ledger, 0
        self._tried: set[Options] = set()  # of the first `_listed` trials
        self._state, self._learned = self._prepared(1), 0
        goal: dict[str, Any] = {"search": "minimize" if minimize else "maximize"}
        goal |= {} if path is None else fingerprints(self.space)
        setup = Setup(self._seed, self.space.labels, None, identity=goal)
        with self._journal.call():
            if not self._ledger.calls:
                self._journal.commit([Entry(Call("setup", time.time(), setup))])
            elif mismatch := _mismatch(self._ledger.setup, setup):
                raise ValueError(f"{path} holds {mismatch}, or use another path.")

    def ask(self, n: int | None = None) -> Any:
        """Propose a `Trial`, or a list of `n` different ones. The list is short if few are left."""
        count = 1 if n is None else checks.count("n", n, least=0, most=MOST_TRIALS)
        slots, trials = self.space.slots, []
        with self._journal.call():
            first = self._ledger.size // slots
            state = self._caught_up(first + count)
            self._tried.update(map(tuple, self._options(self._listed).tolist()))
            tried, self._listed = set(self._tried), first
            proposals: list[Options] = []
            for number in range(first, first + count):
                with lanes.settings():
                    words = threefry.key_words(self._seed, number)
                    weights, may_repeat = jax.device_get(_weights(state, words))
                    try:
                        rng = np.random.default_rng(words)
                        options = self._proposer.best(weights, () if may_repeat else tried, rng)
                    except Exhausted:
                        if proposals:
                            break
                        raise
                    state = _proposed(state, np.array(options, np.int32))
                tried.add(options)
                proposals.append(options)
                trials.append(Trial(number, self.space.architecture(options)))
            if proposals:
                self._journal.commit([self._proposal_entry(proposals)])
        return trials[0] if n is None else trials

    def tell(self, trial: Trial | int, score: Any, *, error: str | None = None) -> None:
        """Record a trial's score. None, NaN or an infinity is a failure, which ranks last.

        Parameters
        ----------
        error
            What went wrong, to keep in the log.
        """
        value = _score(score)
        with self._journal.call():
            slots, number = self.space.slots, trial.id if isinstance(trial, Trial) else trial
            number = checks.count("trial", number, least=0)
            rows = self._ledger.rows[number * slots : (number + 1) * slots].copy()
            if not len(rows) or rows["rewarded"][0] != PENDING:
                problem = "already has its score" if len(rows) else "has not been proposed"
                raise (_AlreadyScored if len(rows) else ValueError)(
                    f"Trial {number} {problem}. pending() lists those that await one."
                )
            rows["reward"], rows["count"], rows["rewarded"] = value, 1, self._ledger.next_call
            note = None if error is None else str(error).encode(errors="replace").decode()
            self._journal.commit([Entry(Call("observe", time.time(), note), rows)])

    def run(self, objective: Callable[[dict[str, Any]], Any], budget: int) -> Self:
        """Evaluate until `budget` trials are finished in all, starting with any that are pending.

        An exception in `objective` makes that trial a failure, but if the first five all fail, the
        last is raised and none is recorded. Ctrl-C stops early, and keeps the finished trials.
        """
        if not callable(objective):
            raise TypeError(f"objective must be a function, but it is {checks.brief(objective)}.")
        budget = checks.count("budget", budget, most=MOST_TRIALS)
        waiting, log = self.pending(), self.log()
        waiting = waiting[: max(0, budget - len(log) + len(waiting))]
        has_worked = (log["status"] == "done").any()
        held: list[tuple[Trial, Exception]] = []
        errors: list[str] = []
        try:
            while waiting or self._count_trials() < budget:
                trial = waiting.pop(0) if waiting else self.ask()
                if isinstance(outcome := _evaluated(objective, trial), Exception):
                    held.append((trial, outcome))
                else:
                    self._settle(trial, outcome)
                    has_worked = True
                while has_worked and held:
                    trial, outcome = held.pop(0)
                    errors.append(f"{type(outcome).__name__}: {outcome}")
                    self._settle(trial, None, errors[-1])
                if len(held) == _FIRST_FAILURES:
                    break
        except Exhausted:
            pass
        except KeyboardInterrupt:
            warnings.warn("The search was interrupted. run() continues it.", stacklevel=2)
            return self
        if held:
            held[-1][1].add_note(
                f"The first {len(held)} evaluation(s) failed, so the search stopped."
            )
            raise held[-1][1]
        if errors:
            message = f"{len(errors)} evaluation(s) failed, the first with {errors[0]}. See log()."
            warnings.warn(message, stacklevel=2)
        return self

    def pending(self) -> list[Trial]:
        """The trials that await their scores, such as those cut short by an interruption."""
        with self._journal.call(write=False):
            options, numbers = (
                self._options(),
                np.flatnonzero(self._firsts()["rewarded"] == PENDING),
            )
            return [Trial(int(i), self.space.architecture(options[i])) for i in numbers]

    @property
    def best(self) -> Trial:
        """The feasible architecture with the best score, or mean score if it has several."""
        with self._journal.call(write=False):
            options, scores = self._options(), pd.Series(self._firsts()["reward"][:, 0])
        scores = scores.where([*map(self.space.is_feasible, options)])
        if scores.isna().all():
            raise ValueError("No feasible trial has a score yet. Use tell() or run().")
        means = scores.groupby(
            np.unique(options, axis=0, return_inverse=True)[1].ravel()
        ).transform("mean")
        number = int((self._sign * means).idxmax())
        return Trial(number, self.space.architecture(options[number]), float(means[number]))

    def log(self) -> pd.DataFrame:
        """A row for each trial: its `score`, its `status`, any `error`, and its options."""
        with self._journal.call(write=False):
            rows, options, calls = self._firsts(), self._options(), self._ledger.calls
        scores, waits = rows["reward"][:, 0], rows["rewarded"] == PENDING
        columns: dict[Any, Any] = {
            "score": scores,
            "status": np.where(waits, "pending", np.where(np.isnan(scores), "failed", "done")),
            "error": [calls[call - 1].details if call else None for call in rows["rewarded"]],
        }
        for name, column in self.space.columns(options).items():
            columns[f"slot_{name}" if name in columns else name] = column
        return pd.DataFrame(columns).rename_axis("trial")

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plot each trial's score, and the best so far."""
        from bayesbandit import plots

        return plots.trials(self.log(), self._sign < 0, ax)

    def __repr__(self) -> str:
        log = self.log()
        counts = ", ".join(f"{n} {status}" for status, n in log["status"].value_counts().items())
        best = ""
        with suppress(ValueError):
            best = f"\nBest: {self.best}"
        method = type(self.method).__name__
        return f"Search of {self.space!r} by {method}: {counts or 'no trials'}{best}"

    def _count_trials(self) -> int:
        with self._journal.call(write=False):
            return len(self._firsts())

    def _settle(self, trial: Trial, score: float | None, error: str | None = None) -> None:
        """Another process that found this trial pending may have scored it first."""
        with suppress(_AlreadyScored):
            self.tell(trial, score, error=error)

    def _firsts(self) -> np.ndarray:
        """A trial has a row for each slot, all with its score. These are the first of each."""
        return self._ledger.rows[:: self.space.slots]

    def _options(self, first: int = 0) -> np.ndarray:
        return self._ledger.rows["arm"].reshape(-1, self.space.slots)[first:] - self.space.starts

    def _proposal_entry(self, proposals: list[Options]) -> Entry:
        arms = (np.array(proposals) + self.space.starts).ravel()
        rows = np.zeros(arms.size, self._ledger.setup.row_type)
        rows["id"], rows["arm"] = self._ledger.size + np.arange(arms.size), arms
        rows["round"], rows["call"] = rows["id"] // self.space.slots, self._ledger.next_call
        rows["vector"], rows["propensity"], rows["reward"] = -1, np.nan, np.nan
        return Entry(Call("choose", time.time()), rows)

    def _prepared(self, trials: int) -> Searcher:
        room = min(
            padded_size(checks.count("the number of trials", trials, 0, MOST_TRIALS), 4, 256),
            MOST_TRIALS,
        )
        problem = Problem(self.space.labels, self.space, horizon=room, live=True)
        return self.method.prepare(problem).as_arrays()

    def _caught_up(self, trials: int) -> Searcher:
        """The method after all the ledger's calls, with room for this many trials."""
        state, learned = self._state, self._learned
        if trials > len(state.trials.scores):
            state, learned = self._prepared(trials), 0
        rows, options = self._firsts(), self._options().astype(np.int32)
        scores = np.nan_to_num(self._sign * rows["reward"][:, 0], nan=-np.inf)
        scored = np.flatnonzero(rows["rewarded"] > learned)
        with lanes.settings():
            for number in np.flatnonzero(rows["call"] > learned):
                state = _proposed(state, options[number])
            for number in scored[rows["rewarded"][scored].argsort()]:
                state = _scored(state, number, scores[number])
        self._state, self._learned = state, len(self._ledger.calls)
        return state


def search(
    space: Product | Mapping[str, Any],
    objective: Callable[[dict[str, Any]], Any],
    budget: int,
    *,
    method: Searcher | None = None,
    minimize: bool = False,
    seed: int = 0,
    path: Any = None,
) -> Search:
    """Find an architecture with a high `objective(architecture)`, in `budget` evaluations.

    The other arguments are those of `Search`, which it returns. See `Search.run` for failures.

    Examples
    --------
    >>> space = {"width": range(8, 129, 8), "depth": [1, 2, 3, 4]}
    >>> found = search(space, lambda net: -abs(net["width"] - 48) - net["depth"], budget=40)
    >>> found.best.architecture
    {'width': 48, 'depth': 1}
    """
    return Search(space, method, minimize=minimize, seed=seed, path=path).run(objective, budget)


def _mismatch(stored: Setup, given: Setup) -> str | None:
    goal = (stored.identity or {}).get("search")
    if goal is None:
        return "an experiment. Open it with Experiment"
    old, new = stored.identity or {}, given.identity or {}
    if goal != new["search"]:
        return f"a search with another goal. Pass minimize={goal == 'minimize'}"
    if stored.labels != given.labels:
        differing = sorted(set(stored.labels) ^ set(given.labels), key=str) or "their order"
        return f"a search with another space (it differs in {checks.brief(differing)}). Give that"
    if changed := [
        name.partition("\n")[0] for name in old if new.get(name, old[name]) != old[name]
    ]:
        return f"a search whose options {checks.brief(changed)} had other settings. Give those"
    return None


def _evaluated(objective: Callable[[dict[str, Any]], Any], trial: Trial) -> float | Exception:
    try:
        score = objective(dict(trial.architecture))
    except Exception as error:
        return error
    if math.isnan(value := _score(score)):
        return ValueError(f"objective must return a finite number, but it gave {score}.")
    return value


def _score(given: Any) -> float:
    """A number, or NaN for a failure."""
    if given is None or given is pd.NA:
        return math.nan
    if (
        isinstance(given, str)
        or not hasattr(given, "__float__")
        or math.prod(getattr(given, "shape", ())) != 1
    ):
        raise TypeError(f"A score must be one number, but it is {checks.brief(given)}.")
    value = float(given.item() if hasattr(given, "item") else given)
    return value if abs(value) <= tables.LARGEST else math.nan


@lanes.jit
def _weights(state: Searcher, words: jax.Array) -> Any:
    return state.weights(threefry.wrap(words))


@lanes.jit
def _proposed(state: Searcher, options: jax.Array) -> Searcher:
    return state.proposed(options)


@lanes.jit
def _scored(state: Searcher, number: jax.Array, score: jax.Array) -> Searcher:
    return state.scored(number, score)
