"""The update W - W_base of a layer, and how much of it could be the rounding of its two ends."""

import math
from dataclasses import dataclass, replace
from typing import Any

from .._arrays.backend import Array, Namespace, computing_on, like, namespace, placement, to_host
from .._arrays.blocks import row_spans
from .._arrays.dtypes import is_complex, storage_eps, wide_dtype, widen, working_dtype
from .._arrays.intake import check_finite
from .._arrays.scaling import largest_entry, safe_limit, unit_of
from .._spectral.ranks import hard_rank
from .._spectral.spectrum import Spectrum, spectrum_of
from .layers import Layer, Product, Weight, product_spectrum

# Rounding errs evenly within half a step, and a step is eps / 2 to eps of the value: the
# deviation is 0.14 to 0.29 eps of the value, and 0.21 on average.
_ERROR_PER_EPS = 0.25


@dataclass(frozen=True)
class Update:
    spectrum: Spectrum
    relative_norm: float  # |W - W_base|_F / |W_base|_F
    near_rounding: bool  # over a quarter of the values that `hard_rank` counts could be rounding


class Difference:
    """a - b, dressed as the part of an array that `spectrum` uses: rows are widened on demand."""

    ndim = 2

    def __init__(self, a: Array, b: Array) -> None:
        self.a, self.b = a, b
        self.shape, self.device = a.shape, a.device
        self.dtype = like(0, a, working_dtype(a)).dtype

    def __array_namespace__(self, api_version: str | None = None) -> Namespace:
        return namespace(self.a)

    @property
    def mT(self) -> "Difference":
        return Difference(self.a.mT, self.b.mT)

    def sides(self, index: Any) -> tuple[Array, Array]:
        a = widen(self.a[index])
        return a, _beside(widen(self.b[index]), a)

    def __getitem__(self, index: Any) -> Array:
        a, b = self.sides(index)
        return a - b


def _beside(x: Array, other: Array) -> Array:
    return x if placement(x) == placement(other) else like(to_host(x).copy(), other)


def update_of(layer: Layer, base: Layer | None) -> Update:
    """A LoRA product with no counterpart in the base is an update already."""
    if isinstance(layer, Weight) and isinstance(base, Weight):
        return _of_weights(layer.matrix(), base.matrix())
    if isinstance(layer, Product) and isinstance(base, Product):
        return _of_products(layer, base)
    return Update(layer.spectrum(), math.nan, False)


def _of_products(layer: Product, base: Product) -> Update:
    (u, v, eps), (u0, v0, eps0) = layer.factors(), base.factors()
    xp = namespace(u)
    with computing_on(u):
        u0, v0 = _beside(u0, u), _beside(v0, v)
        # In the first form, what two checkpoints of one adapter share cancels exactly.
        left, right = ([u - u0, u0], [v, v - v0]) if u.shape == u0.shape else ([u, -u0], [v, v0])
        values = product_spectrum(xp.concat(left, axis=1), xp.concat(right, axis=1), max(eps, eps0))
        return Update(values, _share(_norm(values), _norm(base.spectrum())), False)


def _of_weights(w: Array, base: Array) -> Update:
    if is_complex(w) != is_complex(base):
        raise ValueError("it is complex on one side only")
    difference, xp = Difference(w, base), namespace(w)
    with computing_on(w):
        sizes = _Sizes.of(difference)
        if not sizes.changed:
            zeros = xp.real(like([0.0] * min(w.shape), w, wide_dtype(w)))
            return Update(Spectrum.from_singular_values(zeros, tuple(w.shape)), 0.0, False)
        values = spectrum_of(difference, "it")
        norm = _norm(values)
        # The eps at which the spectrum's rounding floor is `sizes.rounding`.
        eps = sizes.rounding / norm / sum(2 / math.sqrt(side) for side in w.shape)
        values = replace(values, _eps=max(eps, values._eps))
        clear = int(xp.count_nonzero(values.singular_values > sizes.rounding))
    return Update(values, _share(norm, sizes.base), clear < 0.75 * int(hard_rank(values)))


@dataclass(frozen=True)
class _Sizes:
    changed: bool
    base: float  # |W_base|_F
    rounding: float  # the largest singular value that rounding both ends leaves in their difference

    @classmethod
    def of(cls, difference: Difference) -> "_Sizes":
        sizes = cls._in_unit(difference, 1.0)
        limit = safe_limit(like(0.0, difference.a, wide_dtype(difference.a)))
        if 1 / limit < sizes.rounding < limit:
            return sizes
        check_finite(difference.a, "it")
        check_finite(difference.b, "its base")
        sides = difference.a, difference.b
        return cls._in_unit(difference, max(float(unit_of(largest_entry(x))) for x in sides))

    @classmethod
    def _in_unit(cls, difference: Difference, unit: float) -> "_Sizes":
        """Independent errors have a norm near that of their largest row plus largest column."""
        xp = namespace(difference.a)
        eps = storage_eps(difference.a), storage_eps(difference.b)
        changed, base, largest_row, columns = False, 0.0, 0.0, 0.0
        for rows in row_spans(difference.a):
            a, b = difference.sides((..., rows, slice(None)))
            changed = changed or bool(xp.any(a != b))
            a, b = (xp.abs(x / unit) ** 2 if unit != 1 or is_complex(x) else x * x for x in (a, b))
            base += float(xp.sum(b))
            variance = a * (eps[0] / eps[1]) ** 2 + b
            largest_row = max(float(xp.max(xp.sum(variance, axis=1))), largest_row)
            columns = columns + xp.sum(variance, axis=0)
        spread = math.sqrt(largest_row) + math.sqrt(float(xp.max(columns)))
        return cls(changed, math.sqrt(base) * unit, _ERROR_PER_EPS * eps[1] * spread * unit)


def _norm(values: Spectrum) -> float:
    s = values._relative
    return float(values._absolute(namespace(s).linalg.vector_norm(s)))


def _share(part: float, whole: float) -> float:
    return part / whole if whole else math.nan
