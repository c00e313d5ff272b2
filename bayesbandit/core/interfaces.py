"""The interfaces. A policy scores arms from a belief, a space turns scores into an action, an
environment answers with rows, and rows update the belief.

All are immutable pytrees, written for one replicate. Their numbers are array leaves, so new values
compile nothing. Methods that take a `key` are traced by JAX; the others run once, in Python.
"""

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from bayesbandit import checks, lanes
from bayesbandit.core.records import Context, Cumulants, Decision, Joint, Rows
from bayesbandit.core.support import Support

JOINT_DRAWS = 256
"""How many draws stand in for a distribution that has no closed form."""


class Component(eqx.Module):
    """A frozen dataclass that is a pytree."""

    needs_float64: ClassVar[bool] = False
    work: ClassVar[int] = 1
    """About how many numbers it handles for each arm in a round. This sizes blocks."""

    if not TYPE_CHECKING:
        # Equinox wraps a method as a pytree at each use, which took a third of a small call.
        __getattribute__ = object.__getattribute__

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        names = {field.name for field in dataclasses.fields(self)}
        # Not `copy.copy`: Equinox would keep the copy for ever, as one that is being initialised.
        result = object.__new__(type(self))
        vars(result).update(vars(self))
        for name, value in changes.items():
            if name not in names:
                raise TypeError(
                    f"{type(self).__name__} has no field {name!r}. {checks.suggestion(name, names)}"
                )
            object.__setattr__(result, name, value)
        return result

    def parts(self) -> Iterator["Component"]:
        """This component, and all those nested in it."""
        yield self
        values = [getattr(self, field.name) for field in dataclasses.fields(self)]
        for node in jax.tree.leaves(values, is_leaf=lambda node: isinstance(node, Component)):
            if isinstance(node, Component):
                yield from node.parts()

    def as_arrays(self) -> Self:
        """A copy whose numbers are NumPy arrays, so that equal shapes share a compilation."""

        def convert(path: Any, leaf: Any) -> Any:
            if isinstance(leaf, Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                return leaf
            array = np.array(leaf)
            if array.dtype.kind not in "biuf":
                raise TypeError(
                    f"{type(self).__name__}{jax.tree_util.keystr(path)} is {checks.brief(leaf)}, "
                    "which is not a number or an array. Declare the field with "
                    "equinox.field(static=True)."
                )
            return array.astype(np.float64) if array.dtype.kind == "f" else array

        return jax.tree.map_with_path(convert, self)

    def _repr_fields(self) -> dict[str, str]:
        """The settings in its repr. One that is named "" is shown without a name."""
        values = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.repr}
        return {name: _as_text(value) for name, value in values.items() if value is not None}

    def __repr__(self) -> str:
        named = self._repr_fields().items()
        settings = ", ".join(f"{name}={text}" if name else text for name, text in named)
        return f"{type(self).__name__}({settings})"


def _as_text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        if value.size > 12:
            return f"array{list(value.shape)}"
        is_floats = value.ndim == 1 and value.dtype.kind == "f"
        return str([float(f"{v:.4g}") for v in value] if is_floats else value.tolist())
    if isinstance(value, Component):
        return repr(value)
    return getattr(value, "__name__", None) or checks.brief(value)


class Space(Component):
    """The actions that are allowed: each fills M slots with arms."""

    arms: eqx.AbstractVar[int]
    slots: eqx.AbstractVar[int]
    ordinal: eqx.AbstractClassVar[bool]
    """Whether the best action depends only on the order of the scores."""

    @abstractmethod
    def prepare(self, arms: int) -> "Space":
        """This space over `arms` arms, or an error if it cannot be."""

    def over(self, labels: checks.Labels) -> "Space":
        """`prepare`, for a space that may name its arms."""
        return self.prepare(len(labels))

    @property
    def labels(self) -> checks.Labels | None:
        """Its own names for the arms, if it has any."""
        return None

    def flattened(self, values: np.ndarray, axes: Any = None) -> np.ndarray:
        """Values by arm `[..., K]`, from any other layout that is natural to this space.

        `axes` are a DataFrame's index and columns.
        """
        return values

    def for_masks(self) -> "Space":
        """This space, able to avoid any arm."""
        return self

    def definition(self) -> str | None:
        """Whatever defines the actions and is not in the repr, to tell stored spaces apart."""
        return None

    @abstractmethod
    def best(self, key: Array, scores: Array) -> Array:
        """The arms `[M]` with the largest total of `scores[K]`, with ties broken at random.

        A NaN score gives arm -1, which stops a simulation with an error.
        """

    @abstractmethod
    def random(self, key: Array) -> Array:
        """The arms `[M]` of a random action."""

    def decide(self, key: Array, scores: Array) -> Decision:
        """`best`, with its probabilities where the action is a mixed strategy."""
        return Decision(self.best(key, scores))

    def best_probs(self, scores: Array) -> Array | None:
        """The probabilities `[K]` behind `best`, where an action is a single arm."""
        return None

    @property
    def available(self) -> Array | None:
        """Which arms `[K]` may be chosen in this round, or None for all."""
        return None

    def masked(self, values: Array, fill: ArrayLike) -> Array:
        """`values[K]`, with `fill` for the arms that are not available."""
        return values if self.available is None else jnp.where(self.available, values, fill)


@dataclasses.dataclass(frozen=True)
class Problem:
    """What a policy may know before the first round.

    Attributes
    ----------
    labels
        The arms' labels.
    space
        The actions allowed, prepared for these arms.
    rewards
        The values that a reward can take; by site name if a reward has several parts.
    signal_to_noise
        The largest ratio of a mean reward to its standard deviation, or 0 for small whole numbers,
        whose sums are exact; or the largest feature, if that is larger. It decides whether float32
        is precise enough.
    x_shape
        The shape of one arm's features, or None if there are none.
    x_per_arm
        Whether arms have features of their own. Otherwise they share the round's.
    x_names
        The features' names, if they have any.
    horizon
        The number of rounds, if known.
    most_rows
        How many rows a belief must have room for, if more than the horizon implies.
    live
        Whether this is a real experiment. Beliefs are then sized for accuracy, and grow as needed.
    players
        The number of players, where each slot is a player's own.
    batch, delayed
        The number of rounds between updates, and whether rewards may miss the next update.
    revalued
        Whether an arm is worth something other than its mean reward.
    """

    labels: checks.Labels
    space: Space
    rewards: Support | dict[str, Support] = dataclasses.field(default_factory=Support)
    signal_to_noise: float = math.inf
    x_shape: tuple[int, ...] | None = None
    x_per_arm: bool = True
    x_names: tuple[str, ...] | None = None
    horizon: int | None = None
    most_rows: int = 0
    live: bool = False
    players: int = 0
    batch: int = 1
    delayed: bool = False
    revalued: bool = False

    @property
    def arms(self) -> int:
        """The number of arms."""
        return len(self.labels)

    def require_one_reward(self, who: str) -> Support:
        """The rewards' support, or an error if a reward has several parts."""
        if self.players and self.space.slots == self.players and isinstance(self.rewards, dict):
            raise ValueError(
                f"{who} is for one player, and this environment has {self.players}. Wrap the "
                "policy as Players(policy)."
            )
        if isinstance(self.rewards, dict):
            raise ValueError(
                f"{who} needs one number as the reward, but the environment gives "
                f"{list(self.rewards)}. Use a policy with a model that observes those sites."
            )
        return self.rewards

    def require_rewards(self, allowed: Support, who: str, fix: str) -> None:
        """Raise unless every possible reward is `allowed`."""
        if not allowed.covers(self.require_one_reward(who)):
            raise ValueError(
                f"{who} needs rewards that are {allowed}, but the environment's can be "
                f"{self.rewards}. {fix}"
            )

    def require_sites(self, allowed: dict[str, Support], who: str) -> None:
        """Raise unless rewards have these parts, and each is `allowed`."""
        given = self.rewards if isinstance(self.rewards, dict) else {}
        if given.keys() != allowed.keys() or not all(allowed[n].covers(given[n]) for n in given):
            raise ValueError(
                f"{who} observes the sites {list(allowed)}, which the environment does not give. "
                "Simulate from a model with the same sites."
            )


class Marginals(Component):
    """The distribution of each arm's expected reward, one arm at a time."""

    has_exact_quantiles: ClassVar[bool] = True

    @abstractmethod
    def mean(self) -> Array:
        """The means `[K]`."""

    @abstractmethod
    def sd(self) -> Array:
        """The standard deviations `[K]`."""

    @abstractmethod
    def upper(self, tail: ArrayLike) -> Array:
        """The values `[K]` that are exceeded with probability `tail`."""

    def upper_order(self, tail: ArrayLike) -> Array:
        """An increasing function of `upper`, for families whose quantiles round into ties."""
        return self.upper(tail)

    def cumulants(self) -> Cumulants:
        """The CGFs, or finite stand-ins for them. The default is Gaussian."""
        return Cumulants(self.mean(), self.sd())


class Belief(Component):
    """What is known about the arms' expected rewards."""

    iterative: ClassVar[bool] = False
    """Whether an update can take a long time, which depends on the data. Replicates then run one
    at a time, so that none waits for another."""
    is_posterior: ClassVar[bool] = True
    """False if its draws are fit to choose by, but not to summarise an experiment."""

    @property
    def width(self) -> int:
        """About how many numbers one row's update involves. This sizes large updates."""
        return 1

    def prepare(self, problem: Problem) -> "Belief":
        """Check the problem and size the state for it."""
        return self

    def reset(self, key: Array) -> Self:
        """Draw whatever differs between replicates at the start."""
        return self

    @abstractmethod
    def update(self, key: Array, rows: Rows) -> Self:
        """Learn from a batch of rows."""

    def forget(self, factor: Array) -> Self:
        """Multiply the weight of all rows so far by `factor`. An `update` follows."""
        raise TypeError(f"{type(self).__name__} cannot be discounted, as it has no forget method.")

    @abstractmethod
    def sample(self, key: Array, context: Context) -> Array:
        """One joint draw of the expected rewards `[K]`."""

    def sample_order(self, key: Array, context: Context) -> Array:
        """An increasing function of `sample`, for families whose draws round into ties."""
        return self.sample(key, context)

    @abstractmethod
    def marginals(self, context: Context) -> Marginals:
        """Each arm's distribution on its own."""

    def has_independent_arms(self) -> bool:
        """Whether the marginals are the whole distribution."""
        return False

    def joint(self, key: Array, context: Context) -> Joint:
        """Many joint draws of the expected rewards."""
        draws = lanes.over_keys(lambda key: self.sample(key, context), key, JOINT_DRAWS)
        return Joint(draws, jnp.full(JOINT_DRAWS, 1 / JOINT_DRAWS))

    def best_probs(self, key: Array, context: Context, available: Array | None = None) -> Array:
        """Each arm's probability `[K]` of being the best of those `available`."""
        if self.has_independent_arms():
            return self.marginals(context).best_probs(available=available)  # type: ignore[attr-defined]
        return self.joint(key, context).among(available).wins().sum(axis=1)

    def diagnostics(self) -> dict[str, Array]:
        """Counts of the refits so far, and of what went wrong in them."""
        return {}


class Policy(Component):
    """A rule for choosing arms."""

    sets_own_floor: ClassVar[bool] = False
    """Whether it limits its own probabilities, which `WithPropensities` must then leave alone."""
    randomises: ClassVar[bool] = True
    """False if chance only breaks its ties, so that its arms seldom meet the same times."""

    @property
    def needs_probs(self) -> bool:
        """Whether `update` may read `rows.probs`. If not, an experiment saves building them."""
        return type(self).update is not Policy.update

    def prepare(self, problem: Problem) -> Self:
        """Check the problem and size the state for it."""
        return self

    def reset(self, key: Array) -> Self:
        """Draw whatever differs between replicates at the start."""
        return self

    @abstractmethod
    def act(self, key: Array, context: Context, space: Space) -> Decision:
        """Choose the arms for one round."""

    def probs(self, key: Array, context: Context, space: Space) -> Array:
        """The probabilities `[K]` of `act`'s single arm; its frequencies, if it gives none."""
        if (probs := self.act(key, context, space).probs) is not None:
            return probs
        arms = lanes.over_keys(
            lambda key: jnp.ravel(self.act(key, context, space).arm), key, JOINT_DRAWS
        )
        counts = (arms == jnp.arange(space.arms)[:, None]).sum(axis=1)
        return jnp.where(counts.sum() == JOINT_DRAWS, counts / JOINT_DRAWS, jnp.nan)

    def update(self, key: Array, rows: Rows) -> Self:
        """Learn from a batch of rows."""
        return self

    def forget(self, factor: Array) -> Self:
        """Multiply the weight of all rows so far by `factor`, for `Discounted`."""
        if type(self).update is Policy.update:
            return self
        raise TypeError(
            f"{type(self).__name__} cannot be discounted, as it has no way to forget. Use a policy "
            "such as Thompson or UCB."
        )

    def diagnostics(self) -> dict[str, Array]:
        """Numbers to report for each replicate at the end, such as those of a belief."""
        return {}


class Environment(Component):
    """The world that a policy plays against."""

    measure: ClassVar[str] = "regret"
    """The metric by which policies are compared. Lower is better."""

    @property
    def stored(self) -> int:
        """How many numbers a replicate keeps in buffers. This sizes blocks."""
        return 0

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
