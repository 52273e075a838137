"""Take singular values from a float64 Gram matrix only as far as an error bound allows."""

import math
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from .._arrays.backend import Array, all_true, clip, namespace, sum_squares, to_host
from .._arrays.chunked import is_remote
from .._arrays.dtypes import cast, is_complex, storage_eps
from .._linalg.hidden import beyond_leading, trailing
from .._linalg.reduce import compact, gram_values, is_slender, real_trace, svd_values
from .._linalg.subspace import Floats

Need: TypeAlias = Literal["large", "sums", "fits"]
"""What must be accurate: the values over 1e-3 s_1; also sums over all; also the fits."""

_EPS64 = 2.0**-52
_TINY = 1e-300  # keeps 0 / 0 away, among values of order 1
_WORTH_MENDING = 96  # on the shorter side


def tolerance(eps: float) -> float:
    """The relative accuracy that the metrics promise, for a matrix stored with this spacing."""
    return 1e-9 if eps == _EPS64 else 1e-5


def accurate_values(x: Array, unit: Array | None, gram_matrix: Array, need: Need) -> Array:
    """The singular values of tall x / unit, or of a stack of them along one axis."""
    if need == "large":
        return gram_values(gram_matrix)
    bound = _Bound(x.shape[-2], x.shape[-1], storage_eps(x), need)
    can_mend = x.ndim == 2 and x.shape[1] >= _WORTH_MENDING
    can_mend = can_mend and not (is_complex(x) or is_slender(x) or is_remote(x))
    mended = partial(_mended, x, unit, gram_matrix, bound)
    if can_mend and not bound.holds(guess := _guessed(gram_matrix, bound.blur), 3 * bound.blur):
        if (s := mended(guess)) is not None:
            return s
        if guess[-1] < guess[len(guess) // 4] / 10:  # a steady decay, with no gap to find
            return svd_values(compact(x, unit))
    s = gram_values(gram_matrix)
    if all_true(is_good := bound.holds(s, bound.blur)):
        return s
    if x.ndim > 2 and not is_remote(x):
        return _with_failures_redone(x, unit, s, is_good)
    if can_mend and (s := mended(to_host(s), s)) is not None:
        return s
    return svd_values(compact(x, unit, gram_matrix))


class _Bound(NamedTuple):
    """What errors in the squared singular values do to the metrics of a tall matrix."""

    rows: int
    columns: int
    eps: float  # of the dtype that stores it
    need: Need

    @property
    def blur(self) -> float:
        """How far rounding can move an eigenvalue of the Gram matrix, over the largest."""
        return _EPS64 / 2 * (math.sqrt(self.rows) + math.sqrt(self.columns))

    def holds(self, s: Array, blur: Array) -> Array:
        """Whether the metrics are within tolerance when each square may be off by blur s_1^2."""
        xp, half = namespace(s), self.columns // 2
        s = s / (s[..., :1] + _TINY)
        error = blur / (xp.maximum(s, xp.zeros_like(s) + blur**0.5) + _TINY)
        # An error moves the entropy by |ln p_i + H| < 20 times its share of the sum.
        worst = 20 * xp.sum(error, axis=-1) / xp.sum(s, axis=-1)
        if self.need == "fits":
            # The noise level rests on the lower half, and the law is denser the taller x is.
            bulk = xp.sqrt(sum_squares(s[..., half:]) / (self.columns - half)) + _TINY
            density = max(1, math.sqrt(self.rows / self.columns) / math.pi)
            worst = xp.maximum(worst, xp.max(error[..., half:], axis=-1) / bulk * density)
            # A power law may end on a value far below the rest, unless that is rounding.
            later = s[..., 1:]
            is_apart = (100 * later < s[..., :-1]) & (later > min(self.eps, 2.0**-23))
            logs = xp.where(is_apart, 2 * error[..., 1:] / later, 0.0)
            worst = xp.maximum(worst, xp.sum(logs, axis=-1))
        return (worst <= tolerance(self.eps)) | (s[..., 0] == 0)


def _guessed(gram_matrix: Array, blur: float) -> Floats:
    """The rough course of the values, which only steers: a quarter of the pivots, continued."""
    xp, count = namespace(gram_matrix), gram_matrix.shape[0]
    side, shift = count // 4, 20 * blur * real_trace(gram_matrix) + _TINY
    identity = xp.eye(side, dtype=gram_matrix.dtype, device=gram_matrix.device)
    factor = xp.linalg.cholesky(gram_matrix[:side, :side] + shift * identity)
    pivots, known = np.sort(to_host(xp.linalg.diagonal(factor)))[::-1], 3 * side // 4
    # Of two stretches, the gentler: the other may hold a gap, or a few empty columns.
    marks = pivots[[side // 2, 5 * side // 8, known]]
    fall = np.max(marks[1:] / marks[:-1]) ** (np.arange(1, count - known + 1) / (side / 8))
    return np.append(pivots[:known], marks[-1] * fall)


def _mended(
    x: Array, unit: Array | None, gram_matrix: Array, bound: _Bound, guide: Floats, s: Array = None
) -> Array | None:
    """Accurate values by way of a gap in `guide`, if it has one and that is cheap.

    `s` are the Gram matrix's own values, where those are the guide.
    """
    count, blur = bound.columns, bound.blur
    values = np.maximum(guide / guide[0], math.sqrt(blur))
    gaps, ranks = values[:-1] / values[1:], np.arange(1, count)
    steps = np.ceil(10 / np.log(np.maximum(gaps, 1.01)))  # products that shrink a tilt by e^-20
    is_early = (2 * ranks <= count) & (steps * ranks <= 2 * count) & (gaps > 2)
    is_late = (3 * ranks > 2 * count) & (gaps > 100) & (s is not None)
    if not np.any(usable := (is_early | is_late) & (values[:-1] > 1e-5)):
        return None
    rank = int(ranks[usable][np.argmax(gaps[usable])])
    is_leading = np.arange(count) < rank
    if s is not None and not bound.holds(guide, blur * is_leading):  # even with an exact rest
        return None
    if is_early[rank - 1]:
        products = int(steps[rank - 1]) + 1
        s, error, rest_error = beyond_leading(x, unit, gram_matrix, rank, products, blur)
    else:
        above, under = ((values[rank - 1 : rank + 1] * guide[0]) ** 2).tolist()
        rest, rest_error = trailing(x, unit, gram_matrix, count - rank, 4 * under, above)
        s, error = namespace(s).concat([s[:rank], rest]), blur * guide[0] ** 2
    values = to_host(s)
    if rest_error <= (_EPS64 * values[0]) ** 2:  # as good as an SVD
        rest_error = 0.0
    elif not rest_error < (values[-1] / 100) ** 2:  # a value could cross the rounding floor
        return None
    blurs = np.where(is_leading, error, rest_error) / values[0] ** 2
    return s if bound.holds(values, blurs) else None


def _with_failures_redone(stack: Array, unit: Array | None, s: Array, is_good: Array) -> Array:
    xp = namespace(s)
    (failed,) = xp.nonzero(~is_good)
    unit = None if unit is None else xp.take(unit, failed, axis=0)
    redone = svd_values(compact(xp.take(stack, failed, axis=0), unit))
    places = clip(xp.cumulative_sum(cast(~is_good, failed.dtype)) - 1, low=0)
    return xp.where(is_good[:, None], s, xp.take(redone, places, axis=0))
