"""Reduce a tall matrix to a small square one with the same singular values or their squares.

Each block of rows is widened on its own, so no widened copy of the matrix ever exists.
"""

from collections.abc import Iterator

from .._arrays.backend import Array, namespace, triangular_factor
from .._arrays.blocks import row_blocks
from .._arrays.dtypes import is_complex, widen
from .._arrays.sparse import Sparse, stored_entries

# Blocks much flatter than this spend their time adding up results.
_ROWS_PER_COLUMN = 4
_ENOUGH_ROWS = 4096

MAX_SPARSE_SIDE = 16384  # the small square matrix is dense: 2 GiB here, and LAPACK copies it


def tall(x: Array) -> Array:
    """x or its transpose, whichever has at least as many rows as columns."""
    return x if x.shape[-2] >= x.shape[-1] else x.mT


def is_reducible(x: Array) -> bool:
    return not isinstance(x, Sparse) or min(x.shape) <= MAX_SPARSE_SIDE


def check_reducible(x: Array, name: str) -> None:
    if not is_reducible(x):
        side = min(x.shape)
        raise ValueError(
            f"the full spectrum of sparse {name} needs a dense {side} x {side} matrix of "
            f"{8 * side**2 / 2**30:,.0f} GiB in memory; the limit on the shorter side is "
            f"{MAX_SPARSE_SIDE}. stable_rank, signal_rank, factorize(x, rank=k) and "
            "rank_path(x, max_rank=k) need only the leading values, for k up to 1600"
        )


def _wide_blocks(x: Array, unit: Array | None, min_rows: int) -> Iterator[Array]:
    for block in row_blocks(x, min_rows):
        yield widen(block) if unit is None else widen(block) / unit


def gram(x: Array, unit: Array | None = None) -> Array:
    """y^H y for y = x / unit."""
    xp = namespace(x)
    if isinstance(x, Sparse):
        values = widen(stored_entries(x))
        y = x.with_values(values if unit is None else values / unit).compressed
        return (y.conj().T @ y).toarray()
    total = None
    for block in _wide_blocks(x, unit, _ENOUGH_ROWS):
        # With both operands on one buffer, NumPy computes only half of the product.
        product = (xp.conj(block) if is_complex(x) else block).mT @ block
        if total is None:
            total = product
        else:
            total += product
        del block, product
    return total


def triangle(x: Array, unit: Array | None = None) -> Array:
    """R of x / unit = QR."""
    xp = namespace(x)
    r = None
    for block in _wide_blocks(x, unit, _ROWS_PER_COLUMN * x.shape[-1]):
        r = triangular_factor(block if r is None else xp.concat([r, block], axis=-2))
    return r


def compact(x: Array, unit: Array) -> Array:
    """One block, in wide precision, with the singular values and right vectors of tall x / unit."""
    rows, columns = x.shape[-2:]
    return triangle(x, unit) if rows > _ROWS_PER_COLUMN * columns else widen(x[..., :, :]) / unit


def svd_values(x: Array, unit: Array) -> Array:
    """The singular values of tall x / unit, to the full precision of the device."""
    return namespace(x).linalg.svdvals(compact(x, unit))


def gram_values(gram_matrix: Array) -> Array:
    """The singular values that a Gram matrix implies, descending."""
    xp = namespace(gram_matrix)
    squares = xp.flip(xp.linalg.eigvalsh(gram_matrix), axis=-1)
    return xp.sqrt(xp.where(squares > 0, squares, 0.0))
