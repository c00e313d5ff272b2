"""Plots of simulation results."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import SymLogNorm
from scipy import special

from bayesbandit.plots import style

_AXIS_LABELS = {
    "best_share": "Share of rounds with the best action",
    "backlog": "Backlog (mean packets in a queue)",
    "longest": "Packets in the longest queue",
    "shortfall": "Shortfall of the best architecture tried",
}
_MOST_TICKS, _MOST_BARS = 50, 80


def curves(values: xr.DataArray, level: float, lai_robbins: float | None, ax: Axes | None) -> Axes:
    """Means over replicates against the round, with confidence bands."""
    ax, rounds, labels = style.axes(ax), values["round"].values, list(values["policy"].values)
    handles = _bands(ax, rounds, *_mean_and_margin(values, level), labels)
    if lai_robbins is not None:
        labels.append(f"Lai-Robbins: {lai_robbins:.3g} ln t")
        handles += ax.plot(
            rounds, lai_robbins * np.log(rounds), ":", color="grey", label=labels[-1]
        )
    name = str(values.name)
    ax.set(xlabel="Round", ylabel=_axis_label(name))
    if name in ("backlog", "longest", "shortfall"):  # policies differ by orders of magnitude
        positive = values.mean("replicate").values
        least = positive[positive > 0].min(initial=1) if name == "shortfall" else 1
        ax.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(least)))
        ax.set_ylim(bottom=0)
    ax.margins(x=0)
    style.legend(ax, handles, labels)
    return ax


def finals(
    values: xr.DataArray, name: str, settings: np.ndarray, level: float, ax: Axes | None
) -> Axes:
    """Means over the replicates that share a setting, against that setting."""
    ax, labels = style.axes(ax), list(values["policy"].values)
    groups = values.assign_coords(setting=("replicate", settings)).groupby("setting")
    means, margins = np.stack([_mean_and_margin(group, level) for _, group in groups], axis=-1)
    handles = _bands(ax, np.unique(settings), means, margins, labels)
    ax.set(xlabel=style.text(name), ylabel=f"{_axis_label(values.name)} at the end")
    style.legend(ax, handles, labels)
    return ax


def _axis_label(metric: Any) -> str:
    return _AXIS_LABELS.get(metric, f"Cumulative {style.text(metric)}")


def _bands(ax: Axes, x: np.ndarray, means: Any, margins: Any, labels: list[Any]) -> list[Any]:
    handles = []
    for index, (mean, margin, label) in enumerate(zip(means, margins, labels, strict=True)):
        look, marker = style.line(index), "o" if x.size == 1 else None
        handles += ax.plot(x, mean, marker=marker, label=style.text(label), **look)
        band = {"color": look["color"], "alpha": min(0.2, 1 / len(labels)), "linewidth": 0}
        ax.fill_between(x, mean - margin, mean + margin, **band)
    return handles


def pulls(counts: xr.DataArray, level: float, ax: Axes | None) -> Axes:
    """Mean pulls of each arm: bars with confidence intervals, or if those are too many, a map."""
    ax, arms, policies = style.axes(ax), counts["arm"].values, list(counts["policy"].values)
    means, margins = _mean_and_margin(counts, level)
    if len(policies) > 1 and means.size > _MOST_BARS:
        image = ax.imshow(
            means, aspect="auto", cmap="cividis", norm=SymLogNorm(1), interpolation="nearest"
        )
        ax.figure.colorbar(image, ax=ax, label="Pulls")
        ax.set_yticks(range(len(policies)), map(style.text, policies))
        ax.set_ylabel("Policy")
    else:
        width, handles = 0.8 / len(policies), []
        for index, (mean, margin) in enumerate(zip(means, margins, strict=True)):
            centres = np.arange(arms.size) - 0.4 + width * (index + 0.5)
            look = {"lw": 0, "error_kw": {"lw": 0.8}, **style.bar(index)}
            handles.append(ax.bar(centres, mean, width, yerr=margin, **look))
        ax.set_ylabel("Pulls")
        style.legend(ax, handles, policies)
    shown = np.arange(0, arms.size, -(-arms.size // _MOST_TICKS))
    ticks, size = [style.text(arm) for arm in arms[shown]], 7 if shown.size > 25 else None
    ax.set_xticks(shown, ticks, rotation=90 if sum(map(len, ticks)) > 50 else 0, fontsize=size)
    ax.set_xlabel("Arm")
    return ax


def _mean_and_margin(array: xr.DataArray, level: float) -> tuple[np.ndarray, np.ndarray]:
    values, replicates = array.values, array.sizes["replicate"]
    if replicates == 1:
        return values[:, 0], np.zeros(values[:, 0].shape)
    factor = special.stdtrit(replicates - 1, (1 + level) / 2) / np.sqrt(replicates)
    return values.mean(axis=1), factor * values.std(axis=1, ddof=1)
