"""`Model`, and ready-made models that can stand wherever one does."""

from bayesbandit.models.calibration import Calibration
from bayesbandit.models.model import Model
from bayesbandit.models.posterior import Posterior
from bayesbandit.models.ready_made import (
    BetaBernoulli,
    DirichletCategorical,
    GammaExponential,
    GammaPoisson,
    NormalInverseGamma,
    NormalNormal,
)
from bayesbandit.models.regression import LinearGaussian, Logistic

__all__ = [
    "BetaBernoulli",
    "Calibration",
    "DirichletCategorical",
    "GammaExponential",
    "GammaPoisson",
    "LinearGaussian",
    "Logistic",
    "Model",
    "NormalInverseGamma",
    "NormalNormal",
    "Posterior",
]
