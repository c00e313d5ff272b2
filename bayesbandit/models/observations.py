"""Users' data, checked against a model and packed into rows."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax.experimental import checkify

from bayesbandit import lanes, tables
from bayesbandit.core import Rows, Support
from bayesbandit.inference.history import Columns
from bayesbandit.models.binding import Binding
from bayesbandit.tracing import Program

_FEWEST_ROWS = 16


def read_design(binding: Binding, arm: Any, x: Any, names: tables.Names) -> tuple[np.ndarray, Any]:
    """Arm indices, and features if the model takes them."""
    program, indices = binding.program, tables.arm_indices(arm, binding.labels)
    if program.x_shape is None:
        if x is not None:
            raise ValueError(
                f"x was given, but {program.source.name} does not take it. Leave it out."
            )
        return indices, None
    if x is None:
        raise ValueError(f"{program.source.name} needs features. Pass x=.")
    features = tables.features("x", x, names)[0]
    if features.shape[1:] != program.x_shape or features.ndim == 0:
        raise ValueError(
            f"x must have shape (rows, *{program.x_shape}), but it has {features.shape}."
        )
    tables.check_lengths({"arm": indices, "x": features})
    if program.indexes_by_x and indices.size:
        _check_indices(program, indices, features)
    return indices, features


def read(binding: Binding, arm: Any, reward: Any, x: Any, names: tables.Names) -> Columns:
    """Checked rows, in the order given."""
    program, supports = binding.program, binding.checked.supports
    by_site = {site.name: reward for site in program.observed}
    if len(by_site) > 1 or isinstance(reward, Mapping):
        given = list(getattr(reward, "columns", reward if isinstance(reward, Mapping) else []))
        if any(site not in given for site in by_site):
            raise ValueError(f"reward must be a dict or DataFrame with entries {list(by_site)}.")
        by_site = {site: reward[site] for site in by_site}
    tables.check_order({"arm": arm, "x": x, **by_site})
    indices, features = read_design(binding, arm, x, names)
    by_site = {site: tables.column(site, values) for site, values in by_site.items()}
    tables.check_lengths({"arm": indices, **by_site})
    rewards: dict[str, np.ndarray] = {}
    for site, values in by_site.items():
        # A site that a mask hides, such as the amount where nothing was bought, may be blank.
        filler = {name: np.full(indices.size, _inside(supports[name])) for name in by_site}
        counted = program.has_masks and indices.size
        seen = (
            np.asarray(_unmasked(program, indices, features, filler | rewards)[site])
            if counted
            else True
        )
        rewards[site] = np.where(
            seen, tables.numbers(site, values, supports[site], seen), filler[site]
        )
    return Columns(indices, features, rewards)


def as_rows(program: Program, columns: Columns, rng: np.random.Generator) -> Rows:
    """Distinct rows with their counts, shuffled, and padded so that few sizes are compiled for."""
    size = len(columns.arm)
    flat = np.column_stack([column.reshape(size, -1) for column in jax.tree.leaves(columns)])
    codes = pd.DataFrame(flat).groupby(list(range(flat.shape[1])), sort=False).ngroup().to_numpy()
    count = np.bincount(codes)
    example = np.empty(count.size, np.int64)
    example[codes] = np.arange(size)
    padded = max(_FEWEST_ROWS, 2 ** (count.size - 1).bit_length())
    order = np.resize(rng.permutation(count.size), padded)
    arm, x, reward = jax.tree.map(lambda column: column[example[order]], columns)
    valid = np.arange(padded) < count.size
    return Rows(arm, program.from_sites(reward), valid, x, repeats=count[order].astype(float))  # type: ignore[arg-type]


def _inside(support: Support) -> float:
    return (
        float(np.clip(1, support.low, support.high))
        if support.values is None
        else support.values[0]
    )


@lanes.jit
def _unmasked(program: Program, arm: Any, x: Any, reward: Any) -> dict[str, Any]:
    return program.masks(arm, x, reward)


def _check_indices(program: Program, arm: np.ndarray, x: np.ndarray) -> None:
    whole = Support(0, integer=True).contains(x).reshape(len(x), -1).all(axis=1)
    if not whole.all():
        raise ValueError(
            f"{program.source.name} indexes by x, so x must hold whole numbers from 0, but row "
            f"{whole.argmin()} has {x[whole.argmin()]}."
        )
    run = checkify.checkify(lambda p, *rows: p.row_means(p.sites({}, *rows)), checkify.index_checks)
    if (message := run(program, arm, x)[0].get()) is not None:
        raise ValueError(f"{program.source.name} indexes past the end of an array by x: {message}")
