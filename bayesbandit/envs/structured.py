"""Environments for rank-one pairs, for players who collide, and for architecture search."""

from typing import Any, ClassVar, Literal, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesbandit import random
from bayesbandit.core import EMPTY, Context, Decision, Environment, Problem, Rows, Support
from bayesbandit.core.component import Leaf
from bayesbandit.data import checks, labelling
from bayesbandit.data.labelling import Labels
from bayesbandit.envs.stationary import Bernoulli, best_means, regret_metrics
from bayesbandit.spaces import Matching, Pairs, Product, Seats

_BINARY = Support(0, 1, integer=True)
_FEEDBACK = {
    "reward": ("reward",),
    "collision": ("reward", "collided"),
    "sensing": ("reward", "collided", "draw"),
}


class RankOne(Bernoulli):
    """A pair of items succeeds with probability u_i u_j, or u_i v_j if there are two sides.

    Parameters
    ----------
    u, v
        The items' qualities in [0, 1], as lists or as dicts by label.
    one
        Choose one pair a round. By default all the items are paired, and each pair is seen.
    """

    def __init__(self, u: Any, v: Any = None, *, one: bool = False) -> None:
        sides = [
            _qualities(name, given) for name, given in (("u", u), ("v", v)) if given is not None
        ]
        names, values = zip(*sides, strict=True)
        space = Pairs(names[0], one=one) if v is None else Matching(names[0], names[1], one=one)
        self._set_means(np.concatenate(values)[space.ends].prod(axis=0), None, space)

    def reset(self, key: Array, replicate: Array) -> Self:
        means = jnp.asarray(self.means)
        return self.replace(means=means, best=best_means(means, self.space.replace(rank_one=True)))

    def lai_robbins(self) -> None:
        return None


def _qualities(name: str, given: Any) -> tuple[Any, np.ndarray]:
    named = labelling.by_label(given)
    values = checks.array(name, given if named is None else list(named.values()), least=0, most=1)
    if values.ndim != 1:
        raise ValueError(
            f"{name} must have one number for each item, but its shape is {values.shape}."
        )
    return values.size if named is None else list(named), values


class Collisions(Bernoulli):
    """Several players pull arms at once, and all those who share an arm earn 0.

    Wrap a policy in `Players`. Regret is against the best arms, held by one player each. The metric
    "collisions" counts the players who collided.

    Parameters
    ----------
    feedback
        What a player sees: its "reward" alone; with "collision", also whether it `collided`; with
        "sensing", also the arm's `draw`, even in a collision.
    """

    feedback: str = eqx.field(static=True)

    def __init__(
        self,
        means: Any,
        players: int,
        *,
        feedback: Literal["reward", "collision", "sensing"],
        arms: Any = None,
    ) -> None:
        if feedback not in _FEEDBACK:
            raise ValueError(f"feedback is {feedback!r}. {checks.suggestion(feedback, _FEEDBACK)}")
        self._set_means(means, arms, Seats(players))
        self.feedback = feedback

    def problem(self) -> Problem:
        rewards = dict.fromkeys(_FEEDBACK[self.feedback], _BINARY)
        return Problem(
            self.labels, self.space, rewards, signal_to_noise=0, players=self.space.slots
        )

    def step(
        self, key: Array, context: Context, decision: Decision
    ) -> tuple[Self, Rows, dict[str, Array]]:
        arm = decision.arm
        # Players on one arm see the same draw.
        draw = 1.0 * (random.uniform(key, self.means.shape)[arm] < self.means[arm])
        collided = (arm[:, None] == arm).sum(axis=1) > 1
        parts = {"reward": draw * ~collided, "collided": 1.0 * collided, "draw": draw}
        rows = Rows.answering(
            context, decision, {name: parts[name] for name in _FEEDBACK[self.feedback]}
        )
        metrics = regret_metrics(self.means, jnp.where(collided, EMPTY, arm), self.best)
        return self, rows, metrics | {"collisions": collided.sum()}


class Architectures(Environment):
    """A table of architectures' scores, on which to compare search methods.

    A round is one evaluation. The metric "shortfall" is how far the best architecture tried so far
    is below the best feasible one, in true score. Each of an architecture's options gets a row, all
    with its one score.

    Parameters
    ----------
    space
        A `spaces.Product`.
    scores
        In the order of `space.table()`. With several columns, an evaluation gives one of them at
        random, and the true score is their mean. Those that are not feasible may be NaN.
    """

    space: Product
    scores: np.ndarray
    gaps: np.ndarray = eqx.field(repr=False)
    shortfall: Leaf = eqx.field(repr=False)
    labels: Labels = eqx.field(static=True)
    measure: ClassVar[str] = "shortfall"

    def __init__(self, space: Product, scores: Any) -> None:
        if not isinstance(space, Product):
            raise TypeError(f"space must be a spaces.Product, but it is {checks.brief(space)}.")
        self.labels, self.space = space.labels, space.prepare(space.arms)
        table = np.asarray(scores)
        if table.shape[:1] != (space.size,) or table.ndim > 2:
            raise ValueError(
                f"scores must have a row for each of the {space.size:,} architectures of "
                f"space.table(), but its shape is {table.shape}."
            )
        allowed = self.space.allowed
        self.scores = checks.array(
            "scores", np.where(allowed[:, None], table.reshape(space.size, -1), 0)
        )
        means = self.scores.mean(axis=1)
        gaps = means[allowed].max() - means
        self.gaps, self.shortfall = np.where(gaps > 1e-9 * np.abs(means).max(), gaps, 0), -1.0

    def problem(self) -> Problem:
        # Only differences between scores matter, and float32 must keep those apart.
        scores = self.scores[self.space.allowed]
        ratio = np.abs(scores).max() / (scores.std() or 1)
        return Problem(self.labels, self.space, signal_to_noise=float(ratio))

    def prepare(self, replicates: int, rounds: int) -> Self:
        return self.replace(labels=())

    def step(
        self, key: Array, context: Context, decision: Decision
    ) -> tuple[Self, Rows, dict[str, Array]]:
        row, width = self.space.row(decision.arm - self.space.starts), self.scores.shape[1]
        score = jnp.ravel(self.scores)[row * width + (random.uniform(key) * width).astype("int32")]
        gap, is_first = jnp.asarray(self.gaps)[row], self.shortfall < 0
        shortfall = jnp.where(is_first, gap, jnp.minimum(gap, self.shortfall))
        rows = Rows.answering(context, decision, jnp.full(decision.arm.shape, score))
        return self.replace(shortfall=shortfall), rows, {"regret": gap, "best": gap == 0}

    def levels(self) -> dict[str, Array]:
        return {"shortfall": self.shortfall}
