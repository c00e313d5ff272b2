"""Plots of labelled arrays. Importing this loads Matplotlib."""

from bayesbandit.plots.estimates import forest
from bayesbandit.plots.experiments import allocation, history
from bayesbandit.plots.posteriors import posteriors
from bayesbandit.plots.searches import trials
from bayesbandit.plots.studies import curves, pulls

__all__ = ["allocation", "curves", "forest", "history", "posteriors", "pulls", "trials"]
