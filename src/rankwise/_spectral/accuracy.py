"""Take singular values from a float64 Gram matrix only as far as an error bound allows."""

import math

import numpy as np

from .._arrays.backend import Array, all_true, clip, namespace, sum_squares, to_host
from .._arrays.chunked import is_remote
from .._arrays.dtypes import cast, is_complex, storage_eps
from .._linalg.hidden import beyond_leading, trailing
from .._linalg.reduce import compact, gram_values, is_slender, real_trace, svd_values
from .._linalg.subspace import Floats

_EPS64 = 2.0**-52
_TINY = 1e-300  # keeps 0 / 0 away, among values of order 1
_WORTH_MENDING = 96  # on the shorter side


def tolerance(eps: float) -> float:
    """The relative accuracy that the metrics promise, for a matrix stored with this spacing."""
    return 1e-9 if eps == _EPS64 else 1e-5


def accurate_values(x: Array, unit: Array | None, gram_matrix: Array) -> Array:
    """The singular values of tall x / unit, or of a stack of them along one axis."""
    can_mend = x.ndim == 2 and x.shape[1] >= _WORTH_MENDING
    can_mend = can_mend and not (is_complex(x) or is_slender(x) or is_remote(x))
    if can_mend and not _suffices(x, guess := _guessed_values(x, gram_matrix), _blur(x) / 10):
        if (mended := _mended(x, unit, gram_matrix, guess)) is not None:
            return mended
        if guess[-1] < guess[len(guess) // 4] / 10:  # a steady decay, with no gap to find
            return svd_values(compact(x, unit))
    s = gram_values(gram_matrix)
    if all_true(is_good := _suffices(x, s, _blur(x))):
        return s
    if x.ndim > 2 and not is_remote(x):
        return _with_failures_redone(x, unit, s, is_good)
    if can_mend and (mended := _mended(x, unit, gram_matrix, to_host(s), s)) is not None:
        return mended
    return svd_values(compact(x, unit, gram_matrix))


def _blur(x: Array) -> float:
    """How far rounding can move an eigenvalue of the Gram matrix, over the largest."""
    return _EPS64 / 2 * (math.sqrt(x.shape[-2]) + math.sqrt(x.shape[-1]))


def _suffices(x: Array, s: Array, blur: Array) -> Array:
    """Whether every metric is within tolerance when each square may be off by `blur` s_1^2."""
    xp, count = namespace(s), s.shape[-1]
    s = s / (s[..., :1] + _TINY)
    error = blur / (xp.maximum(s, xp.zeros_like(s) + blur**0.5) + _TINY)
    # An error moves the entropy by |ln p_i + H| < 20 times its share of the sum.
    entropy = 20 * xp.sum(error, axis=-1) / xp.sum(s, axis=-1)
    # The noise level rests on the lower half, and the law's density grows with the aspect ratio.
    bulk = xp.sqrt(sum_squares(s[..., count // 2 :]) / (count - count // 2)) + _TINY
    density = max(1, math.sqrt(x.shape[-2] / count) / math.pi)
    noise = xp.max(error[..., count // 2 :], axis=-1) / bulk * density
    # A power law may end on a value far below the rest, unless that is rounding.
    is_apart = (100 * s[..., 1:] < s[..., :-1]) & (s[..., 1:] > min(storage_eps(x), 2.0**-23))
    tail = xp.sum(xp.where(is_apart, error[..., 1:] / s[..., 1:], 0.0), axis=-1)
    worst = xp.maximum(xp.maximum(entropy, noise), 2 * tail)
    return (worst <= tolerance(storage_eps(x))) | (s[..., 0] == 0)


def _guessed_values(x: Array, gram_matrix: Array) -> Floats:
    """Their rough course, which only steers: Cholesky's pivots in the first quarter, continued."""
    xp, side = namespace(x), x.shape[1] // 4
    shift = 100 * _blur(x) * real_trace(gram_matrix) + _TINY
    corner = gram_matrix[:side, :side] + shift * xp.eye(side, dtype=shift.dtype, device=x.device)
    pivots = np.sort(to_host(xp.linalg.diagonal(xp.linalg.cholesky(corner))))[::-1]
    # Of two stretches, the gentler: the other may hold a gap, or a few empty columns.
    marks, step = pivots[[side // 2, 5 * side // 8, 3 * side // 4]], side / 8
    fall = np.max(marks[1:] / marks[:-1]) ** (np.arange(1, x.shape[1] - 3 * side // 4 + 1) / step)
    return np.append(pivots[: 3 * side // 4], marks[-1] * fall)


def _mended(
    x: Array, unit: Array | None, gram_matrix: Array, guide: Floats, s: Array | None = None
) -> Array | None:
    """Accurate values by way of a gap in `guide`, if it has one and that is cheap.

    `s` are the Gram matrix's own values, where those are the guide.
    """
    count, blur = len(guide), _blur(x)
    values = np.maximum(guide / guide[0], math.sqrt(blur))
    gaps, ranks = values[:-1] / values[1:], np.arange(1, count)
    steps = np.ceil(10 / np.log(np.maximum(gaps, 1.01)))  # products that shrink a tilt by e^-20
    is_early = (2 * ranks <= count) & (steps * ranks <= 2 * count) & (gaps > 2)
    is_late = (3 * ranks > 2 * count) & (gaps > 100) & (s is not None)
    if not np.any(usable := (is_early | is_late) & (values[:-1] > 1e-5)):
        return None
    rank = int(ranks[usable][np.argmax(gaps[usable])])
    is_leading = np.arange(count) < rank
    if s is not None and not _suffices(x, guide, blur * is_leading):  # even if the rest were exact
        return None
    if s is None or is_early[rank - 1]:
        products = int(steps[rank - 1]) + 1
        s, error, rest_error = beyond_leading(x, unit, gram_matrix, rank, products, blur)
    else:
        above, under = (values[rank - 1 : rank + 1] * guide[0]) ** 2
        rest, rest_error = trailing(
            x, unit, gram_matrix, count - rank, float(4 * under), float(above)
        )
        s, error = namespace(s).concat([s[:rank], rest]), blur * guide[0] ** 2
    values = to_host(s)
    if rest_error <= (_EPS64 * values[0]) ** 2:  # as good as an SVD
        rest_error = 0.0
    elif not rest_error < (values[-1] / 100) ** 2:  # a value could cross the rounding floor
        return None
    blurs = np.where(is_leading, error, rest_error) / values[0] ** 2
    return s if _suffices(x, values, blurs) else None


def _with_failures_redone(stack: Array, unit: Array | None, s: Array, is_good: Array) -> Array:
    xp = namespace(s)
    (failed,) = xp.nonzero(~is_good)
    unit = None if unit is None else xp.take(unit, failed, axis=0)
    redone = svd_values(compact(xp.take(stack, failed, axis=0), unit))
    places = clip(xp.cumulative_sum(cast(~is_good, failed.dtype)) - 1, low=0)
    return xp.where(is_good[:, None], s, xp.take(redone, places, axis=0))
