"""A plot of the arms' posteriors."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import ndimage

from bayesbandit.core import Joint
from bayesbandit.plots import style

_MOST_ARMS = 50
_BINS = 200


def posteriors(
    summary: pd.DataFrame, joint: Joint, level: float, ax: Axes | None, top: int | None = None
) -> Axes:
    """A ridge for each arm, over its interval and mean. Of many arms, the best are ranked."""
    chance_of = summary["prob_best" if top is None else "prob_top"]
    shown = np.lexsort((-summary["mean"], -chance_of))[:_MOST_ARMS]
    shown = np.sort(shown) if top is None and shown.size == len(summary) else shown
    ax = style.axes(ax, height=1.4 + 0.55 * min(shown.size, 6) + 0.17 * max(shown.size - 6, 0))
    colour, table = style.line(0)["color"], summary.iloc[shown]
    heights = -np.arange(shown.size)
    for height, values in zip(heights, joint.draws[shown], strict=True):
        low, high = np.quantile(
            values, [0.001, 0.999], weights=joint.weights, method="inverted_cdf"
        )
        if high - low > 1e-12 * abs(high):
            counts, edges = np.histogram(values, _BINS, (low, high), weights=joint.weights)
            density = ndimage.gaussian_filter1d(counts * 1.0, _BINS / 35)
            ridge = height + 0.75 * density / density.max()
            ax.fill_between(
                (edges[1:] + edges[:-1]) / 2, height, ridge, color=colour, alpha=0.3, lw=0
            )
    ax.hlines(heights, table["lower"], table["upper"], color=colour)
    ax.plot(table["mean"], heights, "o", color=colour, markersize=4)
    ax.set_yticks(heights, [style.text(label) for label in table.index])
    name = "Arm" if shown.size == len(summary) else f"Arm ({shown.size} of {len(summary):,})"
    ax.set(
        xlabel=f"Expected reward (mean and {level:.0%} interval)",
        ylabel=name,
        ylim=(0.6 - shown.size, 1),
    )
    chances = ax.secondary_yaxis("right")
    chances.set_yticks(heights, [f"{chance:.1%}" for chance in chance_of.iloc[shown]])
    chances.set_ylabel(f"Probability of being {f'in the top {top:,}' if top else 'best'}")
    return ax
