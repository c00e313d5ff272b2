"""The mean of a TransformedDistribution, which NumPyro leaves out."""

from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import transforms
from scipy import special

_SCORES = np.linspace(-5.25, 5.25, 169)  # beyond these, a CDF rounds to 1 in float32
_SOFT = (transforms.SoftplusTransform, transforms.SigmoidTransform, transforms.AbsTransform)


def mean(base: Any, maps: list[Any], support: Any) -> Array:
    """Raises NotImplementedError where it cannot be sure that the mean is finite."""
    maps = [part for each in maps for part in getattr(each, "parts", [each])]
    curved = [i for i, each in enumerate(maps) if type(each) is not transforms.AffineTransform]
    if not curved:
        return _through(maps, base.mean)
    before, bend, after = maps[: curved[0]], maps[curved[0]], maps[curved[0] + 1 :]
    is_normal = type(base) is dist.Normal
    if is_normal and len(curved) == 1 and type(bend) is transforms.ExpTransform:
        scale = reduce(lambda scale, affine: scale * affine.scale, before, base.scale)
        return _through(after, jnp.exp(_through(before, base.loc) + scale**2 / 2))
    is_bounded = hasattr(support, "lower_bound") and hasattr(support, "upper_bound")
    if not (is_bounded or (is_normal and all(type(maps[i]) in _SOFT for i in curved))):
        raise NotImplementedError
    scores = _SCORES[:, None].copy()
    values = base.loc + base.scale * scores if is_normal else base.icdf(special.ndtr(scores))
    return (special.softmax(-(scores**2) / 2) * _through(maps, values)).sum(axis=0)


def _through(maps: list[Any], value: Any) -> Array:
    return reduce(lambda value, transform: transform(value), maps, value)
