"""Plots of an experiment over time."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from bayesbandit.plots import style

_MOST_ARMS = 12


def allocation(shares: pd.DataFrame, ax: Axes | None) -> Axes:
    """Stacked shares, from a table by round and arm. Of many arms, the least pulled are pooled."""
    ax, edges = style.axes(ax), np.r_[0, shares.index]
    shown = _largest(np.diff(edges) @ shares.to_numpy())
    bands = [*shares.to_numpy().T[shown]]
    labels, looks = [*shares.columns[shown]], [style.bar(i) for i in range(shown.size)]
    if rest := shares.shape[1] - shown.size:
        bands, labels = [*bands, 1 - sum(bands)], [*labels, f"{rest:,} others"]
        looks.append({"color": "lightgrey", "edgecolor": "white"})
    handles, floor = [], np.zeros(len(shares))
    for band, look in zip(bands, looks, strict=True):
        look = {"facecolor": look.pop("color"), "linewidth": 0, **look}
        handles.append(ax.stairs(floor + band, edges, baseline=floor, fill=True, **look))
        floor = floor + band
    ax.set(xlabel="Round", ylabel="Share of pulls", xlim=(0, edges[-1]), ylim=(0, 1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    style.legend(ax, handles[::-1], labels[::-1])
    return ax


def history(stages: pd.DataFrame, level: float, ax: Axes | None) -> Axes:
    """Means and intervals, from summaries by number of rewards and arm. The best arms are shown."""
    ax, seen = style.axes(ax), stages.index.unique(0).to_numpy()
    mean, lower, upper, loss = (
        stages[name].to_numpy().reshape(seen.size, -1)
        for name in ("mean", "lower", "upper", "expected_loss")
    )
    shown, handles = _largest(np.where(np.isnan(mean[-1]), -np.inf, -loss[-1])), []
    for index, arm in enumerate(shown):
        look = style.line(index)
        handles += ax.plot(seen, mean[:, arm], marker="o" if seen.size < 3 else "", **look)
        band = {"color": look["color"], "alpha": min(0.2, 0.8 / shown.size), "linewidth": 0}
        ax.fill_between(seen, lower[:, arm], upper[:, arm], **band)
    # The first intervals are so wide that they would flatten the rest.
    later = np.ix_(np.arange(seen.size // 4, seen.size), shown)
    low, high = np.nanquantile(lower[later], 0.03), np.nanquantile(upper[later], 0.97)
    if np.isfinite(high - low) and high > low:
        ax.set_ylim(low - 0.1 * (high - low), high + 0.1 * (high - low))
    ax.set(
        xlabel="Rewards, in the order of their choices",
        ylabel=f"Expected reward (mean and {level:.0%} interval)",
    )
    style.legend(ax, handles, [*stages.index.get_level_values(1)[shown]])
    return ax


def _largest(values: np.ndarray) -> np.ndarray:
    return np.sort(np.argsort(-values, kind="stable")[:_MOST_ARMS])
