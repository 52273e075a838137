"""The squared error of a fit u v^T to a `Matrix`: in all, and by row and column."""

import math
import operator
from functools import partial

from .._arrays.backend import Array, clip, is_row_major, namespace
from .._arrays.blocks import fold_rows
from .._arrays.dtypes import cast, wide_dtype, widen
from .._arrays.sparse import is_compressed, stored_entries
from .matrix import Matrix, in_unit, row_squares

_Errors = tuple[list[Array], Array]  # of the rows, block by block, and of the columns

_LONG_LINE = 4096  # entries
_CLOSE_FIT = 1e-4  # share of the energy under which float32 rounding would show in the error


def squared_error(matrix: Matrix, u: Array, v: Array, about: float = math.inf) -> float:
    """|x / unit - u v^T|_F^2, which may be known to be `about` this much."""
    if is_compressed(matrix.x):
        return float(namespace(u).sum(_expanded(matrix, widen(u), widen(v))))
    if not _goes_by_rows(matrix):
        return squared_error(matrix.T, v, u, about)
    least = _CLOSE_FIT * matrix.energy
    for dtype in dict.fromkeys([matrix.dtype if about > least else wide_dtype(u), wide_dtype(u)]):
        work = partial(_total_of_block, transposed=cast(v, dtype).mT, root=matrix.root)
        if (total := float(fold_rows(matrix.x, work, operator.add, u))) > least:
            break
    return total


def line_errors(matrix: Matrix, u: Array, v: Array) -> tuple[Array, Array]:
    """The squared norm of each row of x / unit - u v^T, and of each column, in wide precision."""
    if is_compressed(matrix.x):
        u, v = widen(u), widen(v)
        return _expanded(matrix, u, v), _expanded(matrix.T, v, u)
    if not _goes_by_rows(matrix):
        return line_errors(matrix.T, v, u)[::-1]
    xp = namespace(u)
    for dtype in dict.fromkeys([matrix.dtype, wide_dtype(u)]):
        work = partial(_of_block, transposed=cast(v, dtype).mT, root=matrix.root)
        rows, columns = fold_rows(matrix.x, work, _joined, u)
        if float(xp.sum(columns)) > _CLOSE_FIT * matrix.energy:
            break
    return xp.concat(rows), columns


def _goes_by_rows(matrix: Matrix) -> bool:
    """Blocks follow the memory, unless each would read a long factor for a few lines."""
    m, n = matrix.shape
    return m > n if max(m, n) > max(_LONG_LINE, 4 * min(m, n)) else is_row_major(matrix.x)


def _residual(block: Array, u: Array, transposed: Array, root: float) -> Array:
    residual = in_unit(block, root, transposed.dtype)
    residual -= cast(u, transposed.dtype) @ transposed
    return residual


def _total_of_block(block: Array, u: Array, transposed: Array, root: float) -> Array:
    return namespace(block).sum(row_squares(_residual(block, u, transposed, root)))


def _of_block(block: Array, u: Array, transposed: Array, root: float) -> _Errors:
    xp, squares = namespace(block), _residual(block, u, transposed, root)
    rows = row_squares(squares)
    squares *= squares
    return [rows], widen(xp.sum(squares, axis=0))


def _joined(first: _Errors, second: _Errors) -> _Errors:
    first[0].extend(second[0])
    return first[0], first[1] + second[1]


def _expanded(matrix: Matrix, u: Array, v: Array) -> Array:
    """The residual of a sparse matrix is dense, so the square of each row is multiplied out."""
    xp, x = namespace(u), matrix.x
    squares = x.with_values(in_unit(stored_entries(x), matrix.root, u.dtype) ** 2)
    rows = squares @ xp.ones((v.shape[0], 1), dtype=v.dtype, device=v.device)
    errors = rows[:, 0] + xp.sum(u * (u @ (v.mT @ v) - 2 * matrix.times(v)), axis=1)
    return clip(errors, low=0.0)
