"""The interface of environments."""

from abc import ABC, abstractmethod
from typing import ClassVar, Self

from jax import Array

from bayesbandit.core.component import Component
from bayesbandit.core.problem import Problem
from bayesbandit.core.records import Context, Decision, Rows
from bayesbandit.data import checks


class Environment(Component):
    """The world that a policy plays against."""

    measure: ClassVar[str] = "regret"
    """The metric by which policies are compared. Lower is better."""

    @abstractmethod
    def problem(self) -> Problem:
        """What policies may know."""

    def prepare(self, replicates: int, rounds: int) -> Self:
        """Check the study's size, and drop what only `problem` needed."""
        return self

    def reset(self, key: Array, replicate: Array) -> Self:
        """Draw, or look up, one replicate's instance."""
        return self

    def features(self, key: Array, round: Array) -> Array | None:
        """Each arm's features `[K, ...]` in this round, if there are any."""
        return None

    @abstractmethod
    def step(
        self, key: Array, context: Context, decision: Decision
    ) -> tuple[Self, Rows, dict[str, Array]]:
        """Answer a decision with the next state, the rows seen, and the round's metrics.

        Metrics are single numbers, which are summed over rounds. The usual ones are `"regret"`,
        and `"best"`: whether the action was optimal.
        """

    def levels(self) -> dict[str, Array]:
        """Metrics that are read from the state, and not summed, such as a queue's length."""
        return {}

    def expected_rewards(self) -> Array | None:
        """A replicate's true means `[K]`, where they are fixed, to judge a stopping rule by."""
        return None

    def means_in(self, round: Array) -> Array | None:
        """The true means `[K]` in one round, for an environment in which they move."""
        return self.expected_rewards()

    def without_delay(self) -> "Environment":
        """This environment, with each reward reported at once."""
        return self

    def settled_rounds(self, played: Array) -> Array:
        """How many rounds came before the first whose reward is still on its way."""
        return played

    def lai_robbins(self) -> float | None:
        """The constant C in the asymptotic lower bound C ln t on regret, where it is known."""
        return None


class Simulable(ABC):
    """Something that can serve as an environment, as a model can."""

    @abstractmethod
    def environment(self) -> Environment:
        """The environment that it stands for."""


def as_environment(world: Environment | Simulable) -> Environment:
    if not isinstance(world, Environment | Simulable):
        raise TypeError(
            "environment must be a Model or an environment such as envs.Bernoulli([0.1, 0.2]), but "
            f"it is {checks.brief(world)}."
        )
    return world if isinstance(world, Environment) else world.environment()
