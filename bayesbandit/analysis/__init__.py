"""Conclusions from logs that were collected adaptively."""

from bayesbandit.analysis.anytime import StopRule
from bayesbandit.analysis.log import AnalysisWarning
from bayesbandit.analysis.means import estimate
from bayesbandit.analysis.off_policy import evaluate

__all__ = ["AnalysisWarning", "StopRule", "estimate", "evaluate"]
