"""Regret studies."""

from bayesbandit.simulation.result import Result
from bayesbandit.simulation.runner import SimulationError
from bayesbandit.simulation.study import simulate

__all__ = ["Result", "SimulationError", "simulate"]
