"""The rank of the signal in a data matrix whose rows and columns may differ in noise.

The Marchenko-Pastur law reads unequal noise as signal. So rows and columns are rescaled until
the residual has the same variance in each (compare Landa, Zhang and Kluger's biwhitening).
"""

import math
from typing import Any, NamedTuple

import numpy as np

from .._arrays.backend import Array, computing_on, index_dtype, like, namespace, to_host
from .._arrays.blocks import each_matrix, one_a_matrix
from .._arrays.dtypes import is_complex, storage_eps, wide_dtype
from .._arrays.host import through_numpy
from .._arrays.intake import as_matrices
from .._arrays.stand_in import is_plain
from .._linalg.leading import Triplets
from .._linalg.matrix import Matrix
from .._linalg.misfit import line_errors
from .._linalg.reduce import is_reducible, total_squares
from .._linalg.subspace import Floats
from .marchenko_pastur import DEFAULT_ALPHA, as_alpha
from .residual import SOME_PAIRS, Equaliser, Mask, Residual
from .spectrum import Spectrum
from .verdict import MIN_SIDE, Question, Verdict, from_leading, from_spectrum, suits_leading

_MAX_ROUNDS = 12


class Signal(NamedTuple):
    rank: int
    sigma: float
    """The noise deviation of one entry of `equalised` over its s_1; 0 for clean data."""
    shape: tuple[int, int]
    """The degrees of freedom of the noise."""
    equalised: Matrix
    scales: tuple[Floats, Floats] | None
    """The factors of the rows and columns that turn x / unit into `equalised.x`, if any."""
    triplets: Triplets | None = None
    """The leading ones of x / unit, if they were found on the way."""


@through_numpy
def signal_rank(w: Any, /, *, alpha: float = DEFAULT_ALPHA) -> Array:
    """How many directions of a data matrix stand out from its noise.

    The noise may differ between rows and between columns. Noise alone gives more than 0 with
    probability about `alpha`. Clean data gets its exact rank; noisy data at most half of
    min(m, n), unless a wide gap shows more. Takes a matrix or a stack of shape (..., m, n).

    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> signal = rng.normal(size=(300, 4)) @ rng.normal(size=(4, 100))
    >>> int(signal_rank(signal + rng.normal(size=(300, 100)) * np.linspace(1, 5, 100)))
    4
    """
    if isinstance(w, Spectrum):
        raise TypeError("w must be the matrix: a Spectrum does not show how its noise varies")
    w, alpha = as_matrices(w, "w", sparse=True, dask=True), as_alpha(alpha)
    with computing_on(w):
        signals = (
            find_signal(x, Matrix.of(_real_form(x), "w"), alpha, "w") for x in each_matrix(w)
        )
        return one_a_matrix([signal.rank for signal in signals], w, index_dtype(w))


def find_signal(x: Array, matrix: Matrix, alpha: float, name: str) -> Signal:
    """The signal in x, given the `Matrix` of its real form."""
    if matrix.energy == 0:
        return Signal(0, 0.0, matrix.shape, matrix, None)
    copies, live = 2 if is_complex(x) else 1, _live_lines(matrix)
    shape = _degrees_of_freedom(matrix, live, copies)
    question = Question(shape, storage_eps(x), alpha, name)
    equaliser, equalised = Equaliser(live), matrix

    def residual(equalised: Matrix, verdict: Verdict | None) -> Residual:
        pairs = SOME_PAIRS if verdict is None else verdict.spikes or 0
        return Residual.of(equalised, copies * pairs, live)

    # The full spectrum of a large matrix is too costly to spend before its noise is even.
    verdict = _judge(x, matrix, question, thorough=False)
    if verdict and verdict.rank == min(shape):
        return Signal(verdict.rank, verdict.sigma, shape, matrix, None)
    left = residual(equalised, verdict)
    if verdict and verdict.spikes is not None and left.is_even():
        return Signal(verdict.rank, verdict.sigma, shape, matrix, None, left.triplets)
    counts: list[int] = []
    while len(counts) < _MAX_ROUNDS and equaliser.adjust(left):
        scaled = matrix.rescaled(*(like(a, x, wide_dtype(matrix.x)) for a in equaliser.scales))
        equalised = Matrix.of(scaled, name)
        verdict = _judge(_complex_form(scaled) if is_complex(x) else scaled, equalised, question)
        if verdict is None or verdict.spikes is None:  # clean, and not just from quiet lines
            break
        counts.append(verdict.rank)
        if _is_heavy_tail(counts):
            break
        left = residual(equalised, verdict)
    if verdict is None:
        verdict = _from_all(x, question)
    scales = None if equalised is matrix else equaliser.scales
    return Signal(verdict.rank, verdict.sigma, shape, equalised, scales)


def _is_heavy_tail(counts: list[int]) -> bool:
    """Its residual never evens out, but its large count soon stops moving."""
    last = counts[-3:]
    return len(last) == 3 and min(last) > 2 * SOME_PAIRS and max(last) <= 1.03 * min(last)


def _judge(x: Array, matrix: Matrix, question: Question, thorough: bool = True) -> Verdict | None:
    """A verdict on x as it is. Unless `thorough`, None in place of a costly one."""
    if is_complex(x) or not suits_leading(matrix):
        return from_spectrum(x, question)
    return from_leading(matrix, question) or (_from_all(x, question) if thorough else None)


def _from_all(x: Array, question: Question) -> Verdict:
    if not is_reducible(x):
        raise ValueError(
            f"the leading singular values of {question.name} do not end in a bulk of noise, and "
            "it is too large for its full spectrum: factorize it with rank= or energy="
        )
    return from_spectrum(x, question)


def _live_lines(matrix: Matrix) -> list[Mask]:
    """Which rows, and which columns, hold more than rounding."""
    none = [like(np.zeros((side, 0)), matrix.x, matrix.dtype) for side in matrix.shape]
    energies = line_errors(matrix, *none)
    floor = matrix.floor(math.sqrt(matrix.energy))
    return [to_host(side) > floor**2 / side.shape[0] for side in energies]


def _degrees_of_freedom(matrix: Matrix, live: list[Mask], copies: int) -> tuple[int, int]:
    """Empty lines hold no noise, and centring takes one direction from it."""
    m, n = (int(np.count_nonzero(alive)) // copies for alive in live)
    if min(m, n) < min(MIN_SIDE, min(matrix.shape) // copies):  # so few that they are the signal
        return matrix.shape[0] // copies, matrix.shape[1] // copies

    def is_centred(side: Matrix, alive: Mask) -> bool:
        ones = like(alive[:, None] / math.sqrt(np.count_nonzero(alive)), side.x, side.dtype)
        return float(total_squares(side.times(ones))) <= side.floor(math.sqrt(side.energy)) ** 2

    if min(m, n) < MIN_SIDE:
        return m, n
    return m - is_centred(matrix.T, live[0]), n - is_centred(matrix, live[1])


def _real_form(x: Array) -> Array:
    """[[Re, -Im], [Im, Re]] for complex x, which has each singular value of x twice."""
    if not is_complex(x):
        return x
    if not is_plain(x):
        raise TypeError("signal_rank takes a complex w only as a dense array in memory")
    xp = namespace(x)
    real, imag = xp.real(x), xp.imag(x)
    return xp.concat([xp.concat([real, -imag], axis=1), xp.concat([imag, real], axis=1)])


def _complex_form(scaled: Array) -> Array:
    real_form = scaled[..., :, :]
    m, n = (side // 2 for side in real_form.shape)
    return real_form[:m, :n] + 1j * real_form[m:, :n]
