"""What a policy is told before it starts."""

import dataclasses
import math

from bayesbandit.core.space import Space
from bayesbandit.data.labelling import Labels
from bayesbandit.data.schema import Feature, Schema
from bayesbandit.data.support import Support


class UnsuitedRewards(ValueError):
    """A policy cannot take all of a problem's rewards. It can take those that are `allowed`."""

    def __init__(self, message: str, allowed: Support | dict[str, Support]) -> None:
        super().__init__(message)
        self.allowed = allowed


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
    x_features
        The features' names and types, where they are not all plain numbers.
    """

    labels: Labels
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
    x_features: tuple[Feature, ...] = ()

    @property
    def arms(self) -> int:
        """The number of arms."""
        return len(self.labels)

    @property
    def schema(self) -> Schema | None:
        """All that is known of the features, or None if there are none."""
        if self.x_shape is None:
            return None
        features = self.x_features or tuple(map(Feature, self.x_names or ()))
        return Schema(tuple(self.x_shape), features, self.x_per_arm)

    def with_schema(self, schema: Schema | None) -> "Problem":
        """This problem with those features, or with none."""
        if schema is None:
            return dataclasses.replace(self, x_shape=None, x_names=None, x_features=())
        return dataclasses.replace(
            self,
            x_shape=schema.shape,
            x_per_arm=bool(schema.per_arm),
            x_names=schema.headings,
            x_features=schema.features,
        )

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
            raise UnsuitedRewards(
                f"{who} needs rewards that are {allowed}, but the environment's can be "
                f"{self.rewards}. {fix}",
                allowed,
            )

    def require_sites(self, allowed: dict[str, Support], who: str) -> None:
        """Raise unless rewards have these parts, and each is `allowed`."""
        given = self.rewards if isinstance(self.rewards, dict) else {}
        if given.keys() != allowed.keys() or not all(allowed[n].covers(given[n]) for n in given):
            raise UnsuitedRewards(
                f"{who} observes the sites {list(allowed)}, which the environment does not give. "
                "Simulate from a model with the same sites.",
                allowed,
            )
