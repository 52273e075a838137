"""The limits of floating point: safe units for squaring, and the size of rounding."""

import math
from functools import partial, reduce

from .backend import Array, all_true, clip, namespace
from .blocks import fold_rows
from .dtypes import cast, eps_of, is_complex, widen, working_dtype


def largest_entry(x: Array, axis: int | tuple[int, ...] = (-2, -1)) -> Array:
    """max |x| over rows (axis -2) or whole matrices, as a wide float. NaN if x holds NaN."""
    return widen(fold_rows(x, partial(_largest_in_block, axis=axis), _larger))


def _largest_in_block(block: Array, axis: int | tuple[int, ...]) -> Array:
    xp, block = namespace(block), cast(block, working_dtype(block))
    # The modulus of a finite complex number can overflow; its parts cannot.
    parts = (xp.real(block), xp.imag(block)) if is_complex(block) else (block,)
    return reduce(_larger, (xp.max(xp.abs(part), axis=axis) for part in parts))


def _larger(a: Array, b: Array) -> Array:
    return namespace(a).maximum(a, b)


def unit_of(size: Array) -> Array:
    """The nearest number to `size` that is safe to divide by, even as a reciprocal."""
    tiny = 2.0**-1022 if eps_of(size) < 1e-10 else 2.0**-126
    return clip(size, tiny, 1 / tiny)


def safe_limit(x: Array) -> float:
    """A power of two, L: squares of sizes from 1 / L to L can be summed at the precision of x."""
    return 2.0**341 if eps_of(x) < 1e-10 else 2.0**42


def is_moderate(energy: Array) -> bool:
    """Whether these sums of squares show that their entries are finite and need no scaling."""
    limit = safe_limit(energy)
    return all_true((energy > 1 / limit) & (energy < limit))


def ratio(top: Array, bottom: Array) -> Array:
    """top / bottom, and 0 where bottom is 0."""
    xp = namespace(bottom)
    return xp.where(bottom == 0, 0.0, top / bottom)


def rounding_floor(
    frobenius: Array, shape: tuple[int, ...], eps: float, computed_eps: float
) -> Array:
    """The largest singular value that rounding alone can produce, like `frobenius` in units of s_1.

    `eps` belongs to the dtype that stores the matrix, `computed_eps` to the decomposition.
    """
    root_m, root_n = map(math.sqrt, shape)
    stored = 2 * eps * (1 / root_m + 1 / root_n)  # independent errors, one an entry
    multiplied = 2 * min(eps, 2.0**-23)  # the sums that made the matrix, float32 at worst
    return (stored + multiplied) * frobenius + 8 * computed_eps * (root_m + root_n)
