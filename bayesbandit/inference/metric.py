"""A change of coordinates that makes a posterior round, learnt from draws and their gradients."""

from typing import Any, NamedTuple

import numpy as np

_MOST_DIRECTIONS = 64
_RIDGE = 1e-6
_LEAST_STRETCH = 1.4  # where draws are fewer than latents, anything milder may be noise


class Metric(NamedTuple):
    """The root of a covariance: a `stretch[r]` along `directions[D, r]`, and then a `scale[D]`."""

    scale: Any
    directions: Any
    stretch: Any

    @classmethod
    def diagonal(cls, scale: np.ndarray) -> "Metric":
        rank = min(scale.size, _MOST_DIRECTIONS)
        return cls(scale, np.zeros((scale.size, rank)), np.ones(rank))

    @classmethod
    def fitted(cls, positions: np.ndarray, gradients: np.ndarray) -> "Metric":
        """The covariance S for which S Cov(gradient) S = Cov(position), given columns of each.

        For a Gaussian this is exact even at points that are far from typical.
        """
        x, g = (each - each.mean(axis=1, keepdims=True) for each in (positions, gradients))
        with np.errstate(all="ignore"):
            scale = np.sqrt(x.std(axis=1) / g.std(axis=1))
        scale = np.where(np.isfinite(scale) & (scale > 0), scale, 1)
        x, g = x / scale[:, None], g * scale[:, None]
        size, count = x.shape
        basis = np.linalg.qr(np.hstack([x, g]))[0] if size > 2 * count else np.eye(size)
        spread, curvature = (each @ each.T for each in (basis.T @ x, basis.T @ g))
        ridge = (_RIDGE * np.trace(spread) / len(spread) + 1e-100) * np.eye(len(spread))
        spread, curvature = spread + ridge, curvature + ridge
        root, inverse_root = _power(curvature, 0.5), _power(curvature, -0.5)
        covariance = inverse_root @ _power(root @ spread @ root, 0.5) @ inverse_root
        variances, directions = np.linalg.eigh(covariance)
        stretch = np.sqrt(variances.clip(1e-12))
        if size > _MOST_DIRECTIONS:
            stretch[np.abs(np.log(stretch)) < np.log(_LEAST_STRETCH)] = 1
        kept = np.argsort(-np.abs(np.log(stretch)))[:_MOST_DIRECTIONS]
        return cls(scale, basis @ directions[:, kept], stretch[kept])

    def velocity(self, momentum: Any) -> Any:
        return self.scale[:, None] * self._stretched(momentum, self.stretch)

    def force(self, gradient: Any) -> Any:
        return self._stretched(self.scale[:, None] * gradient, self.stretch)

    def gradient(self, force: Any) -> Any:
        """The reverse of `force`."""
        return self._stretched(force, 1 / self.stretch) / self.scale[:, None]

    def _stretched(self, vectors: Any, stretch: Any) -> Any:
        return vectors + self.directions @ ((stretch - 1)[:, None] * (self.directions.T @ vectors))


def _power(matrix: np.ndarray, power: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * values.clip(1e-16 * values[-1]) ** power @ vectors.T
