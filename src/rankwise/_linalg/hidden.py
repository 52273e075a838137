"""Recover the small singular values that rounding hides in the Gram matrix G of a real, tall x.

Beyond a gap in the spectrum they can be had for less than an SVD, by splitting off the invariant
subspace on the smaller side of the gap. Each method gives values, and bounds the error of their
squares.
"""

import math
import operator
from functools import partial

import numpy as np

from .._arrays.backend import Array, like, namespace, solve_regular
from .._arrays.blocks import fold_rows
from .orthonormal import orthonormal
from .reduce import ENOUGH_ROWS, gram, gram_values, in_wide_unit, svd_values


def beyond_leading(
    x: Array, unit: Array | None, gram_matrix: Array, count: int, steps: int, blur: float
) -> tuple[Array, float, float]:
    """All values, if this many products with G find the subspace V of the `count` leading ones.

    With Y = x V and Z = x - Y V^T, the others are the roots of the Schur complement of Y^T Y in
    the Gram matrix of [Y, Z]. Its rounding is `blur` times |Z|^2, and no longer times s_1^2.
    The errors are those of the leading squares and of the others.
    """
    xp, basis = namespace(gram_matrix), _random_columns(gram_matrix, count)
    for _ in range(steps):
        basis = orthonormal(gram_matrix @ basis)
    joint, others = gram(x, unit, partial(_split, basis=basis)), x.shape[1] - count
    within, coupling, outside = joint[:count, :count], joint[:count, count:], joint[count:, count:]
    leading = gram_values(within)
    top = float(leading[0]) ** 2
    if float(xp.linalg.trace(outside)) <= (16 * blur) ** 2 * top:  # under any rounding floor
        return xp.concat([leading, like(np.zeros(others), leading)]), blur * top, 0.0
    if not float(leading[-1]) ** 2 > 100 * blur * top:
        return leading, math.inf, math.inf
    tilt = solve_regular(within, coupling)  # of V from the invariant subspace
    leak, blur = coupling.mT @ tilt, blur + 2 * float(xp.sum(tilt * tilt))
    rest = gram_values(outside, less=leak)[:others]
    if not bool(2 * rest[0] ** 2 < leading[-1] ** 2):
        return leading, math.inf, math.inf
    size = float(rest[0] ** 2 + xp.linalg.trace(leak))
    return xp.concat([leading, rest]), blur * top, blur * size


def _split(block: Array, basis: Array) -> Array:
    scores = block @ basis
    return namespace(block).concat([scores, block - scores @ basis.mT], axis=1)


def trailing(
    x: Array, unit: Array | None, gram_matrix: Array, count: int, shift: float, above: float
) -> tuple[Array, float]:
    """The `count` last values, whose squares lie under `shift`; those of the others, `above`.

    Two steps of inverse iteration. The second corrects the first by a residual from x itself,
    which is free of the rounding in G.
    """
    xp, side = namespace(gram_matrix), gram_matrix.shape[0]
    shifted = gram_matrix + shift * xp.eye(side, dtype=gram_matrix.dtype, device=x.device)
    basis = orthonormal(solve_regular(shifted, _random_columns(gram_matrix, count)))
    residual = fold_rows(x, partial(_normal, unit, basis), operator.iadd, min_rows=ENOUGH_ROWS)
    stray = math.sqrt(count) * float(xp.linalg.matrix_norm(residual))
    basis = orthonormal(basis - solve_regular(shifted, residual))
    images = xp.concat(fold_rows(x, partial(_images, unit, basis), operator.iadd))
    # Each step leaves 2 shift / above of what strays outside the subspace.
    return svd_values(images), (4 * shift / above * stray) ** 2 / above


def _normal(unit: Array | None, basis: Array, block: Array) -> Array:
    block = in_wide_unit(block, unit)
    return block.mT @ (block @ basis)


def _images(unit: Array | None, basis: Array, block: Array) -> list[Array]:
    return [in_wide_unit(block, unit) @ basis]


def _random_columns(square: Array, count: int) -> Array:
    return like(np.random.default_rng(0).random((square.shape[0], count)) - 0.5, square)
