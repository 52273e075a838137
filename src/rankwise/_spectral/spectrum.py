"""The singular values of a matrix, computed once and shared by every metric."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .._arrays.backend import Array, as_result, clip, computing_on, namespace, sum_squares
from .._arrays.dtypes import eps_of, is_complex, promote, storage_eps, widen
from .._arrays.host import Exported, exported, through_numpy
from .._arrays.intake import as_array, as_count, as_matrices, check_factors, check_finite
from .._arrays.scaling import is_moderate, largest_entry, ratio, rounding_floor, unit_of
from .._linalg.reduce import svd_values, total_squares, triangle
from .accuracy import Need
from .display import describe
from .route import scaled_singular_values


@dataclass(frozen=True, eq=False, repr=False)
class Spectrum(Exported):
    """The singular values of a matrix, or of each matrix in a stack.

    Get one from `spectrum`, `Spectrum.from_factors` or `Spectrum.from_singular_values`, and pass
    it to any metric in place of the matrix. `shape` is the shape of the matrix, (..., m, n).
    """

    shape: tuple[int, ...]
    _scaled: Array  # singular values / _unit, which cannot overflow
    _unit: Array
    _eps: float  # of the dtype that the matrix was stored in
    _complex: bool
    _inherited_floor: float = 0.0  # over s_1: the rounding of what the matrix was computed from

    @property
    def singular_values(self) -> Array:
        """s_1 >= ... >= s_M, with shape (..., M) and M = min(m, n)."""
        with computing_on(self._scaled):
            return exported(self._scaled * self._unit[..., None], self._export)

    @property
    def eigenvalues(self) -> Array:
        """s_i^2 / max(m, n), descending: the eigenvalues of the correlation matrix."""
        with computing_on(self._scaled):
            roots = self._scaled / math.sqrt(self._long_side) * self._unit[..., None]
            return exported(roots**2, self._export)

    @staticmethod
    @through_numpy
    def from_factors(u: Array, v: Array, /) -> "Spectrum":
        """The spectrum of u v^T, for u of shape (..., m, r) and v of shape (..., n, r).

        The product is never formed: the work is (m + n) r^2.
        """
        u, v = as_matrices(u, "u", min_columns=0), as_matrices(v, "v", min_columns=0)
        check_factors(u, v)
        shape = (*u.shape[:-1], v.shape[-2])
        with computing_on(u):
            scaled, unit = _product_values(u, v)
            padded = _pad(scaled, min(shape[-2:]))
        eps = max(storage_eps(u), storage_eps(v))
        return Spectrum(shape, padded, unit, eps, is_complex(u) or is_complex(v))

    @staticmethod
    @through_numpy
    def from_singular_values(s: Array, /, shape: tuple[int, ...]) -> "Spectrum":
        """The spectrum of a real (m, n) matrix from all min(m, n) of its singular values.

        They may come in any order, and as a stack of shape (..., min(m, n)).
        """
        s = as_array(s, "s")
        if not isinstance(shape, (tuple, list)) or len(shape) < 2:
            raise TypeError(f"shape must be a pair (m, n), got {shape!r}")
        *batch, m, n = (as_count(side, "shape", least=1) for side in shape)
        expected = (*(batch or s.shape[:-1]), min(m, n))
        if tuple(s.shape) != expected or 0 in expected:
            raise ValueError(
                f"s must hold every singular value of a matrix of shape {tuple(shape)}: "
                f"expected shape {expected}, got {tuple(s.shape)}"
            )
        if is_complex(s):
            raise TypeError("s must be real: singular values are never complex")
        xp = namespace(s)
        with computing_on(s):
            check_finite(s, "s")
            descending = xp.flip(xp.sort(widen(s), axis=-1), axis=-1)
            if bool(xp.any(descending < 0)):
                raise ValueError("s must not be negative")
            unit = xp.ones_like(descending[..., 0])
        return Spectrum((*expected[:-1], m, n), descending, unit, storage_eps(s), False)

    def __repr__(self) -> str:
        return describe(self, {"shape": self.shape, "singular_values": self.singular_values})

    @property
    def _long_side(self) -> int:
        return max(self.shape[-2:])

    @cached_property
    def _relative(self) -> Array:
        """s_i / s_1, and all zeros for a zero matrix. Metrics of these are free of scale."""
        top = self._scaled[..., :1]
        unit = unit_of(top)
        return ratio(self._scaled / unit, top / unit)

    def _absolute(self, relative: Array) -> Array:
        """A multiple of s_1, in the units of the matrix."""
        return as_result(relative * self._scaled[..., 0] * self._unit)

    @cached_property
    def _floor(self) -> Array:
        """The rounding floor relative to s_1, with shape (..., 1)."""
        xp = namespace(self._scaled)
        frobenius = xp.sqrt(sum_squares(self._relative))
        floor = rounding_floor(frobenius, self.shape[-2:], self._eps, eps_of(self._scaled))
        floor = xp.reshape(floor, (*self.shape[:-2], 1))
        return clip(floor, low=self._inherited_floor) if self._inherited_floor else floor


@through_numpy
def spectrum(w: Any, /) -> Spectrum:
    """The `Spectrum` of a matrix, or of each matrix in an array of shape (..., m, n).

    >>> spectrum([[3, 0], [0, 4]]).singular_values
    array([4., 3.])
    """
    return as_spectrum(w)


def as_spectrum(w: Any, need: Need = "fits") -> Spectrum:
    if isinstance(w, Spectrum):
        return w
    return spectrum_of(as_matrices(w, "w", sparse=True, dask=True), "w", need)


def spectrum_of(x: Array, name: str, need: Need = "fits") -> Spectrum:
    with computing_on(x):
        scaled, unit = scaled_singular_values(x, name, need)
    return Spectrum(tuple(x.shape), scaled, unit, storage_eps(x), is_complex(x))


def _product_values(u: Array, v: Array) -> tuple[Array, Array]:
    """(s, unit): the leading singular values of u v^T = Q_u (R_u R_v^T) Q_v^T are s * unit."""
    xp = namespace(u)
    if u.shape[-1] == 0:  # no pairs: the same product as one pair of zeros
        u, v = (xp.zeros((*a.shape[:-1], 1), dtype=a.dtype, device=a.device) for a in (u, v))
    left, right = triangle(u), triangle(v)
    core = _core(left, right)
    energies = [total_squares(part) for part in (left, right, core)]
    if is_moderate(xp.stack(energies)):
        return svd_values(core, energies[-1]), xp.ones_like(energies[-1])
    check_finite(u, "u")
    check_finite(v, "v")
    u_peak, v_peak = (largest_entry(side, axis=-2)[..., None, :] for side in (u, v))
    u_unit, v_unit = unit_of(u_peak), unit_of(v_peak)
    # Square roots keep each pair's weight in range, however u and v share it.
    weight = xp.where((u_peak > 0) & (v_peak > 0), xp.sqrt(u_unit) * xp.sqrt(v_unit), 0.0)
    root = xp.sqrt(unit_of(xp.max(weight, axis=(-2, -1), keepdims=True) ** 2))
    left, right = triangle(u, u_unit) * (weight / root), triangle(v, v_unit) * (weight / root)
    return xp.linalg.svdvals(_core(left, right)), root[..., 0, 0] ** 2


def _core(left: Array, right: Array) -> Array:
    left, right = promote(left, right)
    return left @ right.mT


def _pad(s: Array, count: int) -> Array:
    xp = namespace(s)
    zeros = xp.zeros((*s.shape[:-1], count - s.shape[-1]), dtype=s.dtype, device=s.device)
    return xp.concat([s, zeros], axis=-1)
