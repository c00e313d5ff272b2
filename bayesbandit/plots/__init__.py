"""Plots of labelled arrays. Importing this loads Matplotlib."""

from bayesbandit.plots.estimates import forest
from bayesbandit.plots.posteriors import posteriors
from bayesbandit.plots.studies import curves, pulls

__all__ = ["curves", "forest", "posteriors", "pulls"]
