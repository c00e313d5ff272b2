"""Users' data, checked against a model and packed into rows."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from bayesbandit.backend import lanes
from bayesbandit.core import Rows, Support
from bayesbandit.core.component import Leaf
from bayesbandit.data import checks, features, labelling, tables
from bayesbandit.data.schema import Schema
from bayesbandit.inference import fitting
from bayesbandit.inference.history import Columns
from bayesbandit.models import totals
from bayesbandit.models.binding import Binding, Layout
from bayesbandit.tracing import Program, vectors
from bayesbandit.tracing.indexing import strays
from bayesbandit.tracing.limits import row_limits

_WEIGHT = Support(0, 1e15)


class Observed(NamedTuple):
    """Checked rows, each the mean of `count` rewards whose sample `variance` may be NaN."""

    columns: Columns
    count: Leaf
    variance: np.ndarray

    @classmethod
    def of(cls, columns: Columns) -> "Observed":
        """One reward in each row."""
        return cls(columns, np.ones(len(columns.arm)), np.zeros(len(columns.arm)))

    def take(self, rows: np.ndarray) -> "Observed":
        return jax.tree.map(lambda column: column[rows], self)

    def as_rows(self, binding: Binding) -> Rows:
        """Weighted rewards that have the same likelihood."""
        (arm, x, reward), count = self.columns, self.count
        if self.variance.any():
            ((site, mean),) = reward.items()
            fields = [("id", int), ("count", float), ("reward", float, (1,)), ("variance", float)]
            rows = np.zeros(count.size, fields)
            rows["id"], rows["count"], rows["variance"] = range(count.size), count, self.variance
            rows["reward"][:, 0] = mean
            pulls = totals.as_pulls(rows, binding)
            arm, x, _ = self.take(pulls["id"]).columns
            reward, count = {site: pulls["reward"][:, 0]}, pulls["count"]
        columns: Any = arm, binding.program.from_sites(reward), None, x, None, count
        return Rows(*columns)

    def one_by_one(self, most: int) -> Columns | None:
        """Every single reward; or None if they are not known, or would expand to over `most`."""
        is_known = not (self.variance.any() or (self.count % 1).any())
        if not is_known or self.count.sum() > max(most, self.count.size):
            return None
        return self.take(np.arange(self.count.size).repeat(self.count.astype(int))).columns


class Population(NamedTuple):
    """Visitors' features `[N, ...]` to average over, with their weights."""

    x: np.ndarray
    weights: np.ndarray


def read_features(layout: Layout, x: Any) -> tuple[np.ndarray | None, Schema | None]:
    """Features as numbers, and their schema, which is the layout's unless integers became real."""
    if layout.schema is None:
        if x is not None:
            hint = " For an arm to compare with, pass control=." if isinstance(x, str) else ""
            raise ValueError(
                f"x was given, but {layout.name} does not take it. Leave it out.{hint}"
            )
        return None, None
    if x is None:
        raise ValueError(f"{layout.name} needs features. Pass x=.")
    return features.read(x, layout.schema, layout.wanted)


def read_design(layout: Layout, arm: Any, x: np.ndarray | None) -> np.ndarray:
    """Arm indices, checked together with the features that `read_features` gave."""
    indices = tables.arm_indices(arm, layout.labels)
    if x is not None and layout.schema is not None:
        if x.shape[1:] != layout.schema.shape or x.ndim == 0:
            raise ValueError(
                f"x must have shape (rows, *{layout.schema.shape}), but it has {x.shape}."
            )
        tables.check_lengths({"arm": indices, "x": x})
    if layout.program is not None:
        check_indices(layout.program, indices, x)
    return indices


class Comparison(NamedTuple):
    """Features `[N, ...]` at which to compare the arms, and whether their rows are the arms."""

    x: np.ndarray | None
    schema: Schema | None
    are_arms: bool


def read_comparison(layout: Layout, x: Any) -> Comparison:
    """A table's rows are visitors, unless it is indexed by arm or the features are known to be the
    arms' own. So are an array's, unless there is one for each arm and whose they are is not known.
    """
    if layout.schema is None or x is None:
        return Comparison(*read_features(layout, x), False)
    (shape, named, per_arm), labels = layout.schema, layout.labels
    if named and isinstance(x, pd.Series) and (row := labelling.by_label(x)) is not None:
        x = row
    if is_by_arm := labelling.is_by_arm(x, labels):
        x = x.loc[list(labels)]
    values, schema = features.read(x, layout.schema, layout.wanted)
    values = values[None] if values.shape == shape else values
    may_be_arms = (
        per_arm is None and not features.is_table(x) and values.shape[:1] == (len(labels),)
    )
    are_arms = bool(is_by_arm or per_arm or may_be_arms)
    if (
        values.shape[1:] != shape
        or not values.size
        or (are_arms and len(values) not in (1, len(labels)))
    ):
        raise ValueError(
            f"x must have shape {shape}, or {(len(labels), *shape)} with a row for each arm, but "
            f"it has shape {values.shape}."
        )
    return Comparison(values, schema, are_arms)


def as_context(layout: Layout, comparison: Comparison) -> np.ndarray | Population | None:
    """Each arm's features `[K, ...]`, or the visitors to average over."""
    x, arms = comparison.x, len(layout.labels)
    if x is None:
        return None
    if layout.program is not None:
        check_indices(layout.program, np.arange(len(x)) * comparison.are_arms, x)
    if comparison.are_arms or len(x) == 1:
        return np.broadcast_to(x, (arms, *x.shape[1:]))
    return Population(x, np.ones(len(x)))


def read(binding: Binding, arm: Any, given: dict[str, Any], x: np.ndarray | None) -> Observed:
    """Checked rows in the order given, from a "reward" and any "weight", or else from totals."""
    indices, supports = read_design(binding.layout, arm, x), binding.checked.supports
    if "reward" in given and given.keys() <= {"reward", "weight"}:
        parts = by_site(binding.sites, given["reward"])
        rewards = filled(binding, read_rewards(binding, indices, x, parts))
        single = Observed.of(Columns(indices, x, rewards))
        if "weight" not in given:
            return single
        weight = tables.numbers("weight", tables.repeated(given["weight"], indices.size), _WEIGHT)
        tables.check_lengths({"arm": indices, "weight": weight})
        return single._replace(count=weight).take(weight > 0)
    given = totals.in_order(given, indices, binding.labels)
    for name, values in given.items():
        tables.check_keys("arm", arm, name, values, dict.fromkeys(binding.labels))
    given = {name: tables.repeated(values, indices.size) for name, values in given.items()}
    tables.check_lengths({"arm": indices, **given})
    totals.check_one_part(binding.sites if given else ())
    site = binding.sites[0]
    found = totals.read(given, supports[site])
    x = None if x is None else x[found["row"]]
    columns = Columns(indices[found["row"]], x, {site: found["reward"][:, 0]})
    return Observed(columns, found["count"], found["variance"])


def check_indices(
    program: Program, arm: np.ndarray, x: np.ndarray | None, rows: np.ndarray | None = None
) -> None:
    """Refuse a row whose features are not indices that the model can use. `rows` numbers them."""
    if x is None or program.schema is None or not len(x):
        return
    name, rows = program.source.name, np.arange(len(x)) if rows is None else rows
    columns = {"x": x} | {feature.name: own for feature, own in program.schema.split(x)}
    for index in program.indices:
        if (bad := (columns[index] % 1 != 0).reshape(len(x), -1).any(axis=1)).any():
            raise ValueError(
                f"{name} indexes by {index}, so that must hold whole numbers, but row "
                f"{rows[bad.argmax()]} has {columns[index][bad.argmax()]}."
            )
    if not program.looks_up_features:
        return
    with lanes.settings():
        bad = np.asarray(_strays(program, *_padded((arm.astype("int32"), x))))[: len(x)]
    if bad.any():
        row = bad.argmax()
        levels = "".join(
            f", and {f.name!r} has the levels {checks.brief(list(f.levels))}"
            for f in program.schema.categories
        )
        shown = pd.DataFrame(program.schema.table(x[row : row + 1])).to_dict("records")[0]
        raise ValueError(
            f"{name} indexes past the end of an array in row {rows[row]}, whose features are "
            f"{checks.brief(shown)} ({bad.sum():,} such in all). "
            f"Indices count from 0{levels}. Give the array more entries, or correct the rows."
        )


@lanes.jit
def _strays(program: Program, arm: jax.Array, x: jax.Array) -> jax.Array | None:
    return strays(program, arm, x, by_features=True)


def by_site(sites: Sequence[str], reward: Any) -> dict[str, Any]:
    """A reward's parts by name."""
    if len(sites) == 1 and not isinstance(reward, Mapping):
        return {sites[0]: reward}
    reward = tables.as_pandas(reward)
    given = list(getattr(reward, "columns", reward if isinstance(reward, Mapping) else []))
    if vectors.whole_name(sites) and not (isinstance(reward, Mapping) or set(sites) <= set(given)):
        return _entries(sites, reward)
    if any(site not in given for site in sites):
        raise ValueError(f"reward must be a dict or DataFrame with entries {list(sites)}.")
    return {site: reward[site] for site in sites}


def _entries(sites: Sequence[str], reward: Any) -> dict[str, Any]:
    """The columns of one vector, or of a vector for each row."""
    if isinstance(reward, pd.Series) and reward.size and np.ndim(reward.iloc[0]):
        reward = pd.DataFrame(reward.tolist(), reward.index)
    is_one = not isinstance(reward, pd.DataFrame) and np.ndim(reward) < 2
    table = pd.DataFrame([np.ravel(reward)] if is_one else reward)
    if table.shape[1] != len(sites):
        raise ValueError(f"Each reward must have {len(sites)} entries, but has {table.shape[1]}.")
    columns = [table.iloc[:, index] for index in range(len(sites))]
    if not isinstance(reward, pd.DataFrame):
        columns = [column.to_numpy() for column in columns]
    return dict(zip(sites, columns, strict=True))


def read_rewards(
    binding: Binding, arm: np.ndarray, x: Any, given: dict[str, Any]
) -> dict[str, np.ndarray]:
    """Checked rewards. Those that a mask hides, such as the amount of no purchase, become NaN."""
    program, supports = binding.program, binding.checked.supports
    if program.vector:
        binding.check_headings(tuple(getattr(column, "name", None) for column in given.values()))
    given = {site: tables.vector(site, values) for site, values in given.items()}
    tables.check_lengths({"arm": arm, **given})
    rewards = {site: np.full(arm.size, np.nan) for site in given}
    for site, values in given.items():
        seen: Any = True
        if program.has_masks and arm.size:
            rows = _padded((arm, x, filled(binding, rewards)))
            with lanes.settings():
                seen = np.asarray(_unmasked(program, *rows)[site])[: arm.size]
        rewards[site] = tables.numbers(site, values, supports[site], seen)
    if binding.checked.has_row_bounds and arm.size:
        _check_row_bounds(binding, arm, x, rewards)
    if program.vector and arm.size:
        with lanes.settings():
            bad = ~np.asarray(_is_possible(program, *_padded((arm, x, rewards))))[: arm.size]
        if bad.any():
            entries = [float(each[bad.argmax()]) for each in rewards.values()]
            raise ValueError(
                f"The model rules out the reward {entries} in row {bad.argmax()} ({bad.sum():,} "
                "such in all). Check what its entries must sum to."
            )
    return rewards


@lanes.jit
def _is_possible(program: Program, arm: Any, x: Any, reward: Any) -> jax.Array:
    return program.sites({}, arm, x, reward)[program.observed[0].name]["fn"].is_possible()


def _check_row_bounds(binding: Binding, arm: np.ndarray, x: Any, rewards: dict[str, Any]) -> None:
    """Refuse a reward beyond a limit that its own row sets, such as a number of trials."""
    with lanes.settings():
        limits = _row_limits(binding.program, *_padded((arm, x, filled(binding, rewards))))
    for site, ends in jax.device_get(limits).items():
        low, high = (end[: arm.size] for end in ends)
        if (bad := (rewards[site] < low) | (rewards[site] > high)).any():
            row = bad.argmax()
            raise ValueError(
                f"{site} has {rewards[site][row]:g} in row {row}, where the model allows only "
                f"{low[row]:g} to {high[row]:g} ({bad.sum():,} such in all). Correct the reward, "
                "or that row's arm or features."
            )


def _padded(columns: Any) -> Any:
    size = fitting.padded_size(len(columns[0]), 4)
    return jax.tree.map(lambda column: np.resize(column, (size, *column.shape[1:])), columns)


_row_limits = lanes.jit(row_limits)


def filled(binding: Binding, rewards: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Rewards with legal values in place of the hidden ones."""
    supports = binding.checked.supports
    return {k: np.where(np.isnan(v), _inside(supports[k]), v) for k, v in rewards.items()}


def _inside(support: Support) -> float:
    return (
        float(np.clip(1, support.low, support.high))
        if support.values is None
        else support.values[0]
    )


@lanes.jit
def _unmasked(program: Program, arm: Any, x: Any, reward: Any) -> dict[str, Any]:
    return program.masks(arm, x, reward)
