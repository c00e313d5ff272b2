"""Engines for posteriors that have no closed form."""

from bayesbandit.inference.engine import Engine, FitWarning
from bayesbandit.inference.laplace import Laplace
from bayesbandit.inference.nuts import NUTS
from bayesbandit.inference.smc import SMC
from bayesbandit.inference.svi import SVI

__all__ = ["NUTS", "SMC", "SVI", "Engine", "FitWarning", "Laplace"]
