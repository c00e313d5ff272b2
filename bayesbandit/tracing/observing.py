"""Sites that observe a reward under another name, or through a transform."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions.transforms import AffineTransform, ExpTransform
from numpyro.primitives import Messenger

from bayesbandit.backend.lanes import graph
from bayesbandit.tracing import distributions

EXP = "exp"
Step = str | tuple[float, float]
"""`EXP`, or the shift and the factor of an affine map."""


class Observation(NamedTuple):
    """A `site` that observes an `argument`, and the `steps` from its value back to that."""

    site: str
    argument: str
    steps: tuple[Step, ...]
    is_required: bool = False
    """Whether the function fails without it."""


def as_given(function: Callable[..., Any], observations: tuple[Observation, ...]) -> Any:
    """The function, with sites that are named after their arguments and observe them unchanged."""

    def model(arm: Any, **arguments: Any) -> Any:
        absent = [each for each in observations if arguments.get(each.argument) is None]
        stand_ins = {each.argument: jnp.ones(arm.shape) for each in absent if each.is_required}
        with _Restoring(observations, arguments):
            return function(arm, **arguments | stand_ins)

    return model


class _Restoring(Messenger):
    def __init__(self, observations: tuple[Observation, ...], arguments: dict[str, Any]) -> None:
        super().__init__()
        self.observations, self.arguments = {each.site: each for each in observations}, arguments

    def process_message(self, message: dict[str, Any]) -> None:
        if message["type"] != "sample" or message["name"] not in self.observations:
            return
        _, argument, steps, _ = self.observations[message["name"]]
        value = self.arguments.get(argument)
        message.update(name=argument, value=value, is_observed=value is not None)
        if steps:
            message["fn"] = _restored(message["fn"], steps)


def _restored(written: Any, steps: tuple[Step, ...]) -> Any:
    base = distributions.unwrapped(written, masks=True).expand(written.batch_shape)
    maps, domain = [], base.support
    for step in steps:  # NumPyro takes the support from the last map alone
        is_exp = isinstance(step, str)
        maps.append(ExpTransform(domain) if is_exp else AffineTransform(*step, domain))
        domain = maps[-1].codomain
    return dist.TransformedDistribution(base, maps).mask(distributions.mask(written))


def steps_back(flat: graph.Graph, value: graph.Value) -> tuple[Step, ...] | None:
    """The steps from a value to the graph's first input, if they are affine maps and logarithms."""
    numbers = _constants(flat)
    makers = {output: operation for operation in flat.operations for output in operation.outputs}
    steps: list[Step] = []
    while value is not flat.inputs[0]:
        if value not in makers:
            return None
        equation, inputs, _ = makers[value]
        name, constants = equation.primitive.name, [numbers.get(each) for each in inputs]
        if name == "convert_element_type" and value.aval.dtype.kind != "f":
            return None
        if constants.count(None) != 1 or name not in _INVERSES:
            return None
        if (undone := _INVERSES[name](*constants)) is None:
            return None
        steps, value = steps + undone, inputs[constants.index(None)]
    return tuple(steps)


def _constants(flat: graph.Graph) -> dict[graph.Value, float]:
    """The single numbers that depend on no input."""
    known: dict[graph.Value, Any] = {}
    for equation, inputs, outputs in flat.operations:
        known |= {v: v.constant for v in inputs if v.constant is not None and not v.aval.shape}
        if equation.primitive.name in graph.ELEMENTWISE and all(v in known for v in inputs):
            known[outputs[0]] = graph.bind(equation, *map(known.get, inputs))[0]
    return {value: float(n) for value, n in known.items() if not isinstance(n, jax.core.Tracer)}


def _undo_product(first: float | None, second: float | None) -> list[Step] | None:
    return [(0.0, 1 / factor)] if (factor := first or second) else None


# Given an operation's constant operands, with None for the one that holds the reward.
_INVERSES: dict[str, Callable[..., list[Step] | None]] = {
    "convert_element_type": lambda _: [],
    "copy": lambda _: [],
    "log": lambda _: [EXP],
    "log1p": lambda _: [EXP, (-1.0, 1.0)],
    "neg": lambda _: [(0.0, -1.0)],
    "add": lambda first, second: [(-(first or second or 0.0), 1.0)],
    "sub": lambda first, second: [(second, 1.0) if first is None else (first, -1.0)],
    "mul": _undo_product,
    "div": lambda first, second: [(0.0, second)] if first is None else None,
}
