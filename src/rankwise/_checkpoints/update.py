"""The update W - W_base of a layer, and how much of it could be the rounding of its two ends."""

import math
from dataclasses import dataclass, replace

from .._arrays.backend import Array, Namespace, computing_on, like, namespace
from .._arrays.blocks import row_spans
from .._arrays.difference import Difference, moved_beside
from .._arrays.dtypes import is_complex, is_floating, storage_eps, wide_dtype
from .._arrays.intake import check_finite
from .._arrays.scaling import largest_entry, safe_limit, unit_of
from .._spectral.ranks import hard_rank
from .._spectral.spectrum import Spectrum, spectrum_of
from .layers import Layer, Product, Weight, product_spectrum

# Rounding errs evenly within half a step, and a step is eps / 2 to eps of the value: the
# deviation is 0.14 to 0.29 eps of the value, and 0.21 on average.
_ERROR_PER_EPS = 0.25
_NARROW_EPS = (2.0**-7, 2.0**-10, 2.0**-23)  # bfloat16, float16, float32
_FAR_BELOW = 6  # the bulk of float16's rounding is a tenth of what bfloat16's is expected to be


@dataclass(frozen=True)
class Update:
    spectrum: Spectrum
    relative_norm: float  # |W - W_base|_F / |W_base|_F
    near_rounding: bool  # over a quarter of the values that `hard_rank` counts could be rounding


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
        u0, v0 = moved_beside(u0, u), moved_beside(v0, v)
        # In the first form, what two checkpoints of one adapter share cancels exactly.
        left, right = ([u - u0, u0], [v, v - v0]) if u.shape == u0.shape else ([u, -u0], [v, v0])
        values = product_spectrum(xp.concat(left, axis=1), xp.concat(right, axis=1), max(eps, eps0))
        return Update(values, _share(_norm(values), _norm(base.spectrum())), False)


def _of_weights(w: Array, base: Array) -> Update:
    if is_complex(w) != is_complex(base):
        raise ValueError("it is complex on one side only")
    difference, xp = Difference(w, base), namespace(w)
    with computing_on(w):
        ours, theirs, changed = _survey(difference)
        if not changed:
            zeros = xp.real(like([0.0] * min(w.shape), w, wide_dtype(w)))
            return Update(Spectrum.from_singular_values(zeros, tuple(w.shape)), 0.0, False)
        values = spectrum_of(difference, "it")
        s = values.singular_values
        fine, coarse = sorted((ours, theirs), key=lambda end: end.eps)
        # A wide copy that was trained on from the narrow one shares its rounding, which cancels.
        cancels = fine.eps < coarse.eps and _FAR_BELOW * _median(s) < coarse.typical_rounding()
        rounding = _largest_rounding([fine] if cancels else [fine, coarse])
        values = replace(values, _inherited_floor=rounding / float(s[0]))
        clear = int(xp.count_nonzero(s > rounding))
        relative_norm = _share(_norm(values), theirs.norm())
    return Update(values, relative_norm, clear < 0.75 * int(hard_rank(values)))


class _End:
    """What the rounding of W or W_base depends on, gathered block by block."""

    def __init__(self, x: Array, xp: Namespace, unit: float) -> None:
        self.xp, self.unit = xp, unit
        narrower = [eps for eps in _NARROW_EPS if eps > storage_eps(x) and is_floating(x)]
        self._formats = [*narrower, storage_eps(x)]
        self._rows: list[Array] = []
        self.columns: Array = 0.0  # the squared norms, over unit^2

    def add(self, block: Array) -> None:
        while len(self._formats) > 1 and not _is_exact(block, self.eps):
            del self._formats[0]
        is_plain = self.unit == 1 and not is_complex(block)
        squares = block * block if is_plain else self.xp.abs(block / self.unit) ** 2
        self._rows.append(self.xp.sum(squares, axis=1))
        self.columns = self.columns + self.xp.sum(squares, axis=0)

    @property
    def eps(self) -> float:
        """Of the narrowest format that holds the values: widening does not undo its rounding."""
        return self._formats[0]

    @property
    def rows(self) -> Array:
        return self.xp.concat(self._rows)

    def norm(self) -> float:
        return math.sqrt(float(self.xp.sum(self.columns))) * self.unit

    def typical_rounding(self) -> float:
        """About the median singular value of the errors. Loud rows and columns do not move it."""
        rows, columns = self.rows, self.columns
        entry = _median(rows) * _share(_median(columns), float(self.xp.sum(columns)))
        long_side = max(rows.shape[0], columns.shape[0])
        return _ERROR_PER_EPS * self.eps * math.sqrt(entry * long_side) * self.unit


def _is_exact(x: Array, eps: float) -> bool:
    """Whether x is its own leading part in Veltkamp's split, which rounds it to a spacing eps."""
    scaled = x * (eps / storage_eps(x) + 1)
    return bool(namespace(x).all(scaled - (scaled - x) == x))


def _survey(difference: Difference) -> tuple[_End, _End, bool]:
    """The two ends, and whether they differ."""
    ours, theirs, changed = _survey_in_unit(difference, 1.0)
    limit = safe_limit(like(0.0, difference.a, wide_dtype(difference.a)))
    if 1 / limit < _largest_rounding([ours, theirs]) < limit:
        return ours, theirs, changed
    check_finite(difference.a, "it")
    check_finite(difference.b, "its base")
    sides = difference.a, difference.b
    return _survey_in_unit(difference, max(float(unit_of(largest_entry(x))) for x in sides))


def _survey_in_unit(difference: Difference, unit: float) -> tuple[_End, _End, bool]:
    xp, changed = namespace(difference.a), False
    ours, theirs = _End(difference.a, xp, unit), _End(difference.b, xp, unit)
    for rows in row_spans(difference.a):
        a, b = difference.sides((..., rows, slice(None)))
        changed = changed or bool(xp.any(a != b))
        ours.add(a)
        theirs.add(b)
    return ours, theirs, changed


def _largest_rounding(ends: list[_End]) -> float:
    """Independent errors have a norm near that of their largest row plus largest column."""
    xp, unit, eps = ends[0].xp, ends[0].unit, max(end.eps for end in ends)
    rows = sum(end.rows * (end.eps / eps) ** 2 for end in ends)
    columns = sum(end.columns * (end.eps / eps) ** 2 for end in ends)
    spread = math.sqrt(float(xp.max(rows))) + math.sqrt(float(xp.max(columns)))
    return _ERROR_PER_EPS * eps * spread * unit


def _median(x: Array) -> float:
    return float(namespace(x).sort(x)[x.shape[0] // 2])


def _norm(values: Spectrum) -> float:
    s = values._relative
    return float(values._absolute(namespace(s).linalg.vector_norm(s)))


def _share(part: float, whole: float) -> float:
    return part / whole if whole else math.nan
