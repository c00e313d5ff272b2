"""Arms with fixed mean rewards."""

from abc import abstractmethod
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from bayesbandit import planning, random
from bayesbandit.backend import threefry
from bayesbandit.core import EMPTY, Context, Decision, Environment, Problem, Rows, Space, Support
from bayesbandit.core.component import UNPREPARED, Leaf
from bayesbandit.data import checks, labelling
from bayesbandit.data.labelling import Labels
from bayesbandit.spaces import TopK


def best_means(means: Array, space: Space) -> Array:
    """The expected rewards `[M]` of the best action's arms."""
    if space.is_single:
        return means.max(keepdims=True)
    return _earned(means, space.best(threefry.seed_key(0), means))


def _earned(means: Array, arm: Array) -> Array:
    return jnp.where(arm == EMPTY, 0, means[arm])


def regret_metrics(means: Array, arm: Array, best: Array | None = None) -> dict[str, Array]:
    """A round's pseudo-regret, and whether its action was optimal.

    Parameters
    ----------
    means
        The expected rewards `[K]`.
    arm
        The arms pulled `[M]`.
    best
        What `best_means` gives. The default is the best single arm.
    """
    best = means.max(keepdims=True) if best is None else best
    if arm.size == 1:
        regret = best[0] - means[arm[0]]
    else:
        # An action as good as the best can differ from it by rounding.
        regret = (best - _earned(means, arm)).sum()
        regret = jnp.where(regret > 2 * jnp.finfo(best.dtype).eps * jnp.abs(best).sum(), regret, 0)
    return {"regret": regret, "best": regret <= 0}


def prepared_space(space: Space | None, labels: Labels) -> Space:
    return checked_space(space).over(labels)


def checked_space(space: Space | None) -> Space:
    if not isinstance(space, Space | None):
        raise TypeError(f"space must be a Space, such as spaces.TopK(2), but it is {space!r}.")
    return TopK(1) if space is None else space


class Stationary(Environment):
    """What `Bernoulli` and `Gaussian` have in common."""

    means: Leaf
    space: Space
    best: Array
    labels: Labels = eqx.field(static=True)
    limits: ClassVar[dict[str, float]] = {}

    def with_means(self, means: Any) -> Self:
        """This environment with other means for the same arms."""
        return self.replace(means=self._read(means, self.labels, self.space)[0])

    def _set_means(self, means: Any, arms: Any, space: Space | None) -> None:
        self.means, self.labels = self._read(means, arms, checked_space(space))
        self.space, self.best = prepared_space(space, self.labels), UNPREPARED

    def _read(self, means: Any, arms: Any, space: Space) -> tuple[np.ndarray, Labels]:
        if arms is None and (named := labelling.by_label(means)) is not None:
            arms = list(named)
        if arms is not None:
            means = labelling.aligned("means", means, labelling.labels(arms))
        given = checks.array("means", means, **self.limits)
        columns, means = (
            getattr(means, "columns", None),
            space.flattened(given, getattr(means, "axes", None)),
        )
        if arms is None and columns is not None and means.shape == given.shape:
            arms = columns
        elif arms is None and means.shape[-1:] == (len(space.labels or ()),):
            arms = space.labels
        if means.ndim not in (1, 2) or means.size == 0:
            raise ValueError(
                "means must have shape [arms] or [replicates, arms], with at least one arm, but it "
                f"has shape {means.shape}."
            )
        labels = labelling.labels(means.shape[-1] if arms is None else arms)
        if len(labels) != means.shape[-1]:
            raise ValueError(
                f"arms has {len(labels)} labels, but means has {means.shape[-1]} arms."
            )
        return means, labels

    @abstractmethod
    def _reward(self, key: Array, arm: Array) -> Array: ...

    def prepare(self, replicates: int, rounds: int) -> Self:
        if self.means.ndim == 2:
            checks.one_for_each_replicate("means", self.means, replicates)
        return self.replace(labels=())

    def reset(self, key: Array, replicate: Array) -> Self:
        means = _of_replicate(self.means, replicate)
        return self.replace(means=means, best=best_means(means, self.space))

    def expected_rewards(self) -> Array | None:
        return self.means

    def step(
        self, key: Array, context: Context, decision: Decision
    ) -> tuple[Self, Rows, dict[str, Array]]:
        rows = Rows.answering(context, decision, self._reward(key, decision.arm))
        return self, rows, regret_metrics(self.means, decision.arm, self.best)


def _of_replicate(values: Any, replicate: Array) -> Array:
    return jnp.asarray(values)[replicate] if values.ndim == 2 else jnp.asarray(values)


class Bernoulli(Stationary):
    """Rewards of 0 or 1.

    Parameters
    ----------
    means
        `[K]`, or a dict by label, or `[replicates, K]` for one instance each.
    arms
        Labels for the arms.
    space
        The actions allowed. Each arm that is pulled shows its own reward. With `Matching` or
        `Pairs`, `means` may be a matrix.
    """

    limits: ClassVar[dict[str, float]] = {"least": 0, "most": 1}

    def __init__(self, means: Any, *, arms: Any = None, space: Space | None = None) -> None:
        self._set_means(means, arms, space)

    def problem(self) -> Problem:
        return Problem(self.labels, self.space, Support(0, 1, integer=True), signal_to_noise=0)

    def lai_robbins(self) -> float | None:
        return float(np.mean(planning.lai_robbins(self.means))) if self.space.is_single else None

    def _reward(self, key: Array, arm: Array) -> Array:
        return (random.uniform(key, arm.shape) < self.means[arm]).astype(float)


class Gaussian(Stationary):
    """Normal rewards. `sd` is one number, or one for each mean; the rest is as for `Bernoulli`."""

    sd: np.ndarray

    def __init__(
        self, means: Any, sd: ArrayLike = 1.0, *, arms: Any = None, space: Space | None = None
    ) -> None:
        self._set_means(means, arms, space)
        self.sd = checks.array("sd", labelling.aligned("sd", sd, self.labels), least=0)
        if self.sd.shape not in ((), self.means.shape[-1:], self.means.shape):
            raise ValueError(
                f"sd must be one number or one for each arm, but it has shape {self.sd.shape} and "
                f"means has shape {self.means.shape}."
            )

    def problem(self) -> Problem:
        ratio = np.abs(self.means).max() / self.sd.min() if self.sd.min() > 0 else np.inf
        return Problem(self.labels, self.space, signal_to_noise=float(ratio))

    def lai_robbins(self) -> float | None:
        if not self.space.is_single:
            return None
        return float(np.mean(planning.lai_robbins(self.means, self.sd)))

    def reset(self, key: Array, replicate: Array) -> Self:
        return super().reset(key, replicate).replace(sd=_of_replicate(self.sd, replicate))

    def _reward(self, key: Array, arm: Array) -> Array:
        sd = self.sd[arm] if self.sd.ndim else self.sd
        return self.means[arm] + sd * random.normal(key, arm.shape)
