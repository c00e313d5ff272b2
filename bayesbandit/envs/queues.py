"""Queues that compete for servers, and keep the packets that are not cleared."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesbandit import random
from bayesbandit.core import EMPTY, Context, Cost, Decision, Environment, Problem, Rows, Support
from bayesbandit.core.component import Leaf
from bayesbandit.data import checks
from bayesbandit.solvers.scheduling import spare_service
from bayesbandit.spaces import Seats

VIEW = ("length", "fresh")
"""What a queue sees of itself: its length, and whether a packet has just arrived."""

LENGTH, FRESH = range(2)
_WORD = 32


class Queues(Environment):
    """Each round, every queue may gain a packet, and sends its oldest to a server.

    A server takes the oldest packet offered, with ties at random, and clears it with its own
    probability. The rest stay queued. A sender learns only whether its packet cleared. A true
    `Decision.option` sends only a packet that has just arrived.

    The metric "backlog" is the mean length of the queues. One bit a round records each queue's
    packets, so a backlog has no limit.

    Parameters
    ----------
    arrivals, service
        The probabilities for each of N queues, and for each of K >= N servers.

    Examples
    --------
    >>> hard = Queues([5 / 16] * 4, [1, 3 / 16, 3 / 16, 3 / 16])
    >>> hard.slack, hard.margin
    (1.25, 0.078125)
    """

    arrivals: Leaf
    service: Leaf
    length: Leaf = eqx.field(repr=False)
    oldest: Leaf = eqx.field(repr=False)
    """The round in which each queue's oldest packet arrived."""
    stamps: Leaf = eqx.field(repr=False)
    """Bit t of `[words, N]` says that the packet of round t outlasted that round."""
    latest: Leaf = eqx.field(repr=False)
    """The words of `stamps` that are being filled."""
    words: int = eqx.field(static=True, repr=False)
    measure: ClassVar[str] = "backlog"

    def __init__(self, arrivals: Any, service: Any) -> None:
        self.arrivals = checks.array("arrivals", arrivals, least=0, most=1)
        self.service = checks.array("service", service, least=0, most=1)
        if self.arrivals.ndim != 1 or self.service.ndim != 1:
            raise ValueError(
                "arrivals and service must be lists, with a rate for each queue and server."
            )
        Seats(self.arrivals.size).prepare(self.service.size)
        self.length = self.oldest = np.zeros(self.arrivals.size, np.int32)
        self.latest, self.stamps, self.words = np.zeros(self.arrivals.size, np.uint32), None, 0

    def cost(self) -> Cost:
        return Cost(stored=self.words * self.arrivals.size)

    @property
    def slack(self) -> float:
        """The largest factor on the arrivals that the servers can match. Stability needs over 1."""
        return float(spare_service(self.arrivals, self.service)[0])

    @property
    def margin(self) -> float:
        """The most service, beyond its arrivals, that every queue can have at once."""
        return float(spare_service(self.arrivals, self.service)[1])

    def problem(self) -> Problem:
        queues, servers = self.arrivals.size, self.service.size
        return Problem(
            tuple(range(servers)),
            Seats(queues).prepare(servers),
            {"reward": Support(0, 1, integer=True)},
            signal_to_noise=0,
            x_shape=(len(VIEW),),
            x_names=VIEW,
            players=queues,
        )

    def prepare(self, replicates: int, rounds: int) -> Self:
        return self.replace(words=rounds // _WORD + 2)

    def reset(self, key: Array, replicate: Array) -> Self:
        return self.replace(stamps=jnp.zeros(self.words * self.arrivals.size, "uint32"))

    def features(self, key: Array, round: Array) -> Array:
        fresh = random.uniform(key, self.arrivals.shape) < self.arrivals
        return jnp.stack([self.length + fresh, fresh], axis=1).astype(float)

    def step(
        self, key: Array, context: Context, decision: Decision
    ) -> tuple[Self, Rows, dict[str, Array]]:
        assert context.x is not None
        (tie_key, service_key), arm, now = random.split(key), decision.arm, context.round
        fresh = context.x[:, FRESH] > 0
        sends_fresh = (self.length == 0) | (False if decision.option is None else decision.option)
        sends = (arm != EMPTY) & (fresh | ~sends_fresh)
        stamp, lot = jnp.where(sends_fresh, now, self.oldest), random.priorities(tie_key, arm.size)
        ahead = (stamp < stamp[:, None]) | ((stamp == stamp[:, None]) & (lot > lot[:, None]))
        wins = sends & ~(sends & (arm == arm[:, None]) & ahead).any(axis=1)
        cleared = wins & (random.uniform(service_key, arm.shape) < self.service[arm])

        length = self.length + fresh - cleared
        stays = (fresh & ~(cleared & sends_fresh)).astype("uint32")
        latest = jnp.where(now % _WORD == 0, 0, self.latest) | stays << (now % _WORD).astype(
            "uint32"
        )
        stamps = lax.dynamic_update_slice(self.stamps, latest, (now // _WORD * arm.size,))
        earliest = jnp.where(self.length == 0, now, self.oldest + (cleared & ~sends_fresh))
        oldest = _first_packet(stamps, earliest.astype("int32"), length > 0, now)
        rows = Rows.answering(context._replace(x=None), decision, {"reward": 1.0 * cleared})
        stepped = self.replace(length=length, oldest=oldest, stamps=stamps, latest=latest)
        metrics = {"arrived": fresh.sum(), "cleared": cleared.sum()}
        return stepped, rows._replace(valid=sends, x=context.x), metrics

    def levels(self) -> dict[str, Array]:
        return {"backlog": self.length.mean(dtype=float), "longest": self.length.max()}


def _first_packet(stamps: Array, earliest: Array, wanted: Array, now: Array) -> Array:
    """For each queue that is `wanted`, its first set bit from `earliest` on."""
    queues = jnp.arange(earliest.size, dtype="int32")

    def skip(state: tuple[Array, Array]) -> tuple[Array, Array]:
        round, wanted = state
        bits = stamps[round // _WORD * queues.size + queues] >> (round % _WORD).astype("uint32")
        zeros = lax.population_count(~bits & (bits - 1)).astype("int32")
        # The rounds that pad a last batch have no bits to find.
        goes_on = wanted & (bits == 0) & (round < now)
        return round + wanted * jnp.minimum(zeros, _WORD - round % _WORD), goes_on

    return lax.while_loop(lambda state: state[1].any(), skip, skip((earliest, wanted)))[0]
