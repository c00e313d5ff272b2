"""The look that all plots share."""

from typing import Any

from matplotlib.axes import Axes

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")
_HATCHES = ("", "////", "....", "xxxx")


def axes(ax: Axes | None, height: float = 4.2) -> Axes:
    """The given axes, or new ones."""
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=(7.5, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def line(index: int) -> dict[str, Any]:
    """Colours repeat with a new dash."""
    turn, colour = divmod(index, len(_COLOURS))
    return {"color": _COLOURS[colour], "linestyle": _DASHES[turn % len(_DASHES)]}


def bar(index: int) -> dict[str, Any]:
    """Colours repeat with a new hatch."""
    turn, colour = divmod(index, len(_COLOURS))
    return {
        "color": _COLOURS[colour],
        "hatch": _HATCHES[turn % len(_HATCHES)],
        "edgecolor": "white",
    }


def text(label: Any) -> str:
    """A user's label, kept from being read as mathematics."""
    return str(label).replace("$", r"\$")


def legend(ax: Axes, handles: list[Any], labels: list[Any]) -> None:
    """A legend beside the plot. Setting its texts afterwards keeps labels that start with "_"."""
    box = ax.legend(
        handles, ["-"] * len(handles), loc="upper left", bbox_to_anchor=(1, 1), frameon=False
    )
    for entry, label in zip(box.get_texts(), labels, strict=True):
        entry.set_text(text(label))
