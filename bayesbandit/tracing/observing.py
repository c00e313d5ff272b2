"""Sites that observe a reward under another name, or through a transform."""

import math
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
    base = _mapped(distributions.unwrapped(written, masks=True), steps)
    return base.expand(written.batch_shape).mask(distributions.mask(written))


def _mapped(base: Any, steps: tuple[Step, ...]) -> Any:
    """The distribution of a value after these steps, in the plainest form that it has."""
    if base.support.is_discrete:
        return _Shifted(base, int(whole_shift(steps) or 0))
    if isinstance(base, dist.LeftCensoredDistribution | dist.RightCensoredDistribution):
        is_mirrored = math.prod(step[1] for step in steps if not isinstance(step, str)) < 0
        is_right = isinstance(base, dist.RightCensoredDistribution) != is_mirrored
        family = dist.RightCensoredDistribution if is_right else dist.LeftCensoredDistribution
        return family(_mapped(distributions.unwrapped(base.base_dist), steps), base.censored)
    maps, domain = [], base.support
    for step in steps:  # NumPyro takes the support from the last map alone
        if isinstance(step, str):
            maps.append(ExpTransform(domain))
        elif type(base) is dist.Normal and not maps:
            base = dist.Normal(step[0] + step[1] * base.loc, abs(step[1]) * base.scale)
        else:
            maps.append(AffineTransform(*step, domain))
        domain = maps[-1].codomain if maps else domain
    return dist.TransformedDistribution(base, maps) if maps else base


def whole_shift(steps: tuple[Step, ...]) -> float | None:
    """What the steps add, if they only add a whole number, as a count's must."""
    shifts = [step[0] for step in steps if not isinstance(step, str) and step[1] == 1]
    return sum(shifts) if len(shifts) == len(steps) and sum(shifts) % 1 == 0 else None


class _Shifted(dist.Distribution):
    """Whole numbers from `base`, plus a `shift`."""

    def __init__(self, base: Any, shift: int) -> None:
        self._base, self._shift = base, shift
        super().__init__(batch_shape=base.batch_shape, validate_args=False)

    @property
    def support(self) -> Any:
        own, constraints = self._base.support, dist.constraints
        low = getattr(own, "lower_bound", 0) + self._shift
        high = 1 if own is constraints.boolean else getattr(own, "upper_bound", None)
        if high is None:
            return constraints.integer_greater_than(low)
        return constraints.integer_interval(low, high + self._shift)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return distributions.draw(key, self._base.expand_by(sample_shape)) + self._shift

    def log_prob(self, value: jax.Array) -> jax.Array:
        return distributions.log_prob(self._base, value - self._shift)

    @property
    def mean(self) -> jax.Array:
        return distributions.mean(self._base) + self._shift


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
