"""The policies that VBOS counts as optimistic."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from bayesbandit import vbos
from bayesbandit.data import labelling
from bayesbandit.plots import style

_CORNERS = np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])
_STEPS, _DRAWS = 50, 200_000


def optimistic_set(mean: Any, sd: Any, ax: Axes | None = None) -> Axes:
    """Plot all policies over three Gaussian arms, with contours of `vbos.optimism`.

    Those in the shaded set are optimistic. It always holds Thompson sampling, and VBOS is its peak.
    """
    peak = vbos.vbos_policy(mean, sd)
    if peak.size != 3:
        raise ValueError(f"mean must list three arms for this plot, but it has {peak.size}.")
    labels = tuple(labelling.by_label(mean) or range(3))
    mean, sd = (np.asarray(labelling.aligned("sd", given, labels), float) for given in (mean, sd))
    steps = [(i, j, _STEPS - i - j) for i in range(_STEPS + 1) for j in range(_STEPS + 1 - i)]
    grid, level = np.array(steps) / _STEPS, vbos.expected_maximum(mean, sd)
    across, up = (grid @ _CORNERS).T
    values = np.array([vbos.optimism(probs, mean, sd) for probs in grid])
    winners = np.random.default_rng(0).normal(mean, sd, (_DRAWS, 3)).argmax(axis=1)

    ax, colour = style.axes(ax), style.line(0)["color"]
    ax.tricontour(across, up, values, levels=10, colors="grey", linewidths=0.5)
    if values.max() > level:
        ax.tricontourf(across, up, values, levels=[level, values.max()], colors=[colour], alpha=0.3)
    handles: list[Any] = ax.fill([], [], color=colour, alpha=0.3)
    ax.fill(*_CORNERS.T, fill=False)
    for index, probs in enumerate([peak, np.bincount(winners, minlength=3) / _DRAWS]):
        handles += ax.plot(*probs @ _CORNERS, "o^"[index], color=style.line(1 + index)["color"])
    for label, (x, y) in zip(labels, _CORNERS, strict=True):
        ax.text(x, y + (0.03 if y else -0.06), f"Always {style.text(label)}", ha="center")
    ax.set(aspect="equal", xlim=(-0.15, 1.15), ylim=(-0.1, 0.95))
    ax.set_axis_off()
    style.legend(ax, handles, ["Optimistic policies", "VBOS", "Thompson sampling"])
    return ax
