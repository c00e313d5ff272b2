"""The records and the four interfaces that everything else is built from."""

from bayesbandit.core.belief import Belief
from bayesbandit.core.component import Component, Cost, total_cost
from bayesbandit.core.environment import Environment, Simulable, as_environment
from bayesbandit.core.marginals import Draws, Marginals
from bayesbandit.core.policy import Policy
from bayesbandit.core.problem import Problem
from bayesbandit.core.records import EMPTY, Context, Cumulants, Decision, Joint, Rows
from bayesbandit.core.space import Space
from bayesbandit.data.support import Support

__all__ = [
    "EMPTY",
    "Belief",
    "Component",
    "Context",
    "Cost",
    "Cumulants",
    "Decision",
    "Draws",
    "Environment",
    "Joint",
    "Marginals",
    "Policy",
    "Problem",
    "Rows",
    "Simulable",
    "Space",
    "Support",
    "as_environment",
    "total_cost",
]
