"""Find singular values by the cheapest route whose error bound meets the promised accuracy."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from .._arrays.backend import Array, all_true, clip, has_float64, namespace, sum_squares, to_host
from .._arrays.blocks import block_entries, each_matrix, map_matrices, spans
from .._arrays.chunked import Chunked
from .._arrays.dtypes import cast, is_complex, storage_eps
from .._arrays.intake import check_finite
from .._arrays.scaling import largest_entry, safe_limit, unit_of
from .._arrays.sparse import stored_entries
from .._linalg.hidden import after_leading, trailing
from .._linalg.reduce import (
    check_reducible,
    compact,
    gram,
    gram_values,
    is_slender,
    real_trace,
    svd_values,
    tall,
    total_squares,
)

_EPS64 = 2.0**-52
_SVD_IS_CHEAPER = 2**13  # entries: below this, the Gram matrix gains less than its checks cost
_WORTH_A_LOOK = 96  # on the shorter side: from here a failed attempt costs more than avoiding it


def tolerance(x: Array) -> float:
    """The relative accuracy that the metrics of x promise."""
    return 1e-9 if storage_eps(x) == _EPS64 else 1e-5


def scaled_singular_values(x: Array, name: str, large_only: bool = False) -> tuple[Array, Array]:
    """(s, unit) of shapes (..., M) and (...): the singular values of x are s * unit.

    With `large_only`, values under 1e-3 s_1 need not be accurate.
    """
    xp, x = namespace(x), tall(x)
    check_reducible(x, name)
    *batch, rows, columns = x.shape
    if not batch:
        return _of_group(x, name, large_only)
    of_group = partial(_of_group, name=name, large_only=large_only)
    if isinstance(x, Chunked):
        parts = x.map_stacks(partial(scaled_singular_values, name=name, large_only=large_only))
        parts = parts or [of_group(matrix) for matrix in each_matrix(x)]
    else:
        stack = xp.reshape(x, (-1, rows, columns))
        groups = spans(stack.shape[0], block_entries(x) // (rows * columns))
        # Large matrices go one by one, in 2-D: for any stack CuPy uses a slow Jacobi method.
        indices = [group if group.stop - group.start > 1 else group.start for group in groups]
        parts = map_matrices(of_group, stack, indices)
    values = xp.concat([xp.reshape(s, (-1, columns)) for s, _ in parts])
    units = xp.concat([xp.reshape(unit, (-1,)) for _, unit in parts])
    return xp.reshape(values, (*batch, columns)), xp.reshape(units, tuple(batch))


def _of_group(x: Array, name: str, large_only: bool) -> tuple[Array, Array]:
    """Of one tall matrix, or of a stack of them along one axis."""
    xp = namespace(x)
    if math.prod(x.shape) <= _SVD_IS_CHEAPER and not isinstance(x, Chunked):
        small, energy, unit = _in_range(x, name, compact, total_squares)
        s = svd_values(small, energy)
    elif has_float64(x):
        gram_matrix, energy, unit = _in_range(x, name, gram, real_trace)
        s = gram_values(gram_matrix) if large_only else _accurate_values(x, unit, gram_matrix)
    else:
        small, energy, unit = _in_range(x, name, compact, total_squares, always_scale=True)
        s = svd_values(small, energy)
    return s, xp.ones_like(energy) if unit is None else unit[..., 0, 0]


def _in_range(
    x: Array,
    name: str,
    reduce: Callable[[Array, Array | None], Array],
    energy_of: Callable[[Array], Array],
    always_scale: bool = False,
) -> tuple[Array, Array, Array | None]:
    """The reduction of x / unit, its energy, and the unit, if x needs one.

    A moderate energy proves that x is finite and needs no scaling, which saves a pass over x.
    """
    if not always_scale:
        reduced = reduce(x, None)
        energy = energy_of(reduced)
        limit = safe_limit(energy)
        if all_true((energy > 1 / limit) & (energy < limit)):
            return reduced, energy, None
    check_finite(x, name)
    unit = unit_of(largest_entry(stored_entries(x)))[..., None, None]
    reduced = reduce(x, unit)
    return reduced, energy_of(reduced), unit


def _accurate_values(x: Array, unit: Array | None, gram_matrix: Array) -> Array:
    """The roots of the Gram matrix's eigenvalues, or better values where those will not do."""
    rows, columns = x.shape[-2:]
    blur = _EPS64 / 2 * (math.sqrt(rows) + math.sqrt(columns))  # of each square, over s_1^2
    can_split = x.ndim == 2 and columns >= _WORTH_A_LOOK
    can_split = can_split and not (is_complex(x) or is_slender(x) or isinstance(x, Chunked))
    if not (can_split and _decays_steeply(x, gram_matrix, blur)):
        s = gram_values(gram_matrix)
        is_good = _metric_error(s, blur, rows) <= tolerance(x)
        if all_true(is_good):
            return s
        if x.ndim > 2 and not isinstance(x, Chunked):
            return _with_failures_redone(x, unit, s, is_good)
        if can_split and (mended := _mended(x, unit, gram_matrix, s, blur)) is not None:
            return mended
    return svd_values(compact(x, unit, gram_matrix))


def _with_failures_redone(stack: Array, unit: Array | None, s: Array, is_good: Array) -> Array:
    xp = namespace(s)
    (failed,) = xp.nonzero(~is_good)
    unit = None if unit is None else xp.take(unit, failed, axis=0)
    redone = svd_values(compact(xp.take(stack, failed, axis=0), unit))
    places = clip(xp.cumulative_sum(cast(~is_good, failed.dtype)) - 1, low=0)
    return xp.where(is_good[:, None], s, xp.take(redone, places, axis=0))


def _decays_steeply(x: Array, gram_matrix: Array, blur: float) -> bool:
    """A guess that the values fall steadily out of the Gram matrix's reach. Either answer is safe.

    The Cholesky pivots of its first quarter fall as the leading values do.
    """
    xp, (rows, columns), side = namespace(x), x.shape, x.shape[1] // 4
    shift = 100 * blur * real_trace(gram_matrix) + 1e-300
    corner = gram_matrix[:side, :side] + shift * xp.eye(side, dtype=shift.dtype, device=x.device)
    pivots = xp.linalg.diagonal(xp.linalg.cholesky(corner)) / xp.sqrt(shift)
    pivots = np.sort(to_host(pivots))[::-1]
    early, late = pivots[side // 2], pivots[-side // 4]
    if late < 2 or early < 1.5 * late:  # a low rank, or a gentle fall
        return False
    guess = (late / early) ** (np.arange(columns) / (side / 4))
    return bool(_metric_error(guess, blur, rows) > 10 * tolerance(x))


def _mended(x: Array, unit: Array | None, gram_matrix: Array, s: Array, blur: float) -> Array:
    """s with accurate values beyond a gap, or None if that fails or would be costly."""
    xp, (rows, columns), values = namespace(s), x.shape, to_host(s)
    top = float(values[0])
    values = np.maximum(values / top, math.sqrt(blur))
    gaps, ranks = values[:-1] / values[1:], np.arange(1, columns)
    steps = np.ceil(10 / np.log(np.maximum(gaps, 1.01)))  # products that shrink a tilt by e^-20
    is_early = (2 * ranks <= columns) & (steps * ranks <= 2 * columns) & (gaps > 2)
    is_late = (2 * ranks > columns) & (gaps > 100)
    if not len(found := ranks[(is_early | is_late) & (values[:-1] > 1e-5)]):
        return None
    rank = int(found[-1])
    if is_early[rank - 1]:
        rest, rest_blur = after_leading(x, unit, gram_matrix, rank, int(steps[rank - 1]) + 1, blur)
    else:
        shift, above = 4 * float(values[rank] * top) ** 2, float(values[rank - 1] * top) ** 2
        rest, rest_blur = trailing(x, unit, gram_matrix, columns - rank, shift, above)
    s, rest_blur = xp.concat([s[:rank], rest]), rest_blur / top**2
    if rest_blur <= _EPS64**2:  # as good as an SVD
        rest_blur = 0.0
    elif not rest_blur < (1e-2 * float(rest[-1]) / top) ** 2:  # it could cross the rounding floor
        return None
    blurs = np.where(np.arange(columns) < rank, blur, rest_blur)
    return s if _metric_error(to_host(s), blurs, rows) <= tolerance(x) else None


def _metric_error(s: Array, blur: Array, rows: int) -> Array:
    """How far any metric can be off when each squared value may be, by `blur` s_1^2.

    The small values suffer most.
    """
    xp, count = namespace(s), s.shape[-1]
    s = s / (s[..., :1] + 1e-300)
    error = blur / (xp.maximum(s, xp.zeros_like(s) + blur**0.5) + 1e-300)
    # An error moves the entropy by |ln p_i + H| < 20 times its share of the sum.
    entropy = 20 * xp.sum(error, axis=-1) / xp.sum(s, axis=-1)
    # The noise level rests on the lower half, and the law's density grows with the aspect ratio.
    lower = s[..., count // 2 :]
    bulk = xp.sqrt(sum_squares(lower) / lower.shape[-1]) + 1e-300
    noise = xp.max(error[..., count // 2 :], axis=-1) / bulk
    worst = xp.maximum(entropy, noise * max(1, math.sqrt(rows / count) / math.pi))
    return xp.where(s[..., 0] > 0, worst, 0.0)
