"""A plot of a search's progress."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from bayesbandit.plots import style


def trials(log: pd.DataFrame, minimize: bool, ax: Axes | None) -> Axes:
    """Each trial's score, the best so far, and failures along the bottom."""
    ax, scores = style.axes(ax), log["score"]
    best = (scores.cummin() if minimize else scores.cummax()).ffill()
    handles = ax.plot(scores, "o", markersize=4, alpha=0.6, color=style.line(0)["color"])
    handles += ax.step(best.index, best, where="post", **style.line(1))
    if (failed := log.index[log["status"] == "failed"]).size:
        handles += ax.plot(failed, 0.02 + 0 * failed, "kx", transform=ax.get_xaxis_transform())
    ax.set(xlabel="Trial", ylabel="Score")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    style.legend(ax, handles, ["Trial", "Best so far", "Failed"][: len(handles)])
    return ax
