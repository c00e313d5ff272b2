"""Thompson sampling."""

from typing import Any

import jax
import numpy as np
from jax import Array

from bayesbandit.core import Belief, Context, Decision, Space
from bayesbandit.models import Model
from bayesbandit.policies.learning import (
    Chooser,
    required_model,
)


class Thompson(Chooser):
    """Draw the expected rewards from the posterior, and take the best action under that draw.

    Every round of a batch gets a draw of its own.

    Parameters
    ----------
    model
        The prior and likelihood.
    inference
        "auto" is exact where possible and otherwise "smc". The others are "conjugate", "nuts",
        "svi", "laplace", or an engine with settings, such as `SMC(particles=1024)`.
    """

    def __init__(self, model: Model | Belief, inference: Any = "auto") -> None:
        self.model, self.inference = required_model(model, "Thompson"), inference

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        sample = self.belief.sample_order if space.ordinal else self.belief.sample
        # Draws never count as far as this, and a split would add a fifth to the time.
        return space.decide(jax.random.fold_in(key, np.uint32(2**32 - 1)), sample(key, context))

    def probs(self, key: Array, context: Context, space: Space) -> Array:
        if space.ordinal:
            return self.belief.best_probs(key, context, space.available)
        return super().probs(key, context, space)
