"""What a simulation returns."""

from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayesbandit.core import Environment, Problem
from bayesbandit.data import checks, logs, tables
from bayesbandit.data.schema import Schema
from bayesbandit.designs.cells import Basis
from bayesbandit.designs.stopping import CONSTANT_RATES, StopRule
from bayesbandit.simulation.loop import Plan

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes


class Result:
    """The outcome of `simulate`.

    Attributes
    ----------
    precision
        "float32" or "float64".
    """

    def __init__(
        self,
        outputs: dict[Hashable, dict[str, np.ndarray]],
        problem: Problem,
        marks: np.ndarray,
        environment: Environment,
        stop: StopRule | None,
        plan: Plan,
    ) -> None:
        self._problem, self._environment, self._stop = problem, environment, stop
        self._measure, self._marks, self._batch = environment.measure, marks, plan.batch
        self.precision = "float64" if plan.float64 else "float32"
        self._rows = {name: _under("rows", found) for name, found in outputs.items()}
        self._metrics = _stacked([_under("metrics", found) for found in outputs.values()])
        self._diagnostics = _stacked([_under("diagnostics", found) for found in outputs.values()])
        self._pulls = _stacked([*outputs.values()])["pulls"]

    @cached_property
    def metrics(self) -> "xr.Dataset":
        """The environment's metrics, by policy, replicate and round."""
        self._metrics = {k: v.astype(float, copy=False) for k, v in self._metrics.items()}
        return self._labelled(self._metrics, "round", self._marks)

    @cached_property
    def pulls(self) -> "xr.DataArray":
        """How often each arm was pulled, by policy, replicate and arm."""
        return self._labelled({"pulls": self._pulls}, "arm", self._arms)["pulls"]

    @cached_property
    def diagnostics(self) -> "xr.Dataset":
        """By policy and replicate, for approximate posteriors: counts of `refits`, `poor_fits` and
        each kind of trouble. For `DATS`: which arms it `removed`.
        """
        return self._labelled(self._diagnostics, "arm", self._arms)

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
        last = {name: values[..., -1].astype(float) for name, values in self._metrics.items()}
        final, names = last[self._measure], list(self._rows)
        means = final.mean(axis=1)
        base = means.argmin() if baseline is None else names.index(self._known(baseline))
        table = {self._measure: means, "se": _standard_error(final), "median": np.median(final, 1)}
        if "best" in last:
            table["best_share"] = last["best"].mean(axis=1) / self._marks[-1]
        difference = final - final[base]
        table |= {"difference": difference.mean(1), "difference_se": _standard_error(difference)}
        if "poor_fits" in self._diagnostics:
            table["poor_fit_share"] = (self._diagnostics["poor_fits"] > 0).mean(axis=1)
        return pd.DataFrame(table, self._policies)

    def stopping(self) -> pd.DataFrame:
        """How the rule given as `stop=` did, by policy.

        `power` is the share of replicates that stopped with a decision that was right at the time,
        and `wrong` the share that stopped with a wrong one; each has a standard error. For a rule
        with a control, `futility` is the share that kept it. `median_round` is when half had
        stopped, and is infinite if half never did. `mean_round` counts those as the whole run.
        `method` says how the arms were compared.
        """
        if (rule := self._stop) is None:
            raise ValueError(
                "No stopping rule was watched. Run simulate again with stop=StopRule()."
            )
        found = self._diagnostics
        stopped, rounds = found["winner"] >= 0, found["stop_round"]
        right = found["winner_lead"] + rule.margin > 0
        table: dict[str, Any] = {}
        if rule.control is not None:
            is_kept = found["winner"] == self._problem.labels.index(rule.control)
            right &= is_kept | (found["control_lead"] > 0)
        for name, share in (("power", stopped & right), ("wrong", stopped & ~right)):
            table |= {name: share.mean(axis=1), f"{name}_se": _standard_error(share)}
        if rule.control is not None:
            table["futility"] = is_kept.mean(axis=1)
        table["median_round"] = np.quantile(
            np.where(stopped, rounds, np.inf), 0.5, axis=1, method="lower"
        )
        table["mean_round"] = rounds.mean(axis=1)
        return pd.DataFrame(table, self._policies).assign(method=self._methods(rule))

    def _methods(self, rule: StopRule) -> list[str] | str:
        if "within_batches" not in self._diagnostics:
            return f"the rule of 0.1.0, which {CONSTANT_RATES}"
        flags = (
            self._diagnostics[k].any(axis=1) for k in ("within_batches", "assumes_constant_rates")
        )
        return [
            rule.method(Basis.BATCHES if by_batch else Basis.CHANCES, constant)
            for by_batch, constant in zip(*flags, strict=True)
        ]

    def plot(
        self,
        what: str | None = None,
        *,
        against: Mapping[str, Any] | None = None,
        lai_robbins: bool | float = False,
        level: float = 0.95,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Plot each policy's mean over replicates, with a confidence band for that mean.

        Parameters
        ----------
        what
            "best_share", "pulls", or one of `metrics`. The default is the environment's measure.
        against
            Plot final values against a number that varies by replicate, as `{"gap": gaps}`.
            Replicates with equal numbers are averaged.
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
        if against is not None:
            if what == "pulls" or lai_robbins is not False:
                raise ValueError("against is for metrics, and not with 'pulls' or lai_robbins.")
            final = (self.best_share if what == "best_share" else self.metrics[what]).isel(round=-1)
            return plots.finals(final, *_setting(against, final.sizes["replicate"]), level, ax)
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
        if not rows:
            raise ValueError("No log was kept. Run simulate again with log=True.")
        replicate = checks.count("replicate", replicate, least=0, most=len(rows["arm"]) - 1)
        valid = rows["valid"][replicate]
        order = np.argsort(rows["round"][replicate][valid], kind="stable")  # rewards may come late
        rows = {name: column[replicate][valid][order] for name, column in rows.items()}
        arm, schema, rounds = rows["arm"], self._problem.schema, rows["round"].astype(np.int64)
        rewards = _under("reward", rows) or {"reward": rows["reward"]}
        propensity, by_arm = np.full(arm.size, np.nan), {}
        if "probs" in rows:
            probs = np.minimum(rows["probs"], 1).astype(float)  # rounding can leave one just over 1
            propensity = probs[np.arange(arm.size), arm]
            by_arm = dict(zip(self._problem.labels, probs.T, strict=True))
        several = {"round": rounds} if self._problem.space.slots > 1 else {}
        x = rows.get("x")
        return logs.write(
            self._arms[arm],
            {name: values.astype(float) for name, values in rewards.items()},
            propensity,
            by_arm,
            before={},
            after={"batch": rounds // self._batch} | several,
            features={} if x is None else (schema or Schema(x.shape[1:])).table(x),
            context_free=x is None,
        )

    @property
    def _policies(self) -> pd.Index:
        return tables.arm_index(self._rows, "policy")

    @property
    def _arms(self) -> np.ndarray:
        return tables.arm_index(self._problem.labels).to_numpy()

    def _labelled(self, arrays: dict[str, np.ndarray], last: str, labels: Any) -> "xr.Dataset":
        import xarray as xr

        axes = {"policy": self._policies.to_numpy(), "replicate": np.arange(self._pulls.shape[1])}
        axes |= {last: labels} if any(array.ndim > 2 for array in arrays.values()) else {}
        return xr.Dataset({k: ([*axes][: v.ndim], v) for k, v in arrays.items()}, axes)

    def _known(self, policy: Any) -> Hashable:
        if policy not in self._rows:
            raise ValueError(
                f"There is no policy {policy!r}. {checks.suggestion(policy, self._rows)}"
            )
        return policy

    def _title(self) -> str:
        replicates = self._pulls.shape[1]
        name, rounds = self._measure.capitalize(), self._problem.horizon
        return f"{name} after {rounds:,} rounds, over {replicates:,} replicates"

    def __repr__(self) -> str:
        return f"{self._title()}\n{self.summary().to_string(float_format='{:.4g}'.format)}"

    def _repr_html_(self) -> str:
        return tables.as_html(self._title(), self.summary())


def _setting(against: Any, replicates: int) -> tuple[str, np.ndarray]:
    if not isinstance(against, Mapping) or len(against) != 1:
        raise TypeError("against must be a dict with one name, such as {'gap': gaps}.")
    ((name, values),) = against.items()
    values = checks.array(f"against[{name!r}]", values).ravel()
    checks.one_for_each_replicate(f"against[{name!r}]", values, replicates)
    return name, values


def _under(group: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Take out the arrays whose names start with `group/`."""
    names = [name for name in arrays if name.startswith(f"{group}/")]
    return {name.partition("/")[2]: arrays.pop(name) for name in names}


def _stacked(each: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Move every policy's arrays into one by name, with zeros for the policies that lack it."""
    stacked = {}
    for name in dict.fromkeys(name for arrays in each for name in arrays):
        found: list[Any] = [arrays.pop(name, None) for arrays in each]
        example = next(array for array in found if array is not None)
        found = [np.zeros_like(example) if array is None else array for array in found]
        stacked[name] = example[None] if len(each) == 1 else np.stack(found)
    return stacked


def _standard_error(values: np.ndarray) -> np.ndarray:
    """Of each row's mean."""
    size = values.shape[1]
    return values.std(axis=1, ddof=1) / size**0.5 if size > 1 else np.full(len(values), np.nan)
