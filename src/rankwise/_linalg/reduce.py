"""Reduce a tall matrix to a small square one with the same singular values or their squares.

Each block of rows is widened on its own, so no widened copy of the matrix ever exists.
"""

import operator
from collections.abc import Callable
from functools import partial

from numpy.linalg import LinAlgError

from .._arrays.backend import (
    Array,
    all_true,
    clip,
    is_on_cpu,
    is_row_major,
    namespace,
    placement,
    sum_squares,
    triangular_factor,
)
from .._arrays.blocks import fold_rows
from .._arrays.chunked import is_remote
from .._arrays.dtypes import eps_of, is_complex, packed, wide_dtype, widen
from .._arrays.scaling import unit_of
from .._arrays.sparse import is_compressed, stored_entries
from .._arrays.threads import interruptibly

Rowwise = Callable[[Array], Array]  # a linear map of each row of a block

# Blocks much flatter than this spend their time adding up results.
_ROWS_PER_COLUMN = 8
ENOUGH_ROWS = 4096
_LARGEST_BLOCK = 2**26  # entries
_ONE_PASS_SIDE = 4096
_SVD_ROWS = 1024  # on a far taller block, the SVDs of CuPy and JAX fail or take rows^2 memory
_SLENDER = 12  # rows a column

# Of a sparse or Dask matrix. Its square is dense and local: 2 GiB here, and LAPACK copies it.
MAX_SHORT_SIDE = 16384


def tall(x: Array) -> Array:
    """x or its transpose, whichever has at least as many rows as columns."""
    return x if x.shape[-2] >= x.shape[-1] else x.mT


def is_reducible(x: Array) -> bool:
    return not (is_compressed(x) or is_remote(x)) or min(x.shape[-2:]) <= MAX_SHORT_SIDE


def prefers_one_pass(x: Array) -> bool:
    """Whether reading x is so slow that one pass for its Gram matrix beats many cheap ones."""
    return is_remote(x) and min(x.shape[-2:]) <= _ONE_PASS_SIDE


def check_reducible(x: Array, name: str) -> None:
    if not is_reducible(x):
        side = min(x.shape[-2:])
        raise ValueError(
            f"the full spectrum of {name} needs a dense {side} x {side} matrix of "
            f"{8 * side**2 / 2**30:,.0f} GiB in memory; the limit on the shorter side is "
            f"{MAX_SHORT_SIDE}. stable_rank, signal_rank, factorize(x, rank=k) and "
            "rank_path(x, max_rank=k) need only the leading values, for k up to 1600"
        )


def in_wide_unit(block: Array, unit: Array | None) -> Array:
    return packed(block, wide_dtype(block)) if unit is None else widen(block) / unit


def gram(x: Array, unit: Array | None = None, through: Rowwise | None = None) -> Array:
    """y^H y for y = x / unit, or for y = through(x / unit)."""
    if is_compressed(x) and through is None and is_on_cpu(x):
        return x.with_values(in_wide_unit(stored_entries(x), unit)).gram()
    work = partial(_block_gram, unit=unit, through=through)
    return fold_rows(x, work, operator.iadd, min_rows=ENOUGH_ROWS)


def _block_gram(block: Array, unit: Array | None, through: Rowwise | None) -> Array:
    y = in_wide_unit(block, unit)
    y = y if through is None else through(y)
    return _adjoint(y) @ y


def _adjoint(y: Array) -> Array:
    # With both operands of y^T y on one buffer, NumPy computes only half of the product.
    return (namespace(y).conj(y) if is_complex(y) else y).mT


def triangle(x: Array, unit: Array | None = None) -> Array:
    """R of x / unit = QR."""
    columns = x.shape[-1]
    min_rows = max(min(_ROWS_PER_COLUMN * columns, _LARGEST_BLOCK // columns), columns)
    return fold_rows(x, partial(_block_triangle, unit=unit), _stacked_triangle, min_rows=min_rows)


def _block_triangle(block: Array, unit: Array | None) -> Array:
    return interruptibly(triangular_factor, in_wide_unit(block, unit))


def _stacked_triangle(top: Array, bottom: Array) -> Array:
    return interruptibly(triangular_factor, namespace(top).concat([top, bottom], axis=-2))


def is_slender(x: Array) -> bool:
    """Whether passes over tall x cost more than any decomposition of its Gram matrix."""
    return x.shape[-2] >= _SLENDER * x.shape[-1]


def compact(x: Array, unit: Array | None, gram_matrix: Array | None = None) -> Array:
    """One block, in wide precision, with the singular values and right vectors of tall x / unit.

    Its float64 Gram matrix, if that is known, opens a quicker way.
    """
    rows, columns = x.shape[-2:]
    if is_remote(x):
        return triangle(x, unit)
    if gram_matrix is not None and is_slender(x):
        return _from_two_grams(x, unit, gram_matrix)
    if rows > _ROWS_PER_COLUMN / 2 * columns and rows > _SVD_ROWS:
        return triangle(x, unit)
    return in_wide_unit(x[..., :, :], unit)


def _from_two_grams(x: Array, unit: Array | None, first: Array) -> Array:
    """As accurate as QR, from matrix products alone (after Stathopoulos and Wu, 2002).

    Turned to the first Gram matrix's eigenvectors, the columns are graded. The rounding of a
    second then follows each column's own size, so it reaches 1e-8 further down than the first.
    """
    xp, turn = namespace(first), checked_eigh(first)[1]
    second = gram(x, unit, lambda block: block @ turn)
    norms = xp.sqrt(_real(xp.linalg.diagonal(second)))[..., None, :]
    # The square of a tiny column underflows before its products with the others do.
    norms = unit_of(xp.maximum(norms, 2.0**-100 * xp.max(norms, axis=-1, keepdims=True)))
    squares, vectors = checked_eigh(second / norms / norms.mT)
    root = xp.sqrt(clip(squares, low=0.0))[..., None] * _adjoint(vectors) * norms
    return root @ _adjoint(turn)


def svd_values(block: Array, energy: Array | None = None) -> Array:
    """The singular values of a block, to the full precision of its dtype."""
    s = interruptibly(namespace(block).linalg.svdvals, block)
    check_energy(sum_squares(s), total_squares(block) if energy is None else energy)
    return s


def gram_values(gram_matrix: Array, less: Array | None = None) -> Array:
    """The singular values that a Gram matrix implies, descending, once `less` is taken from it."""
    xp = namespace(gram_matrix)
    rest, removed = (gram_matrix, 0) if less is None else (gram_matrix - less, real_trace(less))
    # The transpose has the same eigenvalues, and is already in the order that LAPACK wants.
    squares = xp.flip(interruptibly(xp.linalg.eigvalsh, rest.mT), axis=-1)
    check_energy(xp.sum(squares, axis=-1) + removed, real_trace(gram_matrix))
    return xp.sqrt(clip(squares, low=0.0))


def checked_eigh(gram_matrix: Array) -> tuple[Array, Array]:
    """The eigenvalues, ascending, and the eigenvectors."""
    xp = namespace(gram_matrix)
    squares, vectors = interruptibly(xp.linalg.eigh, gram_matrix)
    check_energy(xp.sum(squares, axis=-1), real_trace(gram_matrix))
    return squares, vectors


def real_trace(gram_matrix: Array) -> Array:
    xp = namespace(gram_matrix)
    return xp.sum(_real(xp.linalg.diagonal(gram_matrix)), axis=-1)


def total_squares(block: Array) -> Array:
    """|block|_F^2 for each matrix of a stack."""
    xp = namespace(block)
    flat = xp.reshape(block if is_row_major(block) else block.mT, (*block.shape[:-2], -1))
    return sum_squares(xp.abs(flat) if is_complex(flat) else flat)


def _real(x: Array) -> Array:
    return namespace(x).real(x) if is_complex(x) else x


def check_energy(found: Array, energy: Array) -> None:
    """Raise unless the squared singular values add up. GPU solvers can fail without a word."""
    if not all_true(abs(found - energy) <= eps_of(found) ** 0.4 * energy):
        raise LinAlgError(
            f"the decomposition by {placement(found)} failed: its values do not add up to the "
            "norm of the matrix. Try the matrix on the CPU"
        )
