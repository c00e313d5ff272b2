"""Give a model function private copies of the NumPy arrays that it captures.

JAX remembers the type that it gave a NumPy array when it first traced it. A model that is traced in
both float32 and float64 then fails, here or later in the user's own code. Copies avoid that, and
they can be indexed by a traced `arm`, as the originals can be by the `arm` that NumPyro passes.
"""

import contextlib
import copy
import functools
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

_DEEPEST = 6
_LONGEST = 1000  # longer containers hold data, not a model's settings
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class _Table(np.ndarray):
    """A NumPy array that a traced index can read."""

    def __getitem__(self, index: Any) -> Any:
        if any(isinstance(part, jax.core.Tracer) for part in jax.tree.leaves(index)):
            return jnp.asarray(self.view(np.ndarray))[index]
        return super().__getitem__(index)


def with_own_arrays(value: Any, *, snapshot: bool = False) -> Any:
    """`value`, or a copy that shares no array objects with it. A snapshot copies their data too,
    and the containers and globals around them, so that later edits do not reach it.
    """
    seen: dict[int, Any] = {}

    def visit(value: Any, depth: int) -> Any:
        if type(value) in (np.ndarray, _Table) and value.dtype.kind in "biuf":
            return (value.copy() if snapshot else value).view(_Table)
        if id(value) not in seen and depth < _DEEPEST:
            seen[id(value)] = value, value  # holding the original keeps its id from being reused
            seen[id(value)] = value, rebuild(value, depth)
        return seen.get(id(value), (value, value))[1]

    def changed(items: dict[Any, Any], depth: int) -> dict[Any, Any]:
        visited = {name: visit(item, depth + 1) for name, item in items.items()}
        return {name: new for name, new in visited.items() if new is not items[name]}

    def rebuild(value: Any, depth: int) -> Any:
        if isinstance(value, types.FunctionType):
            return rebuild_function(value, depth)
        if isinstance(value, types.MethodType):
            return types.MethodType(visit(value.__func__, depth), visit(value.__self__, depth))
        if isinstance(value, functools.partial):
            function, arguments, keywords = visit(
                (value.func, value.args, value.keywords), depth - 1
            )
            return functools.partial(function, *arguments, **keywords)
        if isinstance(value, pd.DataFrame | pd.Series):
            return value.copy() if snapshot else value
        if type(value) is dict and len(value) <= _LONGEST:
            return value | new if (new := changed(value, depth)) or snapshot else value
        if type(value) in (list, tuple) and len(value) <= _LONGEST:
            items = dict(enumerate(value))
            new = changed(items, depth)
            return type(value)((items | new).values()) if new or snapshot else value
        if _is_plain_object(value) and ((new := changed(vars(value), depth)) or snapshot):
            value = copy.copy(value)
            vars(value).update(new)
        return value

    def rebuild_function(function: types.FunctionType, depth: int) -> Any:
        code, scope, cells = function.__code__, function.__globals__, function.__closure__ or ()
        is_library = depth > 0 and code.co_filename.startswith(_LIBRARIES)
        used = {} if is_library else {name: scope[name] for name in _names(code) if name in scope}
        new_globals = changed(used, depth)
        new_cells = changed(dict(_contents(cells)), depth)
        defaults: dict[str, Any] = {
            "args": function.__defaults__,
            "keywords": function.__kwdefaults__,
        }
        new_defaults = changed(defaults, depth)
        if not (new_globals or new_cells or new_defaults or (snapshot and not is_library)):
            return function
        held = (dict(_contents(cells)) if snapshot else {}) | new_cells
        closure = [types.CellType(held[i]) if i in held else cell for i, cell in enumerate(cells)]
        defaults |= new_defaults
        # Only what the function uses is kept, so a notebook's other variables can be freed.
        kept = scope if is_library else {k: v for k, v in scope.items() if k[:2] == "__"} | used
        rebuilt = types.FunctionType(
            code, kept | new_globals, None, defaults["args"], tuple(closure)
        )
        rebuilt.__kwdefaults__ = defaults["keywords"]
        rebuilt.__name__ = function.__name__
        vars(rebuilt).update(vars(function))
        return rebuilt

    return visit(value, 0)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _contents(cells: tuple[types.CellType, ...]) -> Iterator[tuple[int, Any]]:
    for index, cell in enumerate(cells):
        with contextlib.suppress(ValueError):  # a variable that is not yet assigned
            yield index, cell.cell_contents


def _is_plain_object(value: Any) -> bool:
    """An object of the user's own, a namespace, or a NumPyro distribution built beforehand."""
    if isinstance(value, type | types.ModuleType) or not hasattr(value, "__dict__"):
        return False
    module = type(value).__module__
    source = getattr(sys.modules.get(module), "__file__", None) or ""
    is_ours = not source.startswith(_LIBRARIES) and module.partition(".")[0] not in (
        "builtins",
        "bayesbandit",
    )
    return is_ours or isinstance(value, types.SimpleNamespace) or module.startswith("numpyro.dist")
