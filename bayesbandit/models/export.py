"""A model's latents as ArviZ data, for ArviZ 0.x and 1.x."""

import warnings
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr

from bayesbandit.backend import lanes, threefry
from bayesbandit.data import checks
from bayesbandit.data.labelling import Labels
from bayesbandit.inference.history import Columns
from bayesbandit.models.binding import Binding
from bayesbandit.tracing import Latents, Program, axes, vectors
from bayesbandit.tracing.program import log_density

_POINTWISE_CELLS = 20_000_000
_CELLS_AT_ONCE = 2**20
_SAMPLE_DIMS = ("chain", "draw")


class Exporter:
    """Makes ArviZ's groups from draws of the latents. Use it in 64-bit mode."""

    def __init__(
        self, binding: Binding, latents: dict[str, np.ndarray], chains: int, key: np.ndarray
    ) -> None:
        self.program, self.latents, self.chains = binding.program, latents, chains
        self.key = key
        self.labels = _coordinate(binding.labels)
        self.count = len(next(iter(latents.values())))

    def as_posterior(
        self, data: Columns | None, statistics: dict[str, Any], pointwise: bool | None
    ) -> Any:
        """`data` is None where the rewards are not known one by one."""
        groups = dict(zip(("posterior", "log_prior"), self._parameters(), strict=True))
        if statistics:
            groups["sample_stats"] = self._dataset({k: ((), v) for k, v in statistics.items()})
        if data is None or not (rows := data.arm.size):
            return _container(groups)
        observed = {k: ("row", self._typed(k, v)) for k, v in data.reward.items()}
        groups["observed_data"] = self._joined(self._by_row(data.arm, observed))
        if data.x is not None:
            groups["constant_data"] = self._features(data.arm, data.x)
        if pointwise is None and rows * self.count > _POINTWISE_CELLS:
            warnings.warn(
                f"With {rows:,} rows, log_likelihood and posterior_predictive are left out. Pass "
                "pointwise=True to add them, or False to silence this.",
                stacklevel=3,
            )
        elif pointwise is not False:
            groups["posterior_predictive"], groups["log_likelihood"] = self._pointwise(data)
        return _container(groups)

    def as_prior(self, arm: np.ndarray, x: Any) -> Any:
        groups = {
            "prior": self._parameters()[0],
            "prior_predictive": self._pointwise(Columns(arm, x, {}))[0],
        }
        return _container(groups | ({} if x is None else {"constant_data": self._features(arm, x)}))

    def _parameters(self) -> tuple[xr.Dataset, xr.Dataset]:
        """The draws, and the log prior density of each site at them."""
        values, densities = jax.device_get(_derived(self.program, self.latents))
        first = {name: draws[0] for name, draws in self.latents.items()}
        dims, labels = axes.dimension_names(self.program, first)
        coordinates = {"arm": self.labels} | {k: _coordinate(v) for k, v in labels.items()}

        def labelled(group: dict[str, np.ndarray]) -> xr.Dataset:
            own = self._dataset({k: (dims.get(k, ())[: v.ndim - 1], v) for k, v in group.items()})
            return own.assign_coords({k: v for k, v in coordinates.items() if k in own.dims})

        return labelled(values), labelled(densities)

    def _pointwise(self, data: Columns) -> tuple[xr.Dataset, xr.Dataset]:
        cells = self.count * data.arm.size * len(self.program.observed)
        checks.memory("The pointwise groups", 32.0 * cells, "Pass pointwise=False.")
        predicted, likelihood = jax.device_get(_predict(self.program, self.latents, data, self.key))
        predicted = {name: self._typed(name, values) for name, values in predicted.items()}
        first, second = (
            self._by_row(data.arm, self._dataset({k: (("row",), v) for k, v in group.items()}))
            for group in (predicted, likelihood)
        )
        return self._joined(first), self._joined(second, are_densities=True)

    def _joined(self, group: xr.Dataset, are_densities: bool = False) -> xr.Dataset:
        """The group, with the entries of a reward that is a vector as one variable."""
        if self.program.vector is None or not group.data_vars:
            return group
        names, name = vectors.entry_names(*self.program.vector), self.program.vector[0]
        axis = f"{name}_dim_0"
        whole = xr.concat([group[each] for each in names], axis).transpose(..., axis)
        return group.drop_vars(names).assign({name: whole.sum(axis) if are_densities else whole})

    def _typed(self, site: str, values: np.ndarray) -> np.ndarray:
        discrete = any(s.name == site and s.discrete for s in self.program.observed)
        return values.astype(np.int64) if discrete else values

    def _dataset(self, variables: dict[str, tuple[tuple[str, ...], np.ndarray]]) -> xr.Dataset:
        shape = (self.chains, self.count // self.chains)
        return xr.Dataset(
            {
                name: ((*_SAMPLE_DIMS, *dims), values.reshape(*shape, *values.shape[1:]))
                for name, (dims, values) in variables.items()
            },
            {name: np.arange(size) for name, size in zip(_SAMPLE_DIMS, shape, strict=True)},
        )

    def _by_row(self, arm: np.ndarray, variables: Any) -> xr.Dataset:
        dataset = variables if isinstance(variables, xr.Dataset) else xr.Dataset(variables)
        return dataset.assign_coords(row=np.arange(arm.size), row_arm=("row", self.labels[arm]))

    def _features(self, arm: np.ndarray, x: np.ndarray) -> xr.Dataset:
        schema, source = self.program.schema, self.program.source
        assert schema is not None
        if not source.takes("x"):
            columns = schema.table(x)
            labelled = {
                k: _coordinate(tuple(v)) if isinstance(v, pd.Categorical) else v
                for k, v in columns.items()
            }
            return self._by_row(arm, {name: ("row", values) for name, values in labelled.items()})
        x, schema = (
            (schema.indicators(x), schema.with_indicators()) if source.encodes else (x, schema)
        )
        dims = [axes.COLUMNS] if x.ndim == 2 else [f"x_dim_{axis}" for axis in range(x.ndim - 1)]
        dataset = self._by_row(arm, {"x": (("row", *dims), x)})
        return (
            dataset.assign_coords({axes.COLUMNS: list(schema.headings)})
            if schema.headings
            else dataset
        )


def _coordinate(labels: Labels) -> np.ndarray:
    """A netCDF file holds only numbers or only text."""
    values = pd.Index(list(labels), tupleize_cols=False).to_numpy()
    return np.array([*map(str, labels)], object) if values.dtype == object else values


@partial(lanes.jit, effort="some")
def _derived(program: Program, latents: Latents) -> tuple[Latents, Latents]:
    def of_draw(draw: Latents) -> tuple[Latents, Latents]:
        sites = program.run_prior(lambda site: draw[site["name"]])
        factors = {name: log_density(sites[name]).sum() for name in program.factors}
        return axes.parameters(program, draw), factors | {k: log_density(sites[k]) for k in draw}

    return jax.lax.map(of_draw, latents, batch_size=256)


@lanes.jit
def _predict(program: Program, latents: Latents, data: Columns, key: jax.Array) -> Any:
    def predict(draw: tuple[Latents, jax.Array]) -> Any:
        rewards = program.by_site(program.sample_reward(draw[1], draw[0], data.arm, data.x))
        if not data.reward:
            return rewards, {}
        densities = program.log_likelihoods(draw[0], *data)
        return rewards, dict(zip(program.likelihood_sites, densities, strict=True))

    keys = threefry.split(threefry.wrap(key), (len(next(iter(latents.values()))),))
    return jax.lax.map(predict, (latents, keys), batch_size=max(1, _CELLS_AT_ONCE // data.arm.size))


def _container(groups: dict[str, xr.Dataset]) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # 0.23 announces 1.0 once a day
        import arviz

    def renamed(group: xr.Dataset) -> xr.Dataset:
        """`handlers.scope` joins names by slashes, which a tree reads as paths."""
        names = map(str, {*group.variables, *group.dims})
        return group.rename({name: name.replace("/", ".") for name in names if "/" in name})

    tree = xr.DataTree.from_dict({name: renamed(group) for name, group in groups.items()})
    return arviz.from_datatree(tree) if hasattr(arviz, "from_datatree") else tree
