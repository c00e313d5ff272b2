"""Actions that are sets of arms, each of which shows its own reward."""

import graphlib
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesbandit import random
from bayesbandit.core import EMPTY, Cost, Space
from bayesbandit.core.component import Leaf
from bayesbandit.data import checks, labelling
from bayesbandit.data.labelling import Labels
from bayesbandit.solvers import paths

_PROBES = 16


class Combinatorial(Space):
    """A space that is defined over its own `members`, which `over` finds among a problem's arms."""

    members: Labels = eqx.field(static=True, repr=False)
    slots: int = eqx.field(static=True)
    arms: int = eqx.field(static=True)
    position: Leaf = eqx.field(default=None, repr=False, kw_only=True)
    """Each member's arm, or None if they are in the same order."""
    ordinal: ClassVar[bool] = False
    covers_all_arms: ClassVar[bool] = True

    @abstractmethod
    def _best(self, key: Array, scores: Array) -> Array:
        """`best` among the members. Scores are finite, or minus infinity."""

    @property
    def labels(self) -> Labels | None:
        is_positions = all(type(member) is int for member in self.members)
        return None if is_positions else self.members

    def prepare(self, arms: int) -> Self:
        return self.over(labelling.labels(arms))

    def definition(self) -> str:
        return repr((self.members, getattr(self, "table", np.zeros(0)).tolist()))

    def over(self, labels: Labels) -> Self:
        known, name = {label: arm for arm, label in enumerate(labels)}, type(self).__name__
        found = [known.get(member) for member in self.members]
        if None in found and self.labels is None:
            found = [member if 0 <= member < len(labels) else None for member in self.members]  # type: ignore[operator,misc]
        elif set(found) == {None} and (
            self._has_own_pairs(known) or not labelling.is_named(labels)
        ):
            found = list(range(len(found)))
        if None in found:
            member = self.members[found.index(None)]
            raise ValueError(
                f"{name} has {member!r}, which is not an arm. {checks.suggestion(member, labels)}"
            )
        if len(found) > len(labels) or (self.covers_all_arms and len(found) < len(labels)):
            raise ValueError(
                f"This {name} has {len(found)} arms, {checks.brief(list(self.members))}, but there "
                f"are {len(labels)}. Give one mean or label for each."
            )
        in_order = found == list(range(len(labels)))
        return self.replace(
            arms=len(labels), position=None if in_order else np.array(found, np.int32)
        )

    def _has_own_pairs(self, known: Mapping[Hashable, int]) -> bool:
        """Whether its members are pairs, and the `known` labels are not those pairs reversed."""
        return all(isinstance(pair, tuple) and pair[::-1] not in known for pair in self.members)

    def best(self, key: Array, scores: Array) -> Array:
        scores = jnp.asarray(scores, float)
        if scores.shape != (self.arms,):
            raise ValueError(f"scores must have shape ({self.arms},), but have {scores.shape}.")
        own = scores if self.position is None else scores[self.position]
        own = own if self.ordinal else capped(own, self.slots)
        return jnp.where(jnp.isnan(scores).any(), random.NO_ARM, self.as_arms(self._best(key, own)))

    def random(self, key: Array) -> Array:
        return best_at_random(self, key)

    def as_arms(self, members: Array) -> Array:
        """Members' indices as arms. Negative ones keep their meaning."""
        if self.position is not None:
            members = jnp.where(members < 0, members, jnp.asarray(self.position)[members])
        return members.astype("int32")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(up to {self.slots} of {self.arms} arms)"


def best_at_random(space: Space, key: Array) -> Array:
    """The best action under random scores."""
    score_key, tie_key = random.split(key)
    return space.best(tie_key, random.normal(score_key, (space.arms,)))


def capped(scores: Array, slots: int) -> Array:
    """Make infinite scores just large enough to come first. Huge ones would round the rest away."""
    return jnp.where(scores == jnp.inf, outweighing(scores, slots), scores)


def outweighing(scores: Array, slots: int) -> Array:
    """A score larger than the difference between any two actions' finite totals."""
    largest = jnp.where(jnp.isfinite(scores), jnp.abs(scores), 0).max()
    return (2 * slots + 1) * jnp.where(largest > 0, largest, 1)


def by_solver(key: Array, scores: Array, slots: int, solve: Callable[[Array], Array]) -> Array:
    """Use a solver that takes only finite weights, and does not break ties at random."""
    weights = jnp.where(jnp.isfinite(scores), scores, -outweighing(scores, slots))
    jitter = outweighing(weights, 0) * 32 * jnp.finfo(weights.dtype).eps
    arms = solve(weights + jitter * random.uniform(key, weights.shape)).astype("int32")
    return jnp.where((arms >= 0) & (scores[arms] == -jnp.inf), random.NO_ARM, arms)


def table_of(name: str, groups: Any) -> tuple[Labels, np.ndarray]:
    """The distinct labels in some groups, and each group's indices, padded by `EMPTY`."""
    if isinstance(groups, str) or not isinstance(groups, Iterable):
        raise TypeError(
            f"{name} must be a list of lists of arms, but it is {checks.brief(groups)}."
        )
    members: dict[Hashable, int] = {}
    rows = []
    for number, group in enumerate(groups):
        if isinstance(group, str) or not isinstance(group, Iterable):
            raise TypeError(f"{name}[{number}] must be a list of arms, but it is {group!r}.")
        group = sorted(group, key=str) if isinstance(group, set | frozenset) else list(group)
        group = [arm.item() if isinstance(arm, np.generic) else arm for arm in group]
        if not group or len(set(group)) < len(group):
            raise ValueError(
                f"{name}[{number}] must list one or more distinct arms, but it is {group}."
            )
        rows.append([members.setdefault(arm, len(members)) for arm in group])
    width = max(map(len, rows), default=0)
    checks.count(f"the number of {name}", len(rows))
    return tuple(members), np.array([row + [EMPTY] * (width - len(row)) for row in rows], np.int32)


class Partition(Combinatorial):
    """One arm from each group.

    Parameters
    ----------
    groups
        Lists of arms, by label or position, such as `[["red", "blue"], ["small", "large"]]`; or a
        dict of such lists.
    """

    table: Leaf = eqx.field(repr=False)
    ordinal: ClassVar[bool] = True

    def __init__(self, groups: Any) -> None:
        groups = groups.values() if isinstance(groups, Mapping) else groups
        self.members, self.table = table_of("groups", groups)
        self.slots, self.arms, self.position = len(self.table), len(self.members), None
        if (counts := np.bincount(self.table[self.table >= 0])).max() > 1:
            raise ValueError(
                f"Arm {self.members[counts.argmax()]!r} is in two groups. Give each its own label."
            )

    def _best(self, key: Array, scores: Array) -> Array:
        def of_group(_: None, row: Array) -> tuple[None, Array]:
            place = random.argmax(
                jax.random.fold_in(key, row[0]), jnp.where(row >= 0, scores[row], -jnp.inf)
            )
            return None, jnp.where(place < 0, random.NO_ARM, row[place])

        return jax.lax.scan(of_group, None, self.table)[1]


class Listed(Combinatorial):
    """Any of the listed `actions`, each a list of arms by label or position. Sizes may differ."""

    table: np.ndarray = eqx.field(repr=False)
    covers_all_arms: ClassVar[bool] = False

    def __init__(self, actions: Any) -> None:
        self.members, self.table = table_of("actions", actions)
        self.slots, self.arms, self.position = self.table.shape[1], len(self.members), None

    def cost(self) -> Cost:
        return Cost(work=-(-self.table.size // self.arms))

    def _best(self, key: Array, scores: Array) -> Array:
        row = random.argmax(key, jnp.where(self.table >= 0, scores[self.table], 0).sum(axis=1))
        return jnp.where(row < 0, random.NO_ARM, jnp.asarray(self.table)[row])

    def random(self, key: Array) -> Array:
        return self.as_arms(self._best(key, jnp.zeros(len(self.members))))


class Path(Combinatorial):
    """A path from `source` to `target` in a directed graph without cycles. Its edges are the arms.

    The reward is the sum along the path, so give costs as negative rewards.

    Parameters
    ----------
    edges
        Pairs of nodes, from and to.
    source, target
        The defaults are the only node that no edge enters, and the only one that none leaves.
    """

    source: Hashable = eqx.field(static=True)
    target: Hashable = eqx.field(static=True)
    layers: Any = eqx.field(repr=False)

    def __init__(self, edges: Any, source: Hashable = None, target: Hashable = None) -> None:
        self.members = pairs = edge_list(edges)
        nodes = list(dict.fromkeys(node for edge in pairs for node in edge))
        number = {node: index for index, node in enumerate(nodes)}
        following: dict[Hashable, list[Hashable]] = {node: [] for node in nodes}
        for start, end in pairs:
            following[start].append(end)
        try:
            backwards = list(graphlib.TopologicalSorter(following).static_order())
        except graphlib.CycleError as error:
            cycle = " -> ".join(map(repr, error.args[1][::-1]))
            raise ValueError(f"edges has the cycle {cycle}. Remove one of its edges.") from None
        source = _end("source", source, nodes, {end for _, end in pairs})
        target = _end("target", target, nodes, {start for start, _ in pairs})
        self.source, self.target, depth = source, target, {number[target]: 0}
        for node in backwards:
            if steps := [depth[number[end]] for end in following[node] if number[end] in depth]:
                depth[number[node]] = 1 + max(steps)
        if not depth.get(number[source]):
            raise ValueError(
                f"No path leads from {source!r} to {target!r}. Check the edges' directions."
            )
        self.slots, self.arms, self.position = depth[number[source]], len(pairs), None
        checks.count(
            "the longest path times the number of edges", self.slots * self.arms, most=10**8
        )
        numbered = [(number[start], number[end]) for start, end in pairs]
        self.layers = paths.packed(paths.dag_layers(numbered, depth, number[source]))

    def cost(self) -> Cost:
        return Cost(work=paths.count_moves(self.layers) // self.arms + 1)

    def _best(self, key: Array, scores: Array) -> Array:
        return paths.longest(key, scores, self.layers)

    def __repr__(self) -> str:
        return f"Path(from {self.source!r} to {self.target!r}, over {self.arms} edges)"


def edge_list(edges: Any) -> tuple[tuple[Any, Any], ...]:
    rows = np.asarray(edges, object).tolist() if hasattr(edges, "shape") else list(edges)
    for number, edge in enumerate(rows):
        if not isinstance(edge, list | tuple) or len(edge) != 2:
            raise ValueError(f"edges must be pairs, but edges[{number}] is {checks.brief(edge)}.")
    return labelling.labels([tuple(edge) for edge in rows])  # type: ignore[return-value]


def _end(name: str, given: Hashable, nodes: list[Hashable], inner: set[Hashable]) -> Hashable:
    candidates = [node for node in nodes if node not in inner]
    if given is None and len(candidates) > 1:
        raise ValueError(f"The {name} could be any of {checks.brief(candidates)}. Pass {name}=.")
    if given is not None and given not in nodes:
        raise ValueError(
            f"{name} is {given!r}, which is not a node. {checks.suggestion(given, nodes)}"
        )
    return candidates[0] if given is None else given


class Oracle(Space):
    """The actions that your own function finds.

    Parameters
    ----------
    best
        From finite weights `[K]` to the action with the largest total: its arms' positions, or a
        mask `[K]`.
    slots
        The most arms that an action has.
    in_python
        Call `best` with NumPy arrays, so that it can use any library. That is far slower than a
        function that JAX can trace.
    """

    solve: Callable[..., Any] = eqx.field(static=True)
    slots: int = eqx.field(static=True)
    arms: int = eqx.field(static=True)
    in_python: bool = eqx.field(static=True)
    answers: Any = eqx.field(default=None, repr=False)
    """Its actions for some fixed weights."""
    ordinal: ClassVar[bool] = False

    def __init__(self, best: Callable[..., Any], slots: int, *, in_python: bool = False) -> None:
        if not callable(best):
            raise TypeError(f"best must be a function, but it is {checks.brief(best)}.")
        self.solve, self.in_python, self.answers = best, bool(in_python), None
        self.slots = self.arms = checks.count("slots", slots)

    def prepare(self, arms: int) -> "Oracle":
        prepared = self.replace(arms=arms)
        solve = (
            partial(prepared._slotted, np)
            if self.in_python
            else jax.jit(partial(prepared._slotted, jnp))
        )
        try:
            answers = np.array([*map(solve, np.random.default_rng(0).random((_PROBES, arms)))])
        except jax.errors.JAXTypeError as error:
            raise TypeError(
                "JAX cannot trace the oracle. Use jax.numpy, or pass in_python=True."
            ) from error
        for pulled in (found[found != EMPTY] for found in answers):
            if np.unique(pulled).size < pulled.size or not ((pulled >= 0) & (pulled < arms)).all():
                raise ValueError(
                    f"The oracle must give up to {self.slots} distinct arms from 0 to {arms - 1}, "
                    f"but it gave {pulled.tolist()}. For a mask, return booleans."
                )
        return prepared.replace(answers=answers)

    def definition(self) -> str | None:
        return None if self.answers is None else repr(np.sort(self.answers).tolist())

    def best(self, key: Array, scores: Array) -> Array:
        def solve(weights: Array) -> Array:
            if not self.in_python:
                return self._slotted(jnp, weights)
            shape = jax.ShapeDtypeStruct((self.slots,), np.int32)
            return jax.pure_callback(
                lambda w: self._slotted(np, np.array(w)), shape, weights, vmap_method="sequential"
            )

        scores = jnp.asarray(scores, float)
        arms = by_solver(key, capped(scores, self.slots), self.slots, solve)
        return jnp.where(jnp.isnan(scores).any(), random.NO_ARM, arms)

    def random(self, key: Array) -> Array:
        score_key, tie_key = random.split(key)
        return self.best(tie_key, random.uniform(score_key, (self.arms,)))

    def _slotted(self, xp: Any, weights: Any) -> Any:
        """The oracle's answer as `[slots]`. One with too many arms is no action."""
        found = xp.ravel(xp.asarray(self.solve(weights)))
        if found.dtype.kind == "b" and found.size == self.arms:
            first = xp.argsort(~found, stable=True)[: self.slots]
            found = xp.where(
                found.sum() > self.slots, random.NO_ARM, xp.where(found[first], first, EMPTY)
            )
        if found.size > self.slots or (found.size and found.dtype.kind not in "iu"):
            raise ValueError(
                f"The oracle must give up to {self.slots} integers, or a boolean for each of the "
                f"{self.arms} arms, but it gave {found.size} of type {found.dtype}."
            )
        return xp.pad(found.astype("int32"), (0, self.slots - found.size), constant_values=EMPTY)
