"""Conclusions from logs that were collected adaptively."""

from bayesbandit.analysis.estimating import estimate
from bayesbandit.analysis.log import AnalysisWarning
from bayesbandit.analysis.off_policy import evaluate
from bayesbandit.analysis.stopping import StopRule

__all__ = ["AnalysisWarning", "StopRule", "estimate", "evaluate"]
