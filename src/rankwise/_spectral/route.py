"""Find the singular values of a matrix or a stack, at any scale, by the cheapest route."""

import math
from collections.abc import Callable
from functools import partial

from .._arrays.backend import Array, has_float64, namespace
from .._arrays.blocks import block_entries, each_matrix, map_matrices, sharing_rows, spans
from .._arrays.chunked import is_remote
from .._arrays.intake import check_finite
from .._arrays.scaling import is_moderate, largest_entry, unit_of
from .._arrays.sparse import stored_entries
from .._linalg.reduce import (
    check_reducible,
    compact,
    gram,
    real_trace,
    svd_values,
    tall,
    total_squares,
)
from .accuracy import Need, accurate_values

# Entries, for values alone: below this the Gram matrix gains less than its checks cost.
_SVD_IS_CHEAPER = 2**13


def scaled_singular_values(x: Array, name: str, need: Need) -> tuple[Array, Array]:
    """(s, unit) of shapes (..., M) and (...): the singular values of x are s * unit."""
    xp, x = namespace(x), tall(x)
    check_reducible(x, name)
    *batch, rows, columns = x.shape
    if not batch:
        with sharing_rows(x):
            return _of_group(x, name, need)
    of_group = partial(_of_group, name=name, need=need)
    if is_remote(x):
        parts = x.map_stacks(partial(scaled_singular_values, name=name, need=need))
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


def _of_group(x: Array, name: str, need: Need) -> tuple[Array, Array]:
    """Of one tall matrix, or of a stack of them along one axis."""
    if has_float64(x) and (math.prod(x.shape) > _SVD_IS_CHEAPER or is_remote(x)):
        gram_matrix, energy, unit = _in_range(x, name, gram, real_trace)
        s = accurate_values(x, unit, gram_matrix, need)
    else:
        small, energy, unit = _in_range(x, name, compact, total_squares)
        s = svd_values(small, energy)
    return s, 1 + 0 * energy if unit is None else unit[..., 0, 0]


def _in_range(
    x: Array,
    name: str,
    reduction: Callable[[Array, Array | None], Array],
    energy_of: Callable[[Array], Array],
) -> tuple[Array, Array, Array | None]:
    """The reduction of x / unit, its energy, and the unit, if x needs one.

    A moderate energy proves that x is finite and needs no scaling, which saves a pass over x.
    """
    reduced = reduction(x, None)
    if is_moderate(energy := energy_of(reduced)):
        return reduced, energy, None
    check_finite(x, name)
    unit = unit_of(largest_entry(stored_entries(x)))[..., None, None]
    reduced = reduction(x, unit)
    return reduced, energy_of(reduced), unit
