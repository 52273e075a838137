"""Find singular values by the cheapest route whose error bound meets the promised accuracy."""

import math
from functools import partial

from .._arrays.backend import Array, clip, has_float64, namespace
from .._arrays.blocks import block_entries, each_matrix, spans
from .._arrays.chunked import Chunked
from .._arrays.dtypes import storage_eps
from .._arrays.intake import check_finite
from .._arrays.scaling import largest_entry, ratio, safe_limit, unit_of
from .._arrays.sparse import stored_entries
from .._linalg.reduce import check_reducible, gram, gram_values, real_trace, svd_values, tall

_EPS64 = 2.0**-52
_SVD_IS_CHEAPER = 1024  # entries: below this, checking the bound costs more than an SVD


def tolerance(x: Array) -> float:
    """The relative accuracy that the metrics of x promise."""
    return 1e-9 if storage_eps(x) == _EPS64 else 1e-5


def scaled_singular_values(x: Array, name: str) -> tuple[Array, Array]:
    """(s, unit) of shapes (..., M) and (...): the singular values of x are s * unit."""
    xp, x = namespace(x), tall(x)
    check_reducible(x, name)
    *batch, rows, columns = x.shape
    if not batch:
        return _of_group(x, name)
    if isinstance(x, Chunked):
        parts = x.map_stacks(partial(scaled_singular_values, name=name))
        parts = parts or [_of_group(matrix, name) for matrix in each_matrix(x)]
    else:
        stack = xp.reshape(x, (-1, rows, columns))
        groups = spans(stack.shape[0], block_entries(x) // (rows * columns))
        # Large matrices go one by one, in 2-D: for any stack CuPy uses a slow Jacobi method.
        indices = (group if group.stop - group.start > 1 else group.start for group in groups)
        parts = [_of_group(stack[index, ...], name) for index in indices]
    values = xp.concat([xp.reshape(s, (-1, columns)) for s, _ in parts])
    units = xp.concat([xp.reshape(unit, (-1,)) for _, unit in parts])
    return xp.reshape(values, (*batch, columns)), xp.reshape(units, tuple(batch))


def _of_group(x: Array, name: str) -> tuple[Array, Array]:
    xp = namespace(x)
    if has_float64(x) and math.prod(x.shape) > _SVD_IS_CHEAPER:
        gram_matrix, unit = _scaled_gram(x, name)
        s = gram_values(gram_matrix)
        if bool(xp.all(gram_error_bound(s, x.shape[-2]) <= tolerance(x))):
            return s, unit
    else:
        unit = _checked_unit(x, name)
    return svd_values(x, unit[..., None, None]), unit


def _checked_unit(x: Array, name: str) -> Array:
    check_finite(x, name)
    return unit_of(largest_entry(stored_entries(x)))


def _scaled_gram(x: Array, name: str) -> tuple[Array, Array]:
    """The Gram matrix of x / unit, and unit.

    A moderate trace proves that x is finite and needs no scaling, which saves a pass over x.
    """
    xp = namespace(x)
    gram_matrix = gram(x)
    trace = real_trace(gram_matrix)
    limit = safe_limit(trace)
    if bool(xp.all((trace > 1 / limit) & (trace < limit))):
        return gram_matrix, xp.ones_like(trace)
    unit = _checked_unit(x, name)
    return gram(x, unit[..., None, None]), unit


def gram_error_bound(s: Array, rows: int) -> Array:
    """How far any metric can be off when s comes from a float64 Gram matrix.

    Rounding moves each squared value by up to `blur` s_1^2, so the small values suffer most.
    """
    xp, count = namespace(s), s.shape[-1]
    blur = _EPS64 / 2 * (math.sqrt(rows) + math.sqrt(count))
    s = ratio(s, s[..., :1])
    error = blur / clip(s, low=math.sqrt(blur))
    worst = error[..., -1]
    # An error moves the entropy by |ln p_i + H| < 20 times its share of the sum.
    entropy = ratio(20 * xp.sum(error, axis=-1), xp.sum(s, axis=-1))
    # The noise level rests on the lower half, and the law's density grows with the aspect ratio.
    bulk = xp.sqrt(xp.mean(s[..., count // 2 :] ** 2, axis=-1))
    noise = xp.where(s[..., 0] > 0, worst / bulk, 0.0) * max(1, math.sqrt(rows / count) / math.pi)
    return xp.maximum(entropy, noise)
