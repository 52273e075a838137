"""Units in which values can be squared without overflow or underflow."""

from functools import reduce

from .backend import Array, namespace
from .blocks import row_blocks
from .dtypes import cast, is_complex, widen, working_dtype


def largest_entry(x: Array, axis: int | tuple[int, ...] = (-2, -1)) -> Array:
    """max |x| over rows (axis -2) or whole matrices, as a wide float. NaN if x holds NaN."""
    xp = namespace(x)

    def of_block(block: Array) -> Array:
        block = cast(block, working_dtype(x))
        # The modulus of a finite complex number can overflow; its parts cannot.
        parts = (xp.real(block), xp.imag(block)) if is_complex(x) else (block,)
        return reduce(xp.maximum, (xp.max(xp.abs(part), axis=axis) for part in parts))

    return widen(reduce(xp.maximum, map(of_block, row_blocks(x))))


def unit_of(size: Array) -> Array:
    """The nearest number to `size` that is safe to divide by, even as a reciprocal."""
    xp = namespace(size)
    tiny = float(xp.finfo(size.dtype).smallest_normal)
    return xp.clip(size, tiny, 1 / tiny)


def safe_limit(x: Array) -> float:
    """A power of two, L: squares of sizes from 1 / L to L can be summed in the dtype of x."""
    return 2.0**341 if namespace(x).finfo(x.dtype).bits == 64 else 2.0**42


def ratio(top: Array, bottom: Array) -> Array:
    """top / bottom, and 0 where bottom is 0."""
    xp = namespace(bottom)
    return xp.where(bottom == 0, 0.0, top / xp.where(bottom == 0, 1.0, bottom))
