"""Tell apart options whose names do not show their settings, such as Optax's schedules."""

import functools
import sys
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from bayesbandit.spaces import Product

_DEEPEST = 30


def fingerprints(space: Product) -> dict[str, int]:
    """A checksum of the numbers and text inside each such option, by its label.

    Other releases of Python or a library may hold other things, so theirs are part of the name.
    """
    options = (option for own in space.choices.options.values() for option in own)
    found = {}
    for label, option in zip(space.labels, options, strict=True):
        if callable(option) or " at 0x" in str(option):
            packages: set[str] = set()
            contents = "\n".join(_contents(option, packages, {}))
            versions = (
                getattr(sys.modules.get(name), "__version__", "") for name in sorted(packages)
            )
            found[f"{label}\n{sys.version_info[:2]} {' '.join(map(str, versions))}"] = zlib.crc32(
                contents.encode()
            )
    return found


def _contents(
    value: Any, packages: set[str], seen: dict[int, Any], depth: int = 0
) -> Iterator[str]:
    parts: Any = ()
    if value is None or isinstance(value, int | float | str):
        yield ascii(value)
    elif id(value) in seen or depth > _DEEPEST:
        return
    elif hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        yield str(zlib.crc32(array.tobytes())) if array.dtype.kind in "biuf" else array.dtype.kind
    elif isinstance(value, list | tuple | Mapping):
        parts = value.values() if isinstance(value, Mapping) else value
    elif isinstance(value, functools.partial):
        parts = value.func, value.args, value.keywords
    elif isinstance(value, types.FunctionType):
        packages.add(str(value.__module__).partition(".")[0])
        yield value.__name__
        numbers = [each for each in value.__code__.co_consts if isinstance(each, int | float)]
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        parts = sorted(set(numbers)), cells, value.__defaults__, value.__kwdefaults__
    elif type(value).__repr__ is object.__repr__:
        packages.add(type(value).__module__.partition(".")[0])
        parts = getattr(value, "__dict__", {}).values()
    seen[id(value)] = value  # holding it keeps its id from being reused
    for part in parts:
        yield from _contents(part, packages, seen, depth + 1)
