"""A posterior held as weighted draws, which an engine refreshes when the weights wear thin."""

import operator
from functools import partial, reduce
from typing import Any, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesbandit import random
from bayesbandit.backend.lanes import over_keys, over_particles
from bayesbandit.core import Cost, Rows
from bayesbandit.core.component import UNPREPARED, Leaf
from bayesbandit.inference.engine import Cloud, Engine, Fit, Refit, Unabsorbed
from bayesbandit.inference.history import Columns, History
from bayesbandit.inference.modes import ModeSearch
from bayesbandit.inference.target import CLOUD_CHUNK, Target
from bayesbandit.inference.weighted import WeightedDraws, broken_sites, faded
from bayesbandit.tracing import Latents, Program
from bayesbandit.tracing.coordinates import Coordinates

_FORGOTTEN = 1e-8  # the weight under which a discounted row is skipped


class Particles(WeightedDraws):
    """Draws that are reweighted by each new row, and refitted on all rows when that is due.

    Attributes
    ----------
    pending
        The observations since the last refit.
    demanded
        Refit at the next update, whatever the schedule says.
    latest, counts
        The engine's troubles in the last refit, and the totals of those and of the refits.
    kept, evidence
        Under discounting, the factor that the next update applies to the earlier rows, and their
        log likelihood at each draw.
    search
        With real data, the state of the search for another mode.
    deferral
        If set, an update only says that a refit is `demanded`. If "unweighed", it always does.
    unabsorbed
        What that refit needs: the new rows' weights, their `gain`, and whether it was demanded.
    """

    program: Program
    cloud: Cloud
    broken: dict[str, Array]
    coordinates: Coordinates
    engine: Engine
    history: History
    state: Any
    pending: float | Array
    demanded: Leaf
    latest: dict[str, Array]
    counts: Any
    kept: Array
    evidence: Array
    search: ModeSearch
    unabsorbed: tuple[Array, Array, Array] | None
    deferral: Literal["weighed", "unweighed"] | None = eqx.field(static=True)

    def __init__(self, coordinates: Coordinates, engine: Engine, rows: int) -> None:
        """The prior, with room for `rows` rows. `reset` draws its cloud."""
        self.program, self.coordinates, self.engine = coordinates.program, coordinates, engine
        self.history, self.cloud, self.broken = (
            History.empty(self.program, rows),
            UNPREPARED,
            UNPREPARED,
        )
        self.pending, self.demanded, self.unabsorbed, self.deferral = 0.0, False, None, None
        self.state = self.latest = self.counts = self.kept = self.evidence = self.search = (
            UNPREPARED
        )

    def cost(self) -> Cost:
        return Cost(width=self.engine.draws or 1, draws=self.engine.draws or 1, is_iterative=True)

    def reset(self, key: Array) -> Self:
        draw_key, engine_key, factor_key = random.split(key, 3)

        def draw(key: Array) -> tuple[Array, Array]:
            point = self.coordinates.at_latents(self.program.sample_prior(key))
            return point.position, point.log_priors

        assert self.engine.draws is not None
        positions, log_priors = over_keys(draw, draw_key, self.engine.draws)
        # A very vague prior overflows in its far tails. Sound draws stand in for those.
        sound = jnp.isfinite(positions).all(axis=0) & jnp.isfinite(log_priors).all(axis=0)
        cloud = Cloud(positions, jnp.where(sound, 0, -jnp.inf).astype(float))
        cloud = Cloud.even(positions[:, cloud.resampled(factor_key)])
        names = [site.name for site in self.program.latents]
        broken = dict(zip(names, broken_sites(log_priors, cloud.weights), strict=True))
        no = jnp.asarray(False)
        belief = self.replace(
            cloud=cloud,
            broken=broken | dict.fromkeys(self._evidence_sites, no),
            state=self.engine.start(self.coordinates, engine_key, cloud),
            latest=dict.fromkeys(self.engine.troubles, no),
            counts=dict.fromkeys(["refits", "poor_fits", *self.engine.troubles], jnp.int32(0)),
        )
        if not self.program.factors or self.program.flat_sites:
            return belief
        news = belief._target(jnp.zeros_like(self.history.counts), 1.0)
        terms = over_particles(news.evidence, cloud.positions)
        return belief._absorb(jax.random.fold_in(factor_key, 0), lambda: news, terms, True)

    def update(self, key: Array, rows: Rows) -> Self:
        columns, weights = Columns.of(self.program, rows), rows.weights
        fades = self.kept is not None
        earlier = self.history
        if fades:
            lost = (1 - self.kept) * earlier.counts
            earlier = earlier._replace(counts=self.kept * earlier.counts)
        history, slots = earlier.add(columns, weights)
        if fades:
            history = history._replace(
                oldest=(history.counts + lost > _FORGOTTEN).argmax().astype("int32")
            )
        belief = self.replace(history=history, pending=self.pending + weights.sum())

        if self.deferral == "unweighed":
            kept = jnp.ones_like(self.kept) if fades else None
            return belief.replace(demanded=jnp.asarray(True), kept=kept)

        def news(lost: Any) -> Target:
            return belief._target(jnp.zeros_like(history.counts).at[slots].add(weights) - lost, 0.0)

        if weights.size <= CLOUD_CHUNK:
            terms = self._likelihoods(columns, weights)
            terms = jnp.pad(terms, ((0, len(self.program.factors)), (0, 0)))
        else:
            target = news(0)
            terms = over_particles(lambda p: target.evidence(p, slots.min()), self.cloud.positions)
        if not fades:
            return belief._absorb(key, lambda: news(0), terms, self.demanded)
        change = terms.at[0].add(faded(self.evidence, self.kept))
        belief = belief._absorb(key, lambda: news(lost), change, self.demanded)
        evidence = lax.cond(
            belief.counts["refits"] > self.counts["refits"],
            lambda: belief.row_evidence(),
            lambda: self.evidence + change.sum(axis=0),
        )
        return belief.replace(kept=jnp.ones_like(self.kept), evidence=evidence)

    def forget(self, factor: Array) -> Self:
        if self.kept is None:
            history = self.history._replace(oldest=jnp.int32(0))
            return self.replace(kept=factor, evidence=self.row_evidence(), history=history)
        return self.replace(kept=factor * self.kept)

    def diagnostics(self) -> dict[str, Array]:
        return self.counts

    def parameter_draws(self, key: Array, count: int) -> tuple[Latents, Array]:
        return over_particles(self.latents_at, self.cloud.positions), self.cloud.weights

    def with_room(self, rows: int) -> Self:
        """A belief that can take `rows` more rows."""
        return self.replace(history=self.history.with_room(rows))

    def latents_at(self, position: Array) -> Latents:
        return self.coordinates.at(position).latents

    def log_densities(self) -> Array:
        """The unnormalised log posterior `[P]` of each draw."""
        target = self.target

        def density(position: Array) -> Array:
            point = self.coordinates.at(position)
            return point.log_priors.sum() + target.evidence(position).sum()

        return over_particles(density, self.cloud.positions)

    def counts_after(self, troubles: dict[str, Any]) -> dict[str, Any]:
        """The `counts`, with one more refit."""
        added = {"refits": np.int32(1), "poor_fits": reduce(operator.or_, troubles.values())}
        return {name: count + (added | troubles)[name] for name, count in self.counts.items()}

    def deferred_refit(self, key: Array) -> Refit:
        assert self.unabsorbed is not None
        weights, gain, demanded = self.unabsorbed
        news = Unabsorbed(self._target(weights, 0.0), gain, demanded)
        return self.engine.refit(key, self.state, self.target, self.cloud, news)

    def with_faults_marked(self) -> Self:
        """This belief, once its density is known not to be finite at any draw."""
        terms = over_particles(self.target.evidence, self.cloud.positions)
        marked = self._noting_faults(self._evidence_sites, terms)[0]
        first = self._evidence_sites[0]  # takes the blame if only a gradient is at fault
        return marked.replace(
            broken=marked.broken | {first: marked.broken[first] | ~marked._is_broken}
        )

    @property
    def target(self) -> Target:
        """The posterior density, given all the rows."""
        return self._target(self.history.counts, 1.0)

    @property
    def _evidence_sites(self) -> tuple[str, ...]:
        return self.program.likelihood_sites + self.program.factors

    def row_evidence(self) -> Array:
        rows = self._target(self.history.counts, 0.0)
        return over_particles(lambda p: rows.evidence(p).sum(), self.cloud.positions)

    def _target(self, weights: Array, factor_weight: float) -> Target:
        return Target(self.coordinates, self.history, weights, jnp.asarray(factor_weight, float))

    def _absorb(self, key: Array, news: Any, terms: Array, demanded: Any) -> Self:
        """Take in evidence whose log, by site and draw, is `terms`."""
        belief, gain = self._noting_faults(self._evidence_sites, terms)
        due: Array | bool
        if self.engine.refit_every is None:
            kept = self.cloud.reweighted(gain)
            due = kept.effective_share < self.engine.refit_below
        else:
            kept, due = self.cloud, self.pending >= self.engine.refit_every
        due = (due | demanded) & ~belief._is_broken
        if self.deferral:
            cloud = jax.tree.map(partial(jnp.where, due), self.cloud, kept)
            unabsorbed = news().weights, gain, jnp.asarray(demanded)
            return belief.replace(cloud=cloud, demanded=due, unabsorbed=unabsorbed)

        def refit() -> tuple[Fit, Any]:
            fit = self.engine.refit(
                key, self.state, self.target, self.cloud, Unabsorbed(news(), gain, demanded)
            ).run()
            return fit, self.counts_after(fit.troubles)

        fit, counts = lax.cond(
            due, refit, lambda: (Fit(kept, self.state, self.latest), self.counts)
        )
        pending = jnp.where(due, 0, self.pending)
        return belief.replace(
            cloud=fit.cloud, state=fit.state, latest=fit.troubles, counts=counts, pending=pending
        )
