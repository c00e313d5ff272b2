"""What a simulation returns."""

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd

from bayesbandit import checks, tables
from bayesbandit.analysis import StopRule
from bayesbandit.analysis import log as logs
from bayesbandit.beliefs.weighted import NOT_FINITE
from bayesbandit.core import Environment, Problem
from bayesbandit.simulation.runner import Run

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes


class Result:
    """The outcome of `simulate`.

    Attributes
    ----------
    metrics
        An xarray Dataset of the environment's metrics, by policy, replicate and round.
    pulls
        How often each arm was pulled, by policy, replicate and arm.
    diagnostics
        For approximate posteriors, counts by policy and replicate: `refits`, `poor_fits`, and each
        kind of trouble. For `DATS`, which arms it `removed`.
    precision
        "float32" or "float64".
    """

    def __init__(
        self,
        runs: list[Run],
        problem: Problem,
        marks: np.ndarray,
        environment: Environment,
        stop: StopRule | None,
    ) -> None:
        import xarray as xr

        self._problem, self._environment, self._stop = problem, environment, stop
        self._measure = environment.measure
        self._rows, self._batch = {run.name: run.rows for run in runs}, runs[0].plan.batch
        self.precision = "float64" if runs[0].plan.float64 else "float32"
        coords = {"policy": _index(self._rows), "replicate": np.arange(runs[0].replicates)}
        sums = {
            name: (
                ("policy", "replicate", "round"),
                _stacked([run.metrics.pop(name) for run in runs]).transpose(0, 2, 1),
            )
            for name in list(runs[0].metrics)
        }
        self.metrics = xr.Dataset(sums, coords | {"round": marks})
        self.diagnostics = _diagnostics(runs).assign_coords(coords)
        if "arm" in self.diagnostics.dims:
            self.diagnostics = self.diagnostics.assign_coords(arm=_index(problem.labels))
        pulls = _stacked([run.pulls for run in runs])
        self.pulls = xr.DataArray(pulls, coords | {"arm": _index(problem.labels)}, name="pulls")

    @property
    def regret(self) -> "xr.DataArray":
        """Cumulative pseudo-regret, by policy, replicate and round."""
        if "regret" not in self.metrics:
            raise ValueError(f"This environment has no regret. Use metrics[{self._measure!r}].")
        return self.metrics["regret"]

    @property
    def best_share(self) -> "xr.DataArray":
        """The share of rounds so far whose action was optimal, by policy, replicate and round."""
        if "best" not in self.metrics:
            raise ValueError("This environment does not report a 'best' metric.")
        return (self.metrics["best"] / self.metrics["round"]).rename("best_share")

    def summary(self, baseline: Hashable | None = None) -> pd.DataFrame:
        """Final regret by policy, or the environment's own measure, such as "backlog".

        Columns are the mean `regret`, its standard error `se`, the `median`, the mean `best_share`,
        and the `difference` in regret from a baseline policy with its `difference_se`. Differences
        are paired by replicate, which is usually more precise than two means are. With
        approximate posteriors, `poor_fit_share` is the share of replicates that had a poor fit.

        Parameters
        ----------
        baseline
            A policy's name. The default is the policy with the lowest regret.
        """
        final = self.metrics.isel(round=-1)
        regret = pd.DataFrame(final[self._measure].values.T)
        names = list(self._rows)
        base = regret.mean().argmin() if baseline is None else names.index(self._known(baseline))
        difference = regret.sub(regret[base], axis=0)
        table = pd.DataFrame(
            {self._measure: regret.mean(), "se": regret.sem(), "median": regret.median()}
        )
        if "best" in final:
            table["best_share"] = final["best"].values.mean(axis=1) / self._problem.horizon
        table["difference"], table["difference_se"] = difference.mean(), difference.sem()
        if "poor_fits" in self.diagnostics:
            table["poor_fit_share"] = (self.diagnostics["poor_fits"].values > 0).mean(axis=1)
        return table.set_axis(pd.Index(names, name="policy", tupleize_cols=False))

    def stopping(self) -> pd.DataFrame:
        """How the rule given as `stop=` did, by policy.

        `power` is the share of replicates that stopped with a right decision, and `wrong` the share
        that stopped with a wrong one; each has a standard error. `median_round` is when half had
        stopped, and is infinite if half never did. `mean_round` counts those as the whole run.
        """
        if self._stop is None:
            raise ValueError(
                "No stopping rule was watched. Run simulate again with stop=StopRule()."
            )
        stopped, rounds = (
            self.diagnostics["winner"].values >= 0,
            self.diagnostics["stop_round"].values,
        )
        right = self.diagnostics["winner_lead"].values + self._stop.margin > 0
        table: dict[str, Any] = {}
        for name, share in (("power", stopped & right), ("wrong", stopped & ~right)):
            table |= {
                name: share.mean(axis=1),
                f"{name}_se": pd.DataFrame(share * 1.0).sem(axis=1).values,
            }
        table["median_round"] = np.quantile(
            np.where(stopped, rounds, np.inf), 0.5, axis=1, method="lower"
        )
        table["mean_round"] = rounds.mean(axis=1)
        return pd.DataFrame(table, pd.Index(list(self._rows), name="policy", tupleize_cols=False))

    def plot(
        self,
        what: str | None = None,
        *,
        lai_robbins: bool | float = False,
        level: float = 0.95,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Plot each policy's mean over replicates, with a confidence band for that mean.

        Parameters
        ----------
        what
            "best_share", "pulls", or one of `metrics`. The default is the environment's measure.
        lai_robbins
            Add the line C ln t to a plot of regret: True for the environment's constant, or C.
        level
            The confidence of the bands.
        """
        from bayesbandit import plots

        level = checks.level(level)
        what = self._measure if what is None else what
        known = ["best_share", "pulls", *self.metrics]
        if what not in known:
            raise ValueError(f"what is {what!r}. {checks.suggestion(what, known)}")
        if lai_robbins is not False and what != "regret":
            raise ValueError("lai_robbins is a bound on regret, so it needs what='regret'.")
        if what == "pulls":
            return plots.pulls(self.pulls, level, ax)
        constant = self._environment.lai_robbins() if lai_robbins is True else lai_robbins
        if constant is None:
            raise ValueError(
                "This environment does not know its Lai-Robbins constant. Pass it as "
                "lai_robbins=C; planning.lai_robbins computes it."
            )
        values = self.best_share if what == "best_share" else self.metrics[what]
        bound = None if constant is False else checks.number("lai_robbins", constant, least=0)
        return plots.curves(values, level, bound, ax)

    def log(self, policy: Hashable | None = None, replicate: int = 0) -> pd.DataFrame:
        """One replicate's rows in time order. It needs `simulate(..., log=True)`.

        Columns are `arm`, `reward`, `propensity`, `p_<arm>` for every arm, `batch` and any
        features. Where a policy does not know its probabilities, `propensity` is NaN.

        Parameters
        ----------
        policy
            A policy's name, which may be left out if there is only one.
        """
        only = next(iter(self._rows))
        rows = self._rows[only if policy is None and len(self._rows) == 1 else self._known(policy)]
        if rows is None:
            raise ValueError("No log was kept. Run simulate again with log=True.")
        replicate = checks.count("replicate", replicate, least=0, most=len(rows.arm) - 1)
        valid = rows.valid[replicate]
        order = np.argsort(rows.round[replicate][valid], kind="stable")  # rewards may come late
        rows = jax.tree.map(lambda column: column[replicate][valid][order], rows)
        arm, reward, x, probs = rows.arm, rows.reward, rows.x, rows.probs
        labels = self._problem.labels
        columns = {"arm": _index(labels)[arm]}
        for name, values in (reward if isinstance(reward, dict) else {"reward": reward}).items():
            columns[name] = values.astype(float)
        columns["propensity"] = np.full(arm.size, np.nan)
        if probs is not None:
            probs = np.minimum(probs, 1)  # rounding can leave a certain choice just over 1
            columns["propensity"] = probs[np.arange(arm.size), arm].astype(float)
            columns |= {
                f"p_{label}": p for label, p in zip(labels, probs.T.astype(float), strict=True)
            }
        columns["batch"] = rows.round.astype(np.int64) // self._batch
        if self._problem.space.slots > 1:
            columns["round"] = rows.round.astype(np.int64)
        table = logs.with_features(columns, x, self._problem.x_names)
        table.attrs["context_free"] = x is None
        return table

    def _known(self, policy: Any) -> Hashable:
        if policy not in self._rows:
            raise ValueError(
                f"There is no policy {policy!r}. {checks.suggestion(policy, self._rows)}"
            )
        return policy

    def _title(self) -> str:
        replicates = self.metrics.sizes["replicate"]
        name, rounds = self._measure.capitalize(), self._problem.horizon
        return f"{name} after {rounds:,} rounds, over {replicates:,} replicates"

    def __repr__(self) -> str:
        return f"{self._title()}\n{self.summary().to_string(float_format='{:.4g}'.format)}"

    def _repr_html_(self) -> str:
        return tables.as_html(self._title(), self.summary())


def _diagnostics(runs: list[Run]) -> "xr.Dataset":
    """Every policy's diagnostics, with zeros for the policies that lack one."""
    import xarray as xr

    examples = {name: values for run in runs for name, values in run.diagnostics.items()}
    return xr.Dataset(
        {
            name: (
                ("policy", "replicate", "arm")[: example.ndim + 1],
                np.stack([run.diagnostics.get(name, 0 * example) for run in runs]),
            )
            for name, example in examples.items()
            if not name.startswith(NOT_FINITE)
        }
    )


def _index(labels: Iterable[Hashable]) -> np.ndarray:
    """Labels as an array that keeps their types."""
    return pd.Index(list(labels), tupleize_cols=False).to_numpy()


def _stacked(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0][None] if len(arrays) == 1 else np.stack(arrays)
