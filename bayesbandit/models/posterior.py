"""What `Model.fit` returns."""

import copy
import warnings
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from bayesbandit import checks, lanes, tables, threefry
from bayesbandit.beliefs.exact import Revalued
from bayesbandit.beliefs.marginals import Continuous, Draws
from bayesbandit.beliefs.particles import Particles
from bayesbandit.beliefs.weighted import WeightedDraws, density_error
from bayesbandit.core import Belief, Context, Joint, Rows
from bayesbandit.inference import SVI, FitWarning, modes
from bayesbandit.inference.history import Columns
from bayesbandit.lanes import over_keys, over_particles
from bayesbandit.models import observations
from bayesbandit.models.binding import Binding
from bayesbandit.tracing import Latents, Program
from bayesbandit.tracing.conjugacy import assemble

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DRAWS = 4000
_SUMMARY_DRAWS, _SUMMARY_CELLS = 2**18, 2**23
_FIRST_INSTALMENT, _GROWTH = 256, 4
_DECISIVE = 4.0  # log odds between two modes
_CELLS_AT_ONCE = 2**22


class Posterior:
    """A model's posterior. It never changes: `update` returns a new one.

    Attributes
    ----------
    labels
        The arms.
    engine
        How it was computed, and why.
    data
        All the rows so far.
    """

    def __init__(self, binding: Binding, inference: Any, seed: int, x_names: tables.Names) -> None:
        self.labels, self.engine, self.x_names = (
            binding.labels,
            binding.describe(inference),
            x_names,
        )
        self._binding, self._seed, self._updates = binding, seed, 0
        program = self._program = binding.program
        x = None if program.x_shape is None else np.zeros((0, *program.x_shape))
        self.data = Columns(
            np.zeros(0, np.int32), x, {s.name: np.zeros(0) for s in program.observed}
        )
        self._last_rows: Rows | None = None
        with jax.enable_x64(True):
            belief = jax.tree.map(np.asarray, binding.belief(inference, 0, thorough=True))
            self._belief = _checked(lanes.jit(_reset)(belief, self._key(0)))
        if isinstance(self._belief, Particles):
            self._prior_draws, self._rows_searched = self._belief.cloud.positions, 0

    def update(self, arm: Any, reward: Any, x: Any = None) -> Self:
        """The posterior after more rows, given as to `Model.fit`."""
        with jax.enable_x64(True):
            new = observations.read(self._binding, arm, reward, x, self.x_names)
            if new.arm.size == 0:
                return self
            updated = copy.copy(self)
            for cached in ("_settled", "samples"):
                vars(updated).pop(cached, None)
            updated._updates += 1
            updated.data = jax.tree.map(lambda *parts: np.concatenate(parts), self.data, new)
            rng = np.random.default_rng([self._seed, updated._updates])
            updated._absorb(observations.as_rows(self._program, new, rng))
        return updated

    @cached_property
    def samples(self) -> dict[str, np.ndarray]:
        """Equally weighted draws of each latent site, with the draws first."""
        places = self._binding.proof.places if self._binding.proof else None
        with jax.enable_x64(True):
            draws = lanes.jit(_draw_latents, static=(2,))(self._settled, self._key(1), places)
        return {name: np.moveaxis(np.asarray(values), -1, 0) for name, values in draws.items()}

    @property
    def diagnostics(self) -> dict[str, int]:
        """Counts of refits, and of those that had each kind of trouble. Empty if it is exact."""
        counts = getattr(self._settled, "counts", {}) if self._is_approximate else {}
        return {name: int(count) for name, count in counts.items()}

    def expected_rewards(self, x: Any = None) -> pd.DataFrame:
        """Each arm's expected reward under each of the `samples`. `x` is as for `summary`."""
        latents = {name: np.moveaxis(values, 0, -1) for name, values in self.samples.items()}
        with jax.enable_x64(True):
            draws = lanes.jit(_expected)(self._program, latents, self._context(x).x)
        return pd.DataFrame(np.asarray(draws).T, columns=self._index)

    def summary(self, x: Any = None, level: float = 0.95) -> pd.DataFrame:
        """Each arm's expected reward.

        Columns are the number of rows `n`, the posterior `mean` and `sd`, a central interval from
        `lower` to `upper`, the probability of being best `prob_best`, and the `expected_loss` from
        choosing the arm over the best.

        Parameters
        ----------
        x
            For a model that takes features: one row of them, or a row for each arm.
        """
        tail = (1 - checks.level(level)) / 2
        belief, context, arms = self._settled, self._context(x), len(self.labels)
        draws = int(
            np.clip(_SUMMARY_CELLS // max(arms, self._latent_count), _DRAWS, _SUMMARY_DRAWS)
        )
        with jax.enable_x64(True):
            columns = lanes.jit(_summarise, static=(4,))(belief, self._key(2), context, tail, draws)
        names = ["mean", "sd", "lower", "upper", "prob_best", "expected_loss"]
        table = {"n": np.bincount(self.data.arm, minlength=arms)}
        return pd.DataFrame(
            table | dict(zip(names, jax.device_get(columns), strict=True)), self._index
        )

    def plot(self, x: Any = None, level: float = 0.95, ax: "Axes | None" = None) -> "Axes":
        """Plot each arm's expected reward: its density, mean, interval and chance of being best."""
        from bayesbandit import plots

        return plots.posteriors(self.expected_rewards(x), self.summary(x, level), level, ax)

    def to_arviz(self, pointwise: bool | None = None) -> Any:
        """The posterior as ArviZ's `InferenceData` (0.x) or `DataTree` (1.x).

        Parameters
        ----------
        pointwise
            Whether to add the groups `log_likelihood` and `posterior_predictive`, which hold a
            number for every draw and row. The default adds them up to 20 million numbers.
        """
        from bayesbandit.models import export

        belief, statistics, chains = self._settled, {}, 4
        with jax.enable_x64(True):
            if isinstance(belief, Particles):
                chains = belief.engine.count_chains()
                statistics = belief.engine.statistics(belief.state) if self.data.arm.size else {}
                statistics = statistics | {"lp": lanes.jit(Particles.log_densities)(belief)}
            draws = export.Draws(self._binding, self.samples, chains, self._key(3), self.x_names)
            return draws.as_posterior(self.data, jax.device_get(statistics), pointwise)

    def predictive_as_prior(self, arm: Any, x: Any) -> Any:
        """These draws and their predictions for some rows, in ArviZ's groups for a prior."""
        from bayesbandit.models import export

        with jax.enable_x64(True):
            rows = observations.read_design(self._binding, arm, x, self.x_names)
            return export.Draws(
                self._binding, self.samples, 1, self._key(3), self.x_names
            ).as_prior(*rows)

    def __repr__(self) -> str:
        table = "" if self._program.x_shape is not None else f"\n{self.summary()}"
        name, rows = self._program.source.name, self.data.arm.size
        return f"Posterior of {name}, {rows:,} rows: {self.engine}{table}"

    @property
    def _index(self) -> pd.Index:
        return pd.Index(list(self.labels), name="arm", tupleize_cols=False)

    @property
    def _is_approximate(self) -> bool:
        return isinstance(self._belief, Particles)

    def _key(self, purpose: int, step: int = 0) -> np.ndarray:
        return np.random.SeedSequence([self._seed, self._updates, purpose, step]).generate_state(2)

    def _absorb(self, rows: Rows) -> None:
        belief, size = self._belief, int(rows.valid.sum())
        if isinstance(belief, Particles):
            belief = belief.with_room(size)
            ends = [size]
            # Early instalments are cheap, and bring the particles close before all rows count.
            while belief.engine.benefits_from_instalments and ends[0] > _FIRST_INSTALMENT * 2:
                ends.insert(0, ends[0] // _GROWTH)
            position: Any = np.arange(rows.valid.size)
            pieces = [
                rows._replace(valid=(position >= start) & (position < end))
                for start, end in zip([0, *ends], ends, strict=False)
            ]
            self._last_rows = rows._replace(valid=position < 0)
        else:
            step = max(1, 2 ** (_CELLS_AT_ONCE // self._width).bit_length() // 2)
            pieces = [
                jax.tree.map(lambda c, i=i: c[i : i + step], rows) for i in range(0, size, step)
            ]
        for number, piece in enumerate(pieces):
            belief = _checked(lanes.jit(_update)(belief, self._key(4, number), piece))
        self._belief = belief
        if isinstance(belief, Particles):
            self._belief = self._at_best_mode(belief)
            if self._belief.counts["refits"] and self._belief.pending == 0:
                self._report(self._belief)

    def _at_best_mode(self, belief: Particles) -> Particles:
        """Move to a far better mode, if there is one. It is sought each time the rows double."""
        rows = self.data.arm.size
        if rows < 2 * self._rows_searched or not modes.conflicts(
            self._prior_draws, belief.cloud.positions
        ):
            return belief
        self._rows_searched = rows
        rival = jax.device_get(lanes.jit(_rival_mode)(belief, self._key(6)))
        if rival.log_odds > _DECISIVE and not isinstance(belief.engine, SVI):
            return self._refitted(belief.replace(cloud=rival.cloud))
        if rival.log_odds > -_DECISIVE:
            self._warn("it has another mode, which the draws leave out")
        return belief

    @cached_property
    def _settled(self) -> Belief:
        """The belief, with equal weights on its draws."""
        belief = self._belief
        if not isinstance(belief, Particles) or self._last_rows is None:
            return belief
        if belief.pending > 0 or np.any(belief.cloud.log_weights):
            belief = self._refitted(belief)
            self._report(belief)
        return belief

    def _refitted(self, belief: Particles) -> Particles:
        with jax.enable_x64(True):
            demanding = belief.replace(demanded=np.asarray(True))
            refitted = _checked(lanes.jit(_update)(demanding, self._key(5), self._last_rows))
        return refitted.replace(demanded=belief.demanded)

    def _report(self, belief: Particles) -> None:
        if troubles := [
            text for name, text in belief.engine.troubles.items() if belief.latest[name]
        ]:
            self._warn("; ".join(troubles))

    def _warn(self, trouble: str) -> None:
        warnings.warn(
            f"The posterior of {self._program.source.name} may be wrong: {trouble}. Check the "
            "model's priors and scales against the data, or compare another engine.",
            FitWarning,
            stacklevel=6,
        )

    @property
    def _width(self) -> int:
        """About how many numbers one draw, or one row's update, involves."""
        if isinstance(self._belief, WeightedDraws):
            return self._belief.cloud.log_weights.size
        if self._program.x_shape is None and self._binding.proof.family != "linear-Gaussian":  # type: ignore[union-attr]
            return 1
        return self._latent_count

    @property
    def _latent_count(self) -> int:
        return sum(int(np.prod(site.shape)) for site in self._program.latents)

    def _context(self, x: Any) -> Context:
        program, arms = self._program, len(self.labels)
        if program.x_shape is None or x is None:
            observations.read_design(self._binding, [], x, self.x_names)
            return Context(jnp.int32(0))
        if self.x_names and (named := checks.by_label(x)) is not None:
            x = {name: np.atleast_1d(value) for name, value in named.items()}
        if (
            isinstance(x, pd.DataFrame)
            and set(x.index) == set(self.labels)
            and checks.is_named(self.labels)
        ):
            x = x.loc[list(self.labels)]
        features = tables.features("x", x, self.x_names)[0]
        if features.shape not in (program.x_shape, (1, *program.x_shape), (arms, *program.x_shape)):
            raise ValueError(
                f"x must have shape {program.x_shape}, or {(arms, *program.x_shape)} with a row "
                f"for each arm, but it has shape {features.shape}."
            )
        features = np.broadcast_to(features, (arms, *program.x_shape))
        with jax.enable_x64(True):
            return Context(
                jnp.int32(0),
                observations.read_design(self._binding, self.labels, features, None)[1],
            )


def _checked(belief: Belief) -> Any:
    """The belief as NumPy arrays, which keep their precision outside 64-bit mode."""
    belief = jax.device_get(belief)
    if (error := density_error(belief.diagnostics())) is not None:
        raise error
    return belief


def _reset(belief: Belief, key: jax.Array) -> Belief:
    return belief.reset(threefry.wrap(key))


def _update(belief: Belief, key: jax.Array, rows: Rows) -> Belief:
    return belief.update(threefry.wrap(key), rows)


def _rival_mode(belief: Particles, key: jax.Array) -> modes.Rival:
    return modes.rival_mode(threefry.wrap(key), belief.target, belief.cloud)


def _draw_latents(belief: Any, key: jax.Array, places: Any) -> Latents:
    key = threefry.wrap(key)
    if isinstance(belief, Particles):
        return over_particles(belief.latents_at, belief.cloud.positions)
    if isinstance(belief, WeightedDraws):
        return over_keys(belief.latents, key, _DRAWS)
    return over_keys(lambda key: assemble(places, belief.parameters(key)), key, _DRAWS)


def _expected(program: Program, latents: Latents, x: Any) -> jax.Array:
    mapped = lanes.vmap(program.expected_reward)(jax.tree.map(lanes.Lanes, latents), x)
    return lanes.spread(mapped, next(iter(latents.values())).shape[-1]).data


def _summarise(belief: Belief, key: jax.Array, context: Context, tail: Any, count: int) -> Any:
    key = threefry.wrap(key)
    if isinstance(belief, WeightedDraws):
        sampled = belief.marginals(context)
    else:
        draws = over_keys(lambda key: belief.sample(key, context), key, count)
        sampled = Draws(draws, jnp.full(count, 1 / count))
    is_exact = not isinstance(belief, WeightedDraws | Revalued)
    arms = belief.marginals(context) if is_exact else sampled
    quantiles = arms if arms.has_exact_quantiles else sampled
    if isinstance(arms, Continuous) and belief.has_independent_arms():
        best = arms.best_probs(
            2 * int(np.clip(_SUMMARY_CELLS // (32 * len(sampled.draws)), 32, 1024))
        )
    else:
        best = Joint(sampled.draws, sampled.weights).wins().sum(axis=1)
    return (
        arms.mean(),
        arms.sd(),
        *jax.vmap(quantiles.upper)(jnp.array([1 - tail, tail])),
        best,
        ((sampled.draws.max(axis=0) - sampled.draws) * sampled.weights).sum(axis=1),
    )
