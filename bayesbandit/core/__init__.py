"""The records and the four interfaces that everything else is built from."""

from bayesbandit.core.interfaces import (
    Belief,
    Component,
    Environment,
    Marginals,
    Policy,
    Problem,
    Space,
)
from bayesbandit.core.records import EMPTY, Context, Cumulants, Decision, Joint, Rows
from bayesbandit.core.support import Support

__all__ = [
    "EMPTY",
    "Belief",
    "Component",
    "Context",
    "Cumulants",
    "Decision",
    "Environment",
    "Joint",
    "Marginals",
    "Policy",
    "Problem",
    "Rows",
    "Space",
    "Support",
]
