"""A forest plot."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayesbandit.plots import style


def forest(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Plot what `estimate` or `evaluate` returns. An unbounded interval runs off the edge."""
    ax = style.axes(ax, height=min(1.2 + 0.3 * len(table), 16))
    heights, colour = -np.arange(len(table)), style.line(0)["color"]
    control = table.attrs.get("control")
    values = table[["estimate", "lower", "upper"]].to_numpy()
    finite = np.r_[values[np.isfinite(values)], [] if control is None else [0]]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    margin = 0.05 * (high - low) or 1
    ends = np.clip(values[:, 1:], low - margin, high + margin)
    ax.hlines(heights, *ends.T, color=colour)
    ax.plot(values[:, 0], heights, "o", color=colour, markersize=5)
    for height in heights[np.isnan(ends).any(axis=1)]:
        ax.text(low, height, "not identified", color="grey", verticalalignment="center")
    if control is not None:
        ax.axvline(0, color="grey", linewidth=0.8, zorder=0)
    shown = slice(None, None, -(-len(table) // 60))
    ax.set_yticks(heights[shown], [style.text(label) for label in table.index[shown]])
    what = "Mean reward" if control is None else f"Difference from {style.text(control)}"
    level = f" ({table.attrs['level']:.0%} interval)" if "level" in table.attrs else ""
    ax.set(xlabel=what + level, ylabel=str(table.index.name or "").capitalize())
    ax.set(xlim=(low - margin, high + margin), ylim=(0.4 - len(table), 0.6))
    return ax
