"""A rank plot."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayesbandit.plots import style

_MOST_LINES, _MOST_NAMED = 50, 7


def ranks(excess: pd.DataFrame, band: np.ndarray, summary: pd.DataFrame, ax: Axes | None) -> Axes:
    """A line for each quantity's `excess` of ranks below each share. The worst are shown."""
    ax = style.axes(ax)
    shares, worst = np.r_[0, excess.columns, 1], summary.nsmallest(_MOST_LINES, "p_value")
    low, high = np.pad(band, ((0, 0), (1, 1)))
    handles: list[object] = [ax.fill_between(shares, low, high, color="0.9", lw=0)]
    named = list(worst.index[worst["flagged"]][:_MOST_NAMED])
    for name in worst.index:
        is_named = name in named
        look = style.line(named.index(name)) if is_named else {"color": "0.6", "lw": 0.7}
        lines = ax.plot(shares, np.pad(excess.loc[name], 1), zorder=2 + is_named, **look)
        handles += lines * is_named
    style.legend(ax, handles, ["95% band for all", *named])
    ax.set(
        xlabel="Rank of the truth, as a share of the draws",
        ylabel="Excess share of fits with a lower rank",
        xlim=(0, 1),
    )
    return ax
