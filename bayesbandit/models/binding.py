"""A model checked for one set of arms and features, and the choice of how to update it."""

import copy
import math
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from bayesbandit.backend import lanes, plain
from bayesbandit.beliefs.exact import exact_belief
from bayesbandit.core import Belief
from bayesbandit.data import checks
from bayesbandit.data.features import Wanted
from bayesbandit.data.labelling import Labels
from bayesbandit.data.schema import Schema
from bayesbandit.inference import NUTS, SMC, SVI, Engine, Laplace
from bayesbandit.inference.automatic import Automatic
from bayesbandit.inference.particles import Particles
from bayesbandit.inference.weighted import Hypotheses
from bayesbandit.tracing import (
    CheckedProgram,
    Conjugacy,
    ModelError,
    NotConjugate,
    Program,
    Source,
    distributions,
    find_conjugacy,
)
from bayesbandit.tracing.conjugacy import Places
from bayesbandit.tracing.coordinates import Coordinates
from bayesbandit.tracing.distributions import plausible

_ENGINES: dict[str, Any] = {"smc": SMC, "nuts": NUTS, "svi": SVI, "laplace": Laplace}
_EXACT = ("auto", "conjugate")


def check_inference(inference: Any) -> None:
    names = [*_EXACT, *_ENGINES]
    if not isinstance(inference, Engine) and not (
        isinstance(inference, str) and inference in names
    ):
        raise ValueError(
            f"inference must be an engine such as SMC(), or a name, but it is {inference!r}. "
            f"{checks.suggestion(inference, names)}"
        )


class Layout(NamedTuple):
    """The arms and features that a belief is asked about, and its model if it has one."""

    name: str
    labels: Labels
    schema: Schema | None
    program: Program | None = None
    places: Places | None = None

    @property
    def wanted(self) -> Wanted:
        return Wanted() if self.program is None else wanted_by(self.program.source)


def wanted_by(source: Source) -> Wanted:
    """A function that takes `x` gets every column, whichever others it names."""
    return Wanted(() if source.takes("x") else source.features, source.levels)


class Binding:
    """A model's `program` for some arms and features, and its `proof` of conjugacy if it has one.

    Make one in 64-bit mode.
    """

    def __init__(self, checked: CheckedProgram, labels: Labels, is_ours: bool) -> None:
        self.schema, self._is_ours = checked.program.schema, is_ours
        self.checked, self.program, self.labels = checked, checked.program, labels
        self.sites = tuple(site.name for site in self.program.observed)
        self._discrete = [site for site in self.program.latents if site.discrete]
        sizes = [math.prod(site.shape) for site in self.program.latents]
        self.has_hypotheses = bool(self._discrete) and sizes == [1]
        self.proof: Conjugacy | None = None
        self.obstacle = ""
        self._headings: dict[frozenset[Any], tuple[Any, ...]] = {}
        try:
            self.proof = find_conjugacy(self.program)
        except NotConjugate as reason:
            self.obstacle = str(reason)
        except (KeyError, AttributeError) as error:
            self.obstacle = "its traced operations could not be read"
            plain.report(error, "No model is updated exactly.")

    @property
    def layout(self) -> Layout:
        program, places = self.program, self.proof.places if self.proof else None
        name = program.source.name
        return Layout(name, self.labels, self.schema, program, places)

    @property
    def guards_proof(self) -> bool:
        """Whether real rows are to confirm its exact update. Tests confirm those of our models."""
        return self.proof is not None and not self._is_ours

    def check_headings(self, headings: tuple[Any, ...]) -> None:
        """Refuse a vector's columns if the same ones came in another order before."""
        if (first := self._headings.setdefault(frozenset(headings), headings)) != headings:
            raise ValueError(
                f"The reward's columns are {list(headings)}, but earlier they were {list(first)}. "
                "They are read by position, so keep one order."
            )

    def without_proof(self) -> "Binding":
        doubted = copy.copy(self)
        if self.proof is not None:
            doubted.obstacle = f"its density on the rows is not that of a {self.proof.family} model"
        doubted.proof = None
        return doubted

    def engine(self, inference: Any) -> Engine | None:
        """The engine that `inference` asks for, or None for exact updates."""
        name = self.program.source.name
        if not self.program.latents:
            raise ModelError(
                f"{name} has no latent sites, so there is nothing to learn. Add a prior."
            )
        if inference in _EXACT and (self.proof or self.has_hypotheses):
            return None
        if inference == "conjugate":
            raise ModelError(
                f"{name} was not recognised as conjugate: {self.obstacle}. Use inference='auto'."
            )
        if self.has_hypotheses:
            raise ModelError(
                f"{name} has a discrete latent, updated exactly. Use inference='auto'."
            )
        engine = (
            inference if isinstance(inference, Engine) else _ENGINES.get(inference, Automatic)()
        )
        if self._discrete and not isinstance(engine, SMC):
            raise ModelError(
                f"Latent site {self._discrete[0].name!r} of {name} is discrete, which "
                f"{type(engine).__name__} cannot move. Use inference='auto'."
            )
        if inference != "auto":
            self.program.require_proper("only inference='auto' can start from that")
        return engine

    def describe(self, inference: Any, why_chains: str | None = None) -> str:
        """The engine's name, and why it was chosen."""
        if not self.program.latents:
            return "no latents"
        engine = self.engine(inference)
        if engine is None:
            return f"conjugate ({self.proof.family})" if self.proof else "exact (finite hypotheses)"
        if inference != "auto":
            return f"{type(engine).__name__} (as asked)"
        reason = f"no exact update, as {self.obstacle}"
        return f"HMC ({reason}; {why_chains})" if why_chains else f"SMC ({reason})"

    def belief(self, inference: Any, rows: int, thorough: bool) -> Belief:
        """The prior, with room for `rows` rows. A `thorough` one is sized for reporting."""
        engine = self.engine(inference)
        if engine is None:
            return (
                exact_belief(self.program, self.proof) if self.proof else Hypotheses(self.program)
            )
        size = self.coordinates.size
        engine = engine.sized(size, thorough)
        row = 2 + len(self.program.observed) + np.prod(self.program.x_shape or (0,))
        checks.memory(f"Keeping {rows:,} rows", 64.0 * rows * row, "Use fewer rounds or rows.")
        checks.memory(
            f"{engine.draws:,} draws of {size:,} latents",
            160.0 * size * max(engine.draws or 0, size * isinstance(engine, Laplace)),
            "Use fewer draws, or SVI.",
        )
        return Particles(self.coordinates, engine, rows)

    @cached_property
    def likelihood(self) -> type | None:
        """The class of the reward's distribution, if that alone makes up the likelihood."""
        program, found = self.program, []
        if len(program.likelihood_sites) > 1:
            return None

        def trace() -> None:
            site = program.run_prior(plausible)[program.observed[0].name]
            found.append(type(distributions.unwrapped(site["fn"])))

        with lanes.settings():
            jax.eval_shape(trace)
        return found[0]

    @property
    def has_known_noise(self) -> bool:
        """Whether Normal rewards are proved to matter only through their sums."""
        return self.proof is not None and self.proof.family in ("Normal-Normal", "linear-Gaussian")

    @cached_property
    def coordinates(self) -> Coordinates:
        return Coordinates.of(self.program)
