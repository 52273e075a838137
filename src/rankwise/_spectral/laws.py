"""What the spectrum of pure noise looks like: its bulk, and how far its largest value strays."""

import math
from functools import lru_cache
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays.backend import Array, clip, namespace

MIN_ALPHA, MAX_ALPHA = 1e-15, 0.999

# Tracy-Widom quantiles as polynomials in the normal quantile of the same probability, within
# 0.003 from MIN_ALPHA to MAX_ALPHA. Fitted to the laws' Fredholm determinants (see the tests).
_TRACY_WIDOM_REAL = (2.06504e-6, -1.33759e-5, -3.45637e-4, 2.77387e-3, 0.0635626, 1.25733, -1.26931)
_TRACY_WIDOM_COMPLEX = (
    5.30557e-7, -1.86752e-6, -1.38179e-4, 1.02346e-3, 0.034343, 0.897607, -1.80507,
)  # fmt: skip


def bulk_edges(aspect: float) -> tuple[float, float]:
    """The support of the Marchenko-Pastur law of unit variance, for aspect = M / N <= 1."""
    return (1 - math.sqrt(aspect)) ** 2, (1 + math.sqrt(aspect)) ** 2


def bulk_cdf(e: Array, aspect: float) -> Array:
    """The Marchenko-Pastur distribution function of unit variance, in closed form."""
    xp, root = namespace(e), math.sqrt(aspect)
    lower, upper = bulk_edges(aspect)
    e = clip(e, lower, upper)
    angle = 2 * xp.atan2(xp.sqrt(e - lower), xp.sqrt(upper - e))  # e = 1 + aspect - 2 root cos
    sine, cosine = root * xp.sin(angle), root * xp.cos(angle)
    return (sine + aspect * angle - (1 - aspect) * xp.atan2(sine, 1 - cosine)) / (math.pi * aspect)


@lru_cache(maxsize=256)
def bulk_median(aspect: float) -> float:
    grid = np.linspace(*bulk_edges(aspect), 1025)
    return float(np.interp(0.5, bulk_cdf(grid, aspect), grid))


def tracy_widom_quantile(alpha: float, is_complex: bool) -> float:
    """The value that the Tracy-Widom law exceeds with probability alpha."""
    coefficients = _TRACY_WIDOM_COMPLEX if is_complex else _TRACY_WIDOM_REAL
    return float(np.polyval(coefficients, -NormalDist().inv_cdf(alpha)))


def edge_law(m: Any, n: Any) -> tuple[Any, Any]:
    """The centre and scale of s_1^2 for unit noise, after Johnstone (2001)."""
    a, b = np.sqrt(m), np.sqrt(n)
    return (a + b) ** 2, (a + b) * np.cbrt(1 / a + 1 / b)


@lru_cache(maxsize=32)
def noise_edges(m: int, n: int, alpha: float, is_complex: bool) -> NDArray[Any]:
    """For each k < min(m, n), the s_1^2 that (m - k, n - k) unit noise tops with chance alpha."""
    removed = np.arange(min(m, n)) + (0.0 if is_complex else 0.5)  # the half is Ma's (2012)
    centre, scale = edge_law(m - removed, n - removed)
    return centre + tracy_widom_quantile(alpha, is_complex) * scale
