"""Conclusions from logs that were collected adaptively."""

from bayesbandit.analysis.estimating import estimate
from bayesbandit.analysis.off_policy import evaluate

__all__ = ["estimate", "evaluate"]
