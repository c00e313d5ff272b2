"""Check a proof of conjugacy against the model's own density, on the user's rows."""

import operator

import jax
import jax.numpy as jnp
import numpy as np

from bayesbandit.backend import lanes, threefry
from bayesbandit.beliefs.conjugate import Conjugate
from bayesbandit.core import Belief, Rows
from bayesbandit.inference import fitting
from bayesbandit.models.binding import Binding
from bayesbandit.tracing import Program
from bayesbandit.tracing.conjugacy import Place, assemble

_ROWS_AT_ONCE = 1024


def confirms_proof(binding: Binding, belief: Belief, rows: Rows, key: np.ndarray) -> bool:
    """False if, at a draw from an exact `belief`, the model gives some row another likelihood."""
    if not binding.guards_proof or belief.cost().is_iterative:
        return True
    assert binding.proof is not None
    size = min(_ROWS_AT_ONCE, fitting.rows_at_once(belief))
    if rows.x is None and len(rows.arm) > size:  # rows then differ only by arm and reward
        spaced = np.linspace(0, len(rows.arm) - 1, size - 2).astype(int)
        chosen = np.r_[spaced, rows.reward.argmin(), rows.reward.argmax()]
        rows = jax.tree.map(operator.itemgetter(chosen), rows)
    rows = Rows(rows.arm, rows.reward, rows.valid, rows.x)
    with lanes.settings():
        for first in range(0, len(rows.arm), size):
            piece = jax.tree.map(operator.itemgetter(slice(first, first + size)), rows)
            arguments = belief, binding.program, binding.proof.places, fitting.padded(piece, size)
            if not lanes.jit(_agrees, effort="some", static=(2,))(*arguments, key):
                return False
    return True


def _agrees(
    belief: Conjugate, program: Program, places: tuple[Place, ...], rows: Rows, key: jax.Array
) -> jax.Array:
    parameters = belief.parameters(threefry.wrap(key))
    assumed = belief.likelihood(parameters, rows).log_prob(rows.reward)
    (actual,) = program.log_likelihoods(assemble(places, parameters), rows.arm, rows.x, rows.reward)
    return (jnp.isclose(actual, assumed, rtol=1e-4, atol=1e-2) | ~jnp.isfinite(assumed)).all()
