"""Reduce a tall matrix to a small square one with the same singular values or their squares.

Each block of rows is widened on its own, so no widened copy of the matrix ever exists.
"""

import operator
from functools import partial

from numpy.linalg import LinAlgError

from .._arrays.backend import Array, clip, namespace, placement, triangular_factor
from .._arrays.blocks import fold_rows
from .._arrays.chunked import Chunked
from .._arrays.dtypes import is_complex, widen
from .._arrays.sparse import Sparse, stored_entries

# Blocks much flatter than this spend their time adding up results.
_ROWS_PER_COLUMN = 8
_ENOUGH_ROWS = 4096
_LARGEST_BLOCK = 2**26  # entries
_ONE_PASS_SIDE = 4096

# Of a sparse or Dask matrix. Its square is dense and local: 2 GiB here, and LAPACK copies it.
MAX_SHORT_SIDE = 16384


def tall(x: Array) -> Array:
    """x or its transpose, whichever has at least as many rows as columns."""
    return x if x.shape[-2] >= x.shape[-1] else x.mT


def is_reducible(x: Array) -> bool:
    return not isinstance(x, (Sparse, Chunked)) or min(x.shape[-2:]) <= MAX_SHORT_SIDE


def prefers_one_pass(x: Array) -> bool:
    """Whether reading x is so slow that one pass for its Gram matrix beats many cheap ones."""
    return isinstance(x, Chunked) and min(x.shape[-2:]) <= _ONE_PASS_SIDE


def check_reducible(x: Array, name: str) -> None:
    if not is_reducible(x):
        side = min(x.shape[-2:])
        raise ValueError(
            f"the full spectrum of {name} needs a dense {side} x {side} matrix of "
            f"{8 * side**2 / 2**30:,.0f} GiB in memory; the limit on the shorter side is "
            f"{MAX_SHORT_SIDE}. stable_rank, signal_rank, factorize(x, rank=k) and "
            "rank_path(x, max_rank=k) need only the leading values, for k up to 1600"
        )


def _wide(block: Array, unit: Array | None) -> Array:
    return widen(block) if unit is None else widen(block) / unit


def gram(x: Array, unit: Array | None = None) -> Array:
    """y^H y for y = x / unit."""
    if isinstance(x, Sparse):
        y = x.with_values(_wide(stored_entries(x), unit)).compressed
        return (y.conj().T @ y).toarray()
    return fold_rows(x, partial(_block_gram, unit=unit), operator.iadd, min_rows=_ENOUGH_ROWS)


def _block_gram(block: Array, unit: Array | None) -> Array:
    y = _wide(block, unit)
    # With both operands on one buffer, NumPy computes only half of the product.
    return (namespace(y).conj(y) if is_complex(y) else y).mT @ y


def triangle(x: Array, unit: Array | None = None) -> Array:
    """R of x / unit = QR."""
    columns = x.shape[-1]
    min_rows = max(min(_ROWS_PER_COLUMN * columns, _LARGEST_BLOCK // columns), columns)
    return fold_rows(x, partial(_block_triangle, unit=unit), _stacked_triangle, min_rows=min_rows)


def _block_triangle(block: Array, unit: Array | None) -> Array:
    return triangular_factor(_wide(block, unit))


def _stacked_triangle(top: Array, bottom: Array) -> Array:
    return triangular_factor(namespace(top).concat([top, bottom], axis=-2))


def compact(x: Array, unit: Array) -> Array:
    """One block, in wide precision, with the singular values and right vectors of tall x / unit."""
    rows, columns = x.shape[-2:]
    if rows > _ROWS_PER_COLUMN / 2 * columns or isinstance(x, Chunked):
        return triangle(x, unit)
    return _wide(x[..., :, :], unit)


def svd_values(x: Array, unit: Array) -> Array:
    """The singular values of tall x / unit, to the full precision of the device."""
    xp, small = namespace(x), compact(x, unit)
    s = xp.linalg.svdvals(small)
    check_energy(s**2, xp.linalg.matrix_norm(small) ** 2)
    return s


def gram_values(gram_matrix: Array) -> Array:
    """The singular values that a Gram matrix implies, descending."""
    xp = namespace(gram_matrix)
    # The transpose has the same eigenvalues, and is already in the order that LAPACK wants.
    squares = xp.flip(xp.linalg.eigvalsh(gram_matrix.mT), axis=-1)
    check_energy(squares, real_trace(gram_matrix))
    return xp.sqrt(clip(squares, low=0.0))


def real_trace(gram_matrix: Array) -> Array:
    xp = namespace(gram_matrix)
    return xp.linalg.trace(xp.real(gram_matrix) if is_complex(gram_matrix) else gram_matrix)


def check_energy(squares: Array, energy: Array) -> None:
    """Raise unless the squared singular values add up. GPU solvers can fail without a word."""
    xp = namespace(squares)
    slack = float(xp.finfo(squares.dtype).eps) ** 0.4
    if not bool(xp.all(xp.abs(xp.sum(squares, axis=-1) - energy) <= slack * energy)):
        raise LinAlgError(
            f"the decomposition by {placement(squares)} failed: its values do not add up to the "
            "norm of the matrix. Try the matrix on the CPU"
        )
