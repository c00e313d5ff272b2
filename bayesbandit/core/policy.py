"""The interface of policies."""

from abc import abstractmethod
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from bayesbandit.backend import lanes, threefry
from bayesbandit.core.belief import JOINT_DRAWS
from bayesbandit.core.component import Component, Cost
from bayesbandit.core.problem import Problem
from bayesbandit.core.records import Context, Decision, Rows
from bayesbandit.core.space import Space


class Policy(Component):
    """A rule for choosing arms."""

    sets_own_floor: ClassVar[bool] = False
    """Whether it limits its own probabilities, which `WithPropensities` must then leave alone."""
    randomises: ClassVar[bool] = True
    """False if chance only breaks its ties, so that its arms seldom meet the same times."""
    waits_for_features: ClassVar[bool] = True
    """Whether `prepare` may need the features' shape. If so, an experiment prepares it only once
    its first call shows whether there are any."""

    def cost(self) -> Cost:
        return Cost(needs_probs=True)

    def learns(self, problem: Problem) -> bool:
        """Whether `update` changes a prepared policy."""
        changes = []

        def trace(policy: Policy) -> None:
            key, space = threefry.seed_key(0), problem.space
            x = None if problem.x_shape is None else jnp.zeros((space.arms, *problem.x_shape))
            decision = Decision(jnp.zeros(space.slots, "int32"), jnp.zeros(space.arms))
            rewards = jax.tree.map(lambda _: jnp.zeros(space.slots), problem.rewards)
            rows, policy = (
                Rows.answering(Context(jnp.int32(0), x), decision, rewards),
                policy.reset(key),
            )
            changes.append(policy.update(key, rows) is not policy)

        jax.eval_shape(trace, self.as_arrays())
        return changes[0]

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
        raise TypeError(
            f"{type(self).__name__} cannot be discounted, as it has no way to forget. Use a policy "
            "such as Thompson or UCB."
        )

    def diagnostics(self) -> dict[str, Array]:
        """Numbers to report for each replicate at the end, such as those of a belief."""
        return {}
