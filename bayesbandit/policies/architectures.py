"""Policies for architecture search, where a whole architecture gets one score.

Each weighs the options from its list of trials. The space then finds the feasible architecture
with the largest total that has not been tried, so none repeats itself by accident.
"""

from abc import abstractmethod
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri

from bayesbandit import random
from bayesbandit.core import Context, Cost, Decision, Policy, Problem, Rows, Space
from bayesbandit.core.component import UNPREPARED, Leaf
from bayesbandit.data import checks
from bayesbandit.policies.learning import required_horizon
from bayesbandit.spaces import Product

MOST_TRIALS = 100_000


class Trials(NamedTuple):
    """Room for T trials, in the order of their proposal.

    Attributes
    ----------
    options
        Each one's option `[T, L]` in each slot, and -1 for those still to come.
    scores
        NaN until known, and minus infinity for a failure.
    below
        How many known scores each one exceeds, with ties counting half.
    """

    options: Leaf
    scores: Leaf
    below: Leaf
    count: Leaf

    @property
    def known(self) -> Array:
        return ~jnp.isnan(self.scores)

    @property
    def quantiles(self) -> Array:
        """Each known score's rank, in (0, 1). Ranks make the methods free of the scores' units."""
        return jnp.where(self.known, (self.below + 0.5) / jnp.maximum(self.known.sum(), 1), 0.5)

    def by_option(self, slot: int, size: int, values: Array) -> Array:
        """Sums `[size]` of `values[T]` over the trials with each option of a slot."""
        return jnp.where(self.options[:, slot, None] == jnp.arange(size), values[:, None], 0).sum(0)


class Searcher(Policy):
    """Subclasses write `weights`."""

    trials: Trials = eqx.field(default=UNPREPARED, repr=False, kw_only=True)
    tried: Array = eqx.field(default=UNPREPARED, repr=False, kw_only=True)
    """In a simulation, which rows of the space's table have been proposed."""
    space: Product = eqx.field(default=UNPREPARED, repr=False, kw_only=True)

    @abstractmethod
    def weights(self, key: Array) -> tuple[Array, Any]:
        """A weight `[K]` for each option, and whether to allow an architecture already tried."""

    def prepare(self, problem: Problem) -> Self:
        name, space = type(self).__name__, problem.space
        if not isinstance(space, Product) or (problem.live and space.allowed is not None):
            raise ValueError(f"{name} is for bb.search, bb.Search and envs.Architectures.")
        if problem.batch > 1 or problem.delayed:
            raise ValueError(
                f"{name} is simulated one trial at a time. Remove the batch or delay, or use "
                "Search.ask(n)."
            )
        room = checks.count(
            "the number of trials", required_horizon(problem, name), most=MOST_TRIALS
        )
        trials = Trials(
            np.full((room, space.slots), -1, np.int32),
            np.full(room, np.nan),
            np.zeros(room),
            np.int32(0),
        )
        tried = None if problem.live else np.zeros(space.size, bool)
        return self.replace(
            trials=trials, tried=tried, space=space.replace(allowed=None, choices=None)
        )

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        assert isinstance(space, Product)
        weight_key, tie_key = random.split(key)
        weights, may_repeat = self.weights(weight_key)
        return Decision(space.best(tie_key, weights, self.tried & ~jnp.asarray(may_repeat)))

    def update(self, key: Array, rows: Rows) -> Self:
        return self.proposed(rows.arm - self.space.starts).scored(self.trials.count, rows.reward[0])

    def proposed(self, options: Array) -> Self:
        """Note a trial whose score is still to come."""
        trials = self.trials
        here = jnp.arange(len(trials.scores)) == trials.count
        trials = trials._replace(
            options=jnp.where(here[:, None], options, trials.options), count=trials.count + 1
        )
        if self.tried is None:
            return self.replace(trials=trials)
        return self.replace(
            trials=trials,
            tried=self.tried | (jnp.arange(self.tried.size) == self.space.row(options)),
        )

    def scored(self, number: Array, score: Array) -> Self:
        """Note the score of the trial with this number."""
        trials = self.trials
        here, ties = jnp.arange(len(trials.scores)) == number, 0.5 * (trials.scores == score)
        below = jnp.where(
            here,
            ((trials.scores < score) + ties).sum(),
            trials.below + (trials.scores > score) + ties,
        )
        return self.replace(
            trials=trials._replace(scores=jnp.where(here, score, trials.scores), below=below)
        )

    def _near(self, options: Any) -> Array:
        """Weights under which architectures rank by how many slots they share with this one."""
        return 1.0 * (
            jnp.asarray(options)[:, None] + self.space.starts[:, None]
            == jnp.arange(self.space.arms)
        ).any(axis=0)

    def _options_of(self, number: Array) -> Array:
        here = jnp.arange(len(self.trials.scores)) == number
        return jnp.where(here[:, None], self.trials.options, 0).sum(axis=0)


class RandomSearch(Searcher):
    """Any feasible architecture that has not been tried, with equal chances."""

    def weights(self, key: Array) -> tuple[Array, Any]:
        return jnp.zeros(self.space.arms), False


class AdditiveThompson(Searcher):
    """Thompson sampling for a score that is a sum over slots. The default method.

    Scores are replaced by the normal quantiles of their ranks. The intercept has a N(0, 1) prior,
    and each option's effect N(0, 1 / slots).

    Parameters
    ----------
    noise
        The sd of what that model leaves out, interactions included.
    warm_up
        The number of random trials at the start.
    """

    noise: float
    warm_up: int
    covariance: Array = eqx.field(default=UNPREPARED, repr=False)

    def __init__(self, noise: float = 0.5, warm_up: int = 5) -> None:
        self.noise = checks.number("noise", noise, least=0.01)
        self.warm_up = checks.count("warm_up", warm_up, least=0)

    def cost(self) -> Cost:
        return Cost(
            needs_float64=self.trials is not None and len(self.trials.scores) > 4000 * self.noise**2
        )

    def prepare(self, problem: Problem) -> Self:
        prepared, size = super().prepare(problem), problem.arms + 1
        checks.memory(f"{problem.arms:,} options", 48.0 * size**2, "Use fewer, or NaiveSampling().")
        return prepared.replace(covariance=np.diag(prepared._prior_variances))

    def weights(self, key: Array) -> tuple[Array, Any]:
        # The posterior mean under perturbed data and a perturbed prior is a posterior draw.
        trials, (noise_key, prior_key) = self.trials, random.split(key)
        noisy = ndtri(trials.quantiles) + self.noise * random.normal(noise_key, trials.scores.shape)
        noisy = jnp.where(trials.known, noisy, 0) / self.noise**2
        sums = [trials.by_option(slot, size, noisy) for slot, size in enumerate(self.space.sizes)]
        pull = jnp.concatenate([*sums, noisy.sum(keepdims=True)])
        pull += random.normal(prior_key, pull.shape) / jnp.sqrt(self._prior_variances)
        return jnp.where(
            trials.count < self.warm_up, 0, (self.covariance * pull).sum(axis=1)[:-1]
        ), False

    def scored(self, number: Array, score: Array) -> Self:
        shift = (self.covariance * (x := jnp.append(self._near(self._options_of(number)), 1))).sum(
            axis=1
        )
        change = shift[:, None] * shift / (self.noise**2 + (shift * x).sum())
        return super().scored(number, score).replace(covariance=self.covariance - change)

    @property
    def _prior_variances(self) -> np.ndarray:
        return np.append(np.full(self.space.arms, 1 / self.space.slots), 1)


class CMABNAS(Searcher):
    """A UCB bandit for each slot, given the options before it (Huang et al., 2021).

    The search is nested: it plays `plays` times, fixes the first slot at its best mean, plays as
    often below that, fixes the second, and so on. Then it starts again from the root, keeping its
    statistics.

    Parameters
    ----------
    alpha, decay
        The bonus is `alpha * sqrt(2 ln(n_parent) / n_child)`, on ranks scaled to (0, 1). Each new
        start multiplies `alpha` by `decay`.
    """

    plays: int
    alpha: float
    decay: float

    def __init__(self, plays: int = 8, alpha: float = 0.25, decay: float = 0.95) -> None:
        self.plays, self.alpha = (
            checks.count("plays", plays),
            checks.number("alpha", alpha, least=0),
        )
        self.decay = checks.number("decay", decay, least=0, most=1)

    def weights(self, key: Array) -> tuple[Array, Any]:
        trials, number = self.trials, jnp.arange(len(self.trials.scores))
        epoch, fixed = jnp.divmod(trials.count // self.plays, self.space.slots)
        below, weights = number < trials.count, []
        for slot, size in enumerate(self.space.sizes):
            # A fixed slot is decided by the trials there were when it was fixed.
            seen = below & (
                (slot >= fixed) | (number < (epoch * self.space.slots + slot + 1) * self.plays)
            )
            count = trials.by_option(slot, size, 1.0 * seen)
            mean = trials.by_option(slot, size, seen * trials.quantiles) / jnp.maximum(count, 1)
            bonus = jnp.sqrt(2 * jnp.log(jnp.maximum(count.sum(), 1)) / jnp.maximum(count, 1))
            index = jnp.where(count > 0, mean + self.alpha * self.decay**epoch * bonus, jnp.inf)
            option = random.argmax(
                jax.random.fold_in(key, slot), jnp.where(slot < fixed, mean, index)
            )
            below &= trials.options[:, slot] == option
            # If the walk ends on a trial already made, later slots give way first.
            weights.append((jnp.arange(size) == option) * (2.0 - slot / self.space.slots))
        return jnp.concatenate(weights), False


class NaiveSampling(Searcher):
    """An epsilon-greedy bandit for each slot, under one over whole architectures (Ontanon, 2013).

    Parameters
    ----------
    explore
        The probability of building an architecture slot by slot. Otherwise one that was already
        tried is evaluated again, which pays only if scores are noisy.
    local, overall
        The epsilons of the slots' bandits, and of the one over architectures.
    """

    explore: float
    local: float
    overall: float
    means: Array = eqx.field(default=UNPREPARED, repr=False)
    """For each trial, the mean score of all those with its architecture."""

    def __init__(self, explore: float = 0.9, local: float = 0.2, overall: float = 0.0) -> None:
        given = {"explore": explore, "local": local, "overall": overall}
        self.explore, self.local, self.overall = (
            checks.number(*p, least=0, most=1) for p in given.items()
        )

    def prepare(self, problem: Problem) -> Self:
        prepared = super().prepare(problem)
        return prepared.replace(means=np.full(len(prepared.trials.scores), -np.inf))

    def weights(self, key: Array) -> tuple[Array, Any]:
        trials, (coin_key, tie_key) = self.trials, random.split(key)
        coins, options = random.uniform(coin_key, (self.space.slots + 2,)), []
        for slot, size in enumerate(self.space.sizes):
            count = trials.by_option(slot, size, jnp.ones_like(trials.below))
            mean = trials.by_option(slot, size, trials.quantiles) / jnp.maximum(count, 1)
            index = jnp.where(count > 0, jnp.where(coins[slot] < self.local, 0, mean), jnp.inf)
            options.append(random.argmax(jax.random.fold_in(tie_key, slot), index))
        worked = self.means > -jnp.inf
        replays = (coins[-1] > self.explore) & worked.any()
        best = random.argmax(tie_key, jnp.where(coins[-2] < self.overall, 1.0 * worked, self.means))
        return self._near(jnp.where(replays, self._options_of(best), jnp.stack(options))), replays

    def scored(self, number: Array, score: Array) -> Self:
        policy = super().scored(number, score)
        trials = policy.trials
        same = (trials.options == self._options_of(number)).all(axis=1) & trials.known
        mean = jnp.where(same, trials.scores, 0).sum() / same.sum()
        return policy.replace(means=jnp.where(same, mean, self.means))


class Evolution(Searcher):
    """Regularised evolution (Real et al., 2019): change one slot of a recent, good architecture.

    The parent is the best of `sample` drawn from the latest `population` trials.
    """

    population: int
    sample: int = eqx.field(static=True)

    def __init__(self, population: int = 20, sample: int = 5) -> None:
        self.population = checks.count("population", population)
        self.sample = checks.count("sample", sample, most=self.population)

    def weights(self, key: Array) -> tuple[Array, Any]:
        trials, (draw_key, tie_key) = self.trials, random.split(key)
        number = jnp.arange(len(trials.scores))
        alive = trials.known & (trials.known[::-1].cumsum()[::-1] <= self.population)
        drawn = random.top(draw_key, jnp.where(alive, 0, -jnp.inf), min(self.sample, number.size))
        parent = random.argmax(
            tie_key, jnp.where((drawn[:, None] == number).any(axis=0), trials.quantiles, -1)
        )
        # The parent has been tried, so the nearest that has not is one of its mutations.
        is_grown = (trials.count >= self.population) & alive.any()
        return jnp.where(is_grown, self._near(self._options_of(parent)), 0), False
