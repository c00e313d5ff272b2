"""Share servers among queues: which mixture of assignments to use, and how to draw from it."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesbandit.solvers.saddle import equilibrium

_LEAST_MARGIN = 1e-3
_NEGLIGIBLE = 1e-6


def assignment(weights: Array) -> tuple[Array, Array]:
    """The rows and columns of the heaviest assignment, by the Hungarian method."""
    from optax.assignment import hungarian_algorithm

    return hungarian_algorithm(-weights)


def spare_service(arrivals: Array, service: Array) -> tuple[Array, Array]:
    """The slack and the margin: how the fastest k servers compare with the busiest k queues."""
    xp = jnp if isinstance(arrivals, Array) else np
    demand = xp.sort(arrivals)[::-1].cumsum()
    supply = xp.sort(service)[::-1].cumsum()[: demand.size]
    ratios = xp.where(demand > 0, supply / xp.where(demand > 0, demand, 1), np.inf)
    return ratios.min(), ((supply - demand) / xp.arange(1, demand.size + 1)).min()


def dominant_mapping(arrivals: Array, service: Array) -> Array:
    """The doubly stochastic P that minimises -ln min(P service - arrivals) + |P|^2 / 2K.

    It is uniform where the margin is 0.001 or less. It needs float64.
    """
    queues, size = arrivals.size, service.size
    margin, even = spare_service(arrivals, service)[1], jnp.full((size, size), 1 / size)

    def field(point: Array) -> Array:
        # -ln min(m) is the largest 1 + ln(sum y) - y . m, over prices y >= 0.
        shares, prices = point[: size**2].reshape(size, size), point[size**2 :]
        spare = (shares[:queues] @ service - arrivals) / margin
        pull = jnp.pad(prices, (0, size - queues))[:, None] * (service - service.mean()) / margin
        return jnp.concatenate([(shares / size - pull).ravel(), spare - 1 / prices.sum()])

    def solve() -> Array:
        # The last column's sum follows from the others.
        sums = np.r_[np.kron(np.eye(size), np.ones(size)), np.tile(np.eye(size), size)[:-1]]
        start = jnp.append(even, jnp.full(queues, 1 / queues))
        point = equilibrium(field, jnp.asarray(np.pad(sums, ((0, 0), (0, queues)))), start)
        return point[: size**2].reshape(size, size)

    return lax.cond(margin > _LEAST_MARGIN, solve, lambda: even)


def birkhoff(shares: Array, costs: Array) -> tuple[Array, Array]:
    """Permutations `[R, K]` and weights `[R]` that mix to `shares`, cheapest first.

    With one order for all, queues whose matrices differ a little mostly draw the same permutation.
    `costs[K, K]` lie in [0, 1].
    """
    size = len(shares)

    def peel(left: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        rows, columns = assignment(-jnp.where(left > _NEGLIGIBLE, costs, 2.0 * size))
        chosen = (
            (rows[:, None] == jnp.arange(size)).T * 1.0 @ (columns[:, None] == jnp.arange(size))
        )
        weight = jnp.maximum(jnp.where(chosen > 0, left, 1).min(), 0)
        return left - weight * chosen, (chosen.argmax(axis=1).astype("int32"), weight)

    permutations, weights = lax.scan(peel, shares, length=size * size - 2 * size + 2)[1]
    return permutations, weights / weights.sum()
