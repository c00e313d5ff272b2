"""Fit the polynomials in `bayesbandit.random`. Its tests check their errors."""

import numpy as np
from scipy import special

from bayesbandit.random import _NORMAL_SPAN

_LARGEST_Z = 6.4  # 32 bits reach 6.34 standard deviations
_NORMAL_DEGREE = 12
_GAMMA_DEGREES = (12, 8, 5, 2)  # in z / sqrt(shape), for each power of 1 / shape


def _normal_coefficients() -> list[float]:
    """Fit z / (1 - 2p) as a polynomial in -log(4p(1 - p)), for tail probabilities p."""
    z = np.linspace(1e-3, _LARGEST_Z, 400)
    tail = special.ndtr(-z)
    depth = -np.log(4 * tail * (1 - tail)) / _NORMAL_SPAN
    weight = _importance(z) * (1 - 2 * tail)
    fit = np.polynomial.polynomial.polyfit(depth, z / (1 - 2 * tail), _NORMAL_DEGREE, w=weight)
    return fit.tolist()


def _gamma_coefficients() -> list[list[float]]:
    """Fit log(G / a) as a polynomial in z / sqrt(a) and 1 / a, at equal quantiles of G and z."""
    grid = np.meshgrid(np.linspace(-_LARGEST_Z, _LARGEST_Z, 65), np.linspace(0.02, 1, 25) ** -2)
    z, shape = (axis.ravel() for axis in grid)
    tail = special.ndtr(-abs(z))
    draw = np.where(z < 0, special.gammaincinv(shape, tail), special.gammainccinv(shape, tail))
    # Errors are weighed as errors in z, by dz / d log G.
    weight = _importance(z) * np.exp(
        shape * np.log(draw) - draw - special.gammaln(shape) + z**2 / 2
    )
    leading = z / np.sqrt(shape)
    # The leading term is exact, so the error vanishes as the shape grows.
    powers = [
        (j, i) for j, top in enumerate(_GAMMA_DEGREES) for i in range(top + 1) if i + j * 2 > 1
    ]
    basis = np.stack([(leading / _LARGEST_Z) ** i / shape**j for j, i in powers], axis=1)
    rest = np.log(draw / shape) - leading
    fit = np.linalg.lstsq(basis * weight[:, None], rest * weight)[0]
    rows = [[0.0] * (top + 1) for top in _GAMMA_DEGREES]
    rows[0][1] = 1.0
    for (j, i), coefficient in zip(powers, fit, strict=True):
        rows[j][i] = float(coefficient / _LARGEST_Z**i)
    return rows


def _importance(z: np.ndarray) -> np.ndarray:
    """Favour a small CDF error, without letting the far tails go."""
    return np.exp(-(z**2) / 2) + 2e-3


if __name__ == "__main__":
    for row in _normal_coefficients(), *_gamma_coefficients():
        print(", ".join(f"{term:.12g}" for term in row))
