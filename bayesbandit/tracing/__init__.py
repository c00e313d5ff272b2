"""Reading users' NumPyro functions: the only user of NumPyro's handlers."""

from bayesbandit.tracing.conjugacy import Conjugacy, NotConjugate, find_conjugacy
from bayesbandit.tracing.contract import CheckedProgram, ModelError, check_contract
from bayesbandit.tracing.program import Latents, Program, Source
from bayesbandit.tracing.signature import check_signature

__all__ = [
    "CheckedProgram",
    "Conjugacy",
    "Latents",
    "ModelError",
    "NotConjugate",
    "Program",
    "Source",
    "check_contract",
    "check_signature",
    "find_conjugacy",
]
