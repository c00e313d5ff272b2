"""Policies for pairs that pay u_i u_j."""

import math
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesbandit import random
from bayesbandit.beliefs.rank_one import RankOneGibbs
from bayesbandit.beliefs.sample_means import Tally
from bayesbandit.core import Context, Cost, Decision, Policy, Problem, Rows, Space, Support
from bayesbandit.core.component import UNPREPARED
from bayesbandit.policies.learning import Chooser, required_horizon
from bayesbandit.spaces import Matching, Offered, Pairs


class RankOneThompson(Chooser):
    """Thompson sampling by a Gibbs sampler, for rewards of 0 or 1 with mean u_i u_j or u_i v_j.

    Each u has a Beta(alpha, beta) prior. It sorts a draw of them, and pairs neighbours.
    """

    def __init__(self, alpha: float = 1, beta: float = 1) -> None:
        self.model = RankOneGibbs(alpha, beta)

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        draw_key, tie_key = random.split(key)
        scores = self.belief.sample(draw_key, context)
        if isinstance(space, Matching) or (isinstance(space, Pairs) and space.is_complete):
            space = space.replace(rank_one=True)
        # Sorting cannot avoid a pair that is not on offer, so an experiment solves if it can.
        elif isinstance(space, Offered) and isinstance(pairs := space.space, Pairs):
            space = Offered(
                pairs.replace(rank_one=pairs.layers is None and pairs.is_complete), space.mask
            )
        return Decision(space.best(tie_key, scores))


class AdaptiveMatching(Policy):
    """Simple adaptive matching (Sentenac et al., 2021), for a whole split of `Pairs`.

    Items form a chain of clusters, best first, each of which plays a round-robin. After a whole
    tournament, a cluster splits at any even rank where the items' intervals are disjoint.
    """

    pairs: Pairs = eqx.field(default=UNPREPARED, repr=False)
    log_horizon: float = eqx.field(default=0.0, repr=False)
    counted: Tally = eqx.field(default=UNPREPARED, repr=False)
    """Whole tournaments. `unfinished` holds the games since."""
    unfinished: Tally = eqx.field(default=UNPREPARED, repr=False)
    rank: Array = eqx.field(default=UNPREPARED, repr=False)
    start: Array = eqx.field(default=UNPREPARED, repr=False)
    """Each item's cluster holds the ranks from `start` to before `end`."""
    end: Array = eqx.field(default=UNPREPARED, repr=False)
    waits_for_features: ClassVar[bool] = False

    def cost(self) -> Cost:
        return Cost()

    def prepare(self, problem: Problem) -> Self:
        space = problem.space
        if not isinstance(space, Pairs) or space.one or not space.is_complete:
            raise ValueError("AdaptiveMatching needs envs.RankOne(u), or spaces.Pairs(items).")
        problem.require_rewards(Support(0, 1), "AdaptiveMatching", "Rescale them.")
        empty, zeros = Tally.empty(space.arms), np.zeros(space.items, np.int32)
        return self.replace(
            pairs=space.replace(layers=None),
            log_horizon=math.log(max(required_horizon(problem, "AdaptiveMatching"), 2)),
            counted=empty,
            unfinished=empty,
            start=zeros,
            end=zeros + space.items,
        )

    def reset(self, key: Array) -> Self:
        return self.replace(rank=random.top(key, jnp.zeros(self.pairs.items), self.pairs.items))

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        rival = self.start + round_robin(
            self.rank - self.start, self.end - self.start, context.round
        )
        first, second = self.pairs.ends
        meets = 1.0 * (rival[first] == self.rank[second])
        return Decision(self.pairs.as_arms(random.top(key, meets, space.slots)))

    def update(self, key: Array, rows: Rows) -> Self:
        pairs, items = self.pairs, jnp.arange(self.pairs.items)
        (first, second), unfinished = pairs.ends, self.unfinished.add(rows)

        def matrix(values: Array) -> Array:
            return pairs.matrix(values if pairs.position is None else values[pairs.position])

        same = self.start[:, None] == self.start
        unplayed = (same & (matrix(unfinished.count) == 0) & (items[:, None] != items)).any(axis=1)
        finished = ~(same & unplayed).any(axis=1)
        moved = finished[first] & finished[second]
        moved = moved if pairs.position is None else moved[jnp.argsort(pairs.position)]
        counted = Tally(
            *(old + moved * new for old, new in zip(self.counted, unfinished, strict=True))
        )
        # Items of one cluster have met the same opponents equally often, so their means compare.
        count, total = (
            jnp.where(self.start <= self.start[:, None], matrix(v), 0).sum(axis=1) for v in counted
        )
        mean, radius = total / jnp.maximum(count, 1), jnp.sqrt(self.log_horizon / count)
        ahead = (mean > mean[:, None]) | (
            (mean == mean[:, None]) & (self.rank < self.rank[:, None])
        )
        rank = jnp.where(
            finished, self.start + (same & ahead).sum(axis=1, dtype="int32"), self.rank
        )
        apart = same & (rank == rank[:, None] - 1) & (mean - radius > (mean + radius)[:, None])
        leads = (rank == self.start) | (finished & (rank % 2 == 0) & apart.any(axis=1))
        return self.replace(
            counted=counted,
            unfinished=Tally(*(~moved * values for values in unfinished)),
            rank=rank,
            start=jnp.where(leads & (rank <= rank[:, None]), rank, 0).max(axis=1),
            end=jnp.where(leads & (rank > rank[:, None]), rank, pairs.items).min(axis=1),
        )


def round_robin(place: Any, size: Any, round: Any) -> Array:
    """Whom `place` meets in a tournament of an even `size`, which takes `size - 1` rounds."""
    last = size - 1
    rest = (round % last).astype("int32")
    return jnp.where(place == last, rest, jnp.where(place == rest, last, (2 * rest - place) % last))
