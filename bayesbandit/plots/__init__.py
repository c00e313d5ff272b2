"""Plots of labelled arrays. Importing this loads Matplotlib."""

from bayesbandit.plots.calibrations import ranks
from bayesbandit.plots.estimates import forest
from bayesbandit.plots.experiments import allocation, history
from bayesbandit.plots.posteriors import posteriors
from bayesbandit.plots.searches import trials
from bayesbandit.plots.simplex import optimistic_set
from bayesbandit.plots.studies import curves, finals, pulls

__all__ = [
    "allocation",
    "curves",
    "finals",
    "forest",
    "history",
    "optimistic_set",
    "posteriors",
    "pulls",
    "ranks",
    "trials",
]
