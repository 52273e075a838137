"""`factorize`: the best factors at one rank."""

import math
from functools import partial
from typing import Any

from .._arrays.backend import Array, computing_on
from .._arrays.host import through_numpy
from .._arrays.intake import as_count, as_number, as_real_matrix
from .._linalg.leading import Triplets, Wanted, leading_triplets
from .._linalg.matrix import Matrix
from .._spectral.marchenko_pastur import DEFAULT_ALPHA
from .._spectral.signal import Signal, find_signal
from .._spectral.verdict import MIN_SIDE
from .optimum import Optimum, threshold
from .problem import MISSING_ADVICE, as_max_rank, check_rank
from .progress import progress_bar
from .result import Factorization
from .shrink import denoised


@through_numpy
def factorize(
    x: Any,
    /,
    *,
    lam: float | None = None,
    rank: int | None = None,
    energy: float | None = None,
    max_rank: int | None = None,
    mu: float = 0.0,
    shrink: bool = False,
    seed: int = 0,
    progress: bool = False,
) -> Factorization:
    """The best factors of a dense or sparse x. Its `signal_rank` sets the rank, or one of these:

    - `lam`: the minimum of |x - u v^T|_F^2 / 2 + mu (|u|_F^2 + |v|_F^2) / 2 + 2 lam rank;
    - `rank`: that many pairs, or fewer if x has no more above rounding and above `mu`;
    - `energy`: the fewest pairs whose s_i^2 hold this share of |x|_F^2.

    `max_rank` caps the rank, and `mu` lowers each singular value by that much. With `shrink`,
    u v^T estimates the signal under the noise instead of fitting x. `progress` shows a bar.

    To denoise, give `shrink=True` and take `to_dense()`. Without it, the fit is least squares in
    the units of x, and favours the columns with the largest numbers.

    >>> factorize([[3, 0], [0, 1]], energy=0.85)
    Factorization(2 x 2, rank 1 set by energy=0.85, 90.00% of the energy kept, loss 0.5)
    """
    x = as_real_matrix(x, "x", sparse=True, dask=True)
    mu, max_rank, seed = as_number(mu, "mu"), as_max_rank(max_rank), as_count(seed, "seed")
    set_by = _describe_rule(x, lam, rank, energy)
    if shrink and mu:
        raise ValueError("mu and shrink both lower the singular values: give one of them")
    lam = float(lam or 0)

    with computing_on(x), progress_bar(progress, "products") as tick:
        matrix = Matrix.of(x, "x", MISSING_ADVICE)
        signal = _signal(x, matrix) if shrink or not set_by else None
        if signal and not set_by:
            rank, set_by = signal.rank, _describe_signal(signal)
        most = min(x.shape) if rank is None else int(rank)
        wanted = Wanted(
            most if max_rank is None else min(most, max_rank),
            threshold(matrix, lam, mu),
            _wanted_energy(matrix, energy),
        )
        find = partial(leading_triplets, seed=seed, tick=tick)
        optimum = _optimum(matrix, wanted, signal, mu, shrink, find)
        (found,) = optimum.ranks([0.0 if shrink else matrix.per_squared_unit(lam)])
        if found == max_rank and found < most:
            set_by = f"max_rank={max_rank}"
        elif rank is not None and found < most:
            set_by += (
                f" less the pairs under {'the noise' if shrink else 'mu' if mu else 'rounding'}"
            )
        elif energy is not None and (mu or shrink):
            set_by += " before shrinking"
        return optimum.result(found, lam, set_by)


def _describe_rule(x: Array, lam: Any, rank: Any, energy: Any) -> str:
    """Check the arguments that set the rank, and name the one that is given, if any."""
    if sum(value is not None for value in (lam, rank, energy)) > 1:
        raise ValueError("give at most one of lam, rank and energy")
    if lam is not None:
        return f"lam={as_number(lam, 'lam'):g}"
    if rank is not None:
        check_rank(as_count(rank, "rank"), x.shape)
        return f"rank={int(rank)}"
    if energy is not None:
        if as_number(energy, "energy", positive=True) > 1:
            raise ValueError(f"energy is a share of |x|^2 and must be at most 1, got {energy}")
        return f"energy={float(energy):g}"
    return ""


def _wanted_energy(matrix: Matrix, share: float | None) -> float:
    if share is None or share == 1:
        return math.inf
    return float(share) * (1 - 4 * matrix.eps) * matrix.energy  # a share met exactly is met


def _signal(x: Array, matrix: Matrix) -> Signal:
    signal, side = find_signal(x, matrix, DEFAULT_ALPHA, "x"), min(x.shape)
    if side < MIN_SIDE and (signal.sigma or signal.rank == side):
        raise ValueError(
            f"x of shape {tuple(x.shape)} is too small to tell signal from noise, which takes "
            f"{MIN_SIDE} rows and columns: give rank= or energy=, without shrink"
        )
    return signal


def _describe_signal(signal: Signal) -> str:
    if not signal.sigma:
        return "the exact rank of clean data"
    if signal.rank == min(signal.shape) // 2:
        return "the noise fit's limit, half of the spectrum (x may have more signal)"
    return "the noise level" + ("" if signal.rank else " (nothing stands out from it)")


def _optimum(
    matrix: Matrix,
    wanted: Wanted,
    signal: Signal | None,
    mu: float,
    shrink: bool,
    find: "partial[Triplets]",
) -> Optimum:
    """The wanted pairs of x, or, with `shrink`, of the signal under its noise."""
    noise = signal if shrink else None
    if noise and noise.scales and wanted != Wanted(wanted.most):
        wanted = Wanted(len(find(matrix, wanted).s))  # lam and energy speak of x itself
    if signal and signal.triplets and wanted == Wanted(len(signal.triplets.s)):
        triplets = signal.triplets
    else:
        triplets = find(noise.equalised if noise else matrix, wanted)
    if noise:
        return Optimum(matrix, denoised(triplets, noise), 0.0, projection=False)
    return Optimum(matrix, triplets, mu)
