"""`Model`, and ready-made models that can stand wherever one does."""

from bayesbandit.models.model import Model
from bayesbandit.models.ready_made import (
    BetaBernoulli,
    DirichletCategorical,
    GammaExponential,
    GammaPoisson,
    NormalInverseGamma,
    NormalNormal,
)

__all__ = [
    "BetaBernoulli",
    "DirichletCategorical",
    "GammaExponential",
    "GammaPoisson",
    "Model",
    "NormalInverseGamma",
    "NormalNormal",
]
