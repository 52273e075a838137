"""The right singular vectors of a tall matrix, from a full decomposition."""

from collections.abc import Callable
from functools import partial

import numpy as np

from .._arrays.backend import Array, clip, has_float64, like, namespace, sum_squares, to_host
from .._arrays.chunked import is_remote
from .._arrays.dtypes import packed, wide_dtype
from .._arrays.scaling import unit_of
from .._arrays.threads import interruptibly
from .reduce import check_energy, checked_eigh, compact, gram, total_squares
from .subspace import Floats

_GRAM_RESOLVES = 1e-4  # s_i / s_1 down to which a float64 Gram matrix gives good vectors
_SVD_IS_CHEAPER = 2**9  # entries, where vectors are wanted


def right_vectors(x: Array, root: float, count: Callable[[Floats], int]) -> Array:
    """The first `count(s)` of them in wide precision, for s the singular values of x / root^2."""
    xp, unit, to_unit = namespace(x), None, 1 / root / root
    if not (has_float64(x) and 2.0**-100 < root < 2.0**100):
        unit = unit_of(like(root * root, x, wide_dtype(x)))
        to_unit = float(unit) / root / root

    def on_host(values: Array) -> Floats:
        return to_host(values).astype(np.float64) * to_unit

    if has_float64(x) and x.shape[0] * x.shape[1] > _SVD_IS_CHEAPER:
        squares, vectors = _descending(gram(x, unit))
        known = 0
        while True:
            s = on_host(xp.sqrt(clip(squares, low=0.0)))
            trusted = _GRAM_RESOLVES * s[known]
            known = max(int(np.count_nonzero(s > trusted)), known + 1)
            # Done if no value under `trusted` is wanted, or would be if it were that large.
            if count(np.maximum(s, trusted)) <= known:
                return vectors[:, : count(s)]
            if is_remote(x):  # where one pass for QR is cheaper than several
                break
            vectors, rest = _separated(x, unit, vectors, known)
            s[known:] = np.sqrt(max(float(xp.linalg.trace(rest)), 0)) * to_unit
            if count(s) <= known:
                return vectors[:, : count(s)]
            rest_squares, turn = _descending(rest)
            squares = xp.concat([squares[:known], rest_squares])
            vectors = xp.concat(
                [vectors[:, :known], vectors[:, known:] @ packed(turn, turn.dtype)], axis=1
            )
    small = compact(x, unit)
    _, values, rows = interruptibly(partial(xp.linalg.svd, full_matrices=False), small)
    check_energy(sum_squares(values), total_squares(small))
    return rows[: count(on_host(values)), :].mT


def _descending(gram_matrix: Array) -> tuple[Array, Array]:
    xp, (squares, vectors) = namespace(gram_matrix), checked_eigh(gram_matrix)
    return xp.flip(squares, axis=0), xp.flip(vectors, axis=1)


def _separated(x: Array, unit: Array | None, vectors: Array, known: int) -> tuple[Array, Array]:
    """Vectors whose images part cleanly after the first `known`, and the others' Gram matrix.

    Its rounding follows its own size, so it resolves values that the last one could not.
    """
    xp, basis = namespace(vectors), packed(vectors, vectors.dtype)
    turned = gram(x, unit, lambda block: block @ basis)
    coupling = turned[:known, known:]
    tilt = coupling / xp.linalg.diagonal(turned)[:known, None]
    first, others = basis[:, :known], basis[:, known:]
    vectors = xp.concat([first + others @ tilt.mT, others - first @ tilt], axis=1)
    return vectors, turned[known:, known:] - coupling.mT @ tilt
