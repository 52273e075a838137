"""The ranks that are plain functions of the singular values.

Each takes a matrix, a stack of shape (..., m, n) or a `Spectrum`, and returns shape (...).
Each is 0 for a zero matrix.
"""

from typing import Any

from .._arrays.backend import Array, as_result, computing_on, namespace
from .._arrays.blocks import each_matrix, one_a_matrix
from .._arrays.dtypes import is_complex, storage_eps, wide_dtype
from .._arrays.host import through_numpy
from .._arrays.intake import as_matrices, as_number
from .._arrays.scaling import ratio
from .._linalg.leading import top_value
from .._linalg.matrix import Matrix
from .._linalg.reduce import prefers_one_pass
from .accuracy import tolerance
from .spectrum import Spectrum, as_spectrum, spectrum_of

_TOP_IS_CHEAPER = 160  # on the shorter side; twice that in a stack, which shares the cores


@through_numpy
def stable_rank(w: Any, /) -> Array:
    """sum(s_i^2) / s_1^2: how many directions as strong as the first the energy would fill.

    Of a large real matrix, dense or sparse, only s_1 is computed.

    >>> float(stable_rank([[2, 0], [0, 1]]))
    1.25
    """
    if not isinstance(w, Spectrum):
        x = as_matrices(w, "w", sparse=True, dask=True)
        if (quick := _stable_rank_from_top(x)) is not None:
            return quick
        w = spectrum_of(x, "w", "large")
    with computing_on(w._scaled):
        s = w._relative
        return as_result(namespace(s).sum(s**2, axis=-1))


def _stable_rank_from_top(x: Array) -> Array | None:
    """|x|_F^2 / s_1^2 without the other singular values, where that is cheaper."""
    least = _TOP_IS_CHEAPER if x.ndim == 2 else 2 * _TOP_IS_CHEAPER
    if min(x.shape[-2:]) < least or is_complex(x) or prefers_one_pass(x):
        return None
    ranks = []
    with computing_on(x):
        for one in each_matrix(x):
            matrix = Matrix.of(one, "w")
            top = top_value(matrix, tolerance(storage_eps(x))) if matrix.energy else 1.0
            if top is None:
                return None
            ranks.append(matrix.widened().energy / top)
        return one_a_matrix(ranks, x, wide_dtype(x))


@through_numpy
def effective_rank(w: Any, /) -> Array:
    """exp(-sum(p_i ln p_i)) with p_i = s_i / sum(s), after Roy and Vetterli (2007).

    >>> float(effective_rank([[1, 0], [0, 1]]))
    2.0
    """
    values = as_spectrum(w, "sums")
    with computing_on(values._scaled):
        s = values._relative
        xp = namespace(s)
        p = ratio(s, xp.sum(s, axis=-1, keepdims=True))
        entropy = -xp.sum(p * xp.log(xp.where(p > 0, p, 1.0)), axis=-1)
        return as_result(xp.where(s[..., 0] > 0, xp.exp(entropy), 0.0))


@through_numpy
def hard_rank(w: Any, /, *, rtol: float = 1e-5) -> Array:
    """The number of eigenvalues above rtol times the largest.

    The threshold is on eigenvalues: the default keeps singular values above 0.0032 s_1.

    >>> int(hard_rank([[1, 0], [0, 0.001]]))
    1
    """
    rtol = as_number(rtol, "rtol")
    values = as_spectrum(w, "large" if rtol >= 1e-6 else "fits")
    with computing_on(values._scaled):
        s = values._relative
        return as_result(namespace(s).count_nonzero(s > rtol**0.5, axis=-1))
