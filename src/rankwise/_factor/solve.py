"""The public solvers."""

import warnings
from collections.abc import Iterator
from typing import Any

from .._arrays.backend import Array, computing_on
from .._arrays.dtypes import cast, promote
from .._arrays.intake import as_count, as_number, as_real_matrix
from .._linalg.leading import MAX_DEGREE, Wanted, leading_triplets
from .._linalg.matrix import Matrix
from .fixed_step import fixed_step_stages
from .optimum import Optimum, lambdas_between, threshold
from .problem import MISSING_ADVICE, as_init, as_lambdas, as_max_rank
from .result import Factorization, RankPath


def factorize(
    x: Any,
    /,
    *,
    lam: float | None = None,
    rank: int | None = None,
    energy: float | None = None,
    max_rank: int | None = None,
    mu: float = 0.0,
    seed: int = 0,
) -> Factorization:
    """The best factors of x, at a rank that is set by one of these:

    - `lam`: the minimum of |x - u v^T|_F^2 / 2 + mu (|u|_F^2 + |v|_F^2) / 2 + 2 lam rank;
    - `rank`: that many pairs, or fewer if x has no more above rounding and above `mu`;
    - `energy`: the fewest pairs whose s_i^2 hold this share of |x|_F^2.

    `max_rank` caps the rank, and `mu` lowers each singular value by that much.

    >>> factorize([[3, 0], [0, 1]], energy=0.85)
    Factorization(2 x 2, rank 1 set by energy=0.85, 90.00% of the energy kept, loss 0.5)
    """
    x = as_real_matrix(x, "x", sparse=True)
    mu, max_rank, seed = as_number(mu, "mu"), as_max_rank(max_rank), as_count(seed, "seed")
    given: dict[str, Any] = {"lam": lam, "rank": rank, "energy": energy}
    given = {name: value for name, value in given.items() if value is not None}
    if len(given) != 1:
        raise ValueError("give one of lam, rank and energy")
    lam = 0.0 if lam is None else as_number(lam, "lam")
    most = min(x.shape) if rank is None else as_count(rank, "rank")
    if most > min(x.shape):
        raise ValueError(f"rank must be at most {min(x.shape)} for x of shape {tuple(x.shape)}")
    if energy is not None and as_number(energy, "energy", positive=True) > 1:
        raise ValueError(f"energy is a share of |x|^2 and must be at most 1, got {energy}")
    (set_by,) = (f"{name}={float(value):g}" for name, value in given.items())

    with computing_on(x):
        matrix = Matrix.of(x, "x", MISSING_ADVICE)
        wanted = Wanted(
            most if max_rank is None else min(most, max_rank), threshold(matrix, lam, mu)
        )
        if energy is not None and energy < 1:
            share = float(energy) * (1 - 4 * matrix.eps)
            wanted = Wanted(wanted.most, wanted.above, share * matrix.energy)
        optimum = _optimum(matrix, wanted, mu, seed)
        (found,) = optimum.ranks([matrix.per_squared_unit(lam)])
        if found == max_rank and found < most:
            set_by = f"max_rank={max_rank}"
        return optimum.result(found, lam, set_by)


def rank_path(
    x: Any,
    /,
    lambdas: Any = None,
    *,
    init: Any = None,
    eta: float | None = None,
    steps: int | None = None,
    mu: float = 0.0,
    max_rank: int | None = None,
    seed: int = 0,
) -> RankPath:
    """One `Factorization` for each lam in rising order, each started from the last.

    By default each stage is the minimum at its lam, with at most `max_rank` pairs. With `eta`
    and `steps`, a stage is exactly `steps` calls of `factor_step` instead. `init` is a pair
    (u, v) or a `Factorization` to start from. Without `lambdas`, the path shows every rank from
    `max_rank` (or that of `init`, or of x) down to 0.

    >>> rank_path([[3, 0], [0, 1]], [0.1, 1, 10]).ranks
    [2, 1, 0]
    """
    x = as_real_matrix(x, "x", sparse=True)
    mu, max_rank, seed = as_number(mu, "mu"), as_max_rank(max_rank), as_count(seed, "seed")
    lambdas = None if lambdas is None else as_lambdas(lambdas)
    if (eta is None) != (steps is None):
        raise ValueError("eta and steps come together: give both, or neither")
    with computing_on(x):
        if init is not None:
            init = as_init(init, x, max_rank)
            if lambdas is None and max_rank is None:
                max_rank = init[0].shape[1]
        most = min(x.shape) if max_rank is None else min(*x.shape, max_rank)
        if eta is None:
            stages = _best_stages(x, lambdas, init, most, mu, seed)
        else:
            eta, steps = as_number(eta, "eta", positive=True), as_count(steps, "steps", least=1)
            stages = _stepped_stages(x, lambdas, init, most, mu, seed, eta, steps)
        return RankPath(tuple(stages))


def _optimum(matrix: Matrix, wanted: Wanted, mu: float, seed: int, start: Any = None) -> Optimum:
    triplets = leading_triplets(matrix, wanted, seed, start)
    if not triplets.converged:
        warnings.warn(
            f"the leading singular vectors of x did not converge in {MAX_DEGREE} products: the "
            "values near the last wanted one lie too close together. The loss may not be the least",
            RuntimeWarning,
            stacklevel=3,
        )
    return Optimum(matrix, triplets, triplets.s - threshold(matrix, 0.0, mu), mu)


def _best_stages(
    x: Array, lambdas: list[float] | None, init: Any, most: int, mu: float, seed: int
) -> Iterator[Factorization]:
    matrix = Matrix.of(x, "x", MISSING_ADVICE)
    wanted = Wanted(most, threshold(matrix, lambdas[0] if lambdas else 0.0, mu))
    start = init and tuple(cast(side, matrix.dtype) for side in init)
    optimum = _optimum(matrix, wanted, mu, seed, start)
    if lambdas is None:
        scaled = lambdas_between(optimum.t**2 / 4, matrix.eps)
        lambdas = [matrix.squared(lam) for lam in scaled]
    else:
        scaled = [matrix.per_squared_unit(lam) for lam in lambdas]
    for lam, rank in zip(lambdas, optimum.ranks(scaled), strict=True):
        yield optimum.result(rank, lam, f"lam={lam:g}")


def _stepped_stages(
    x: Array,
    lambdas: list[float] | None,
    init: Any,
    most: int,
    mu: float,
    seed: int,
    eta: float,
    steps: int,
) -> Iterator[Factorization]:
    x, *init = promote(x, *(init or ()))
    matrix = Matrix.of(x, "x", MISSING_ADVICE)
    if not init or lambdas is None:
        optimum = _optimum(matrix, Wanted(most), 0.0, seed)
        init = init or (optimum.u, optimum.v)
        # The fixed step keeps a pair of value t while 2 t > 4 eta lam.
        t = optimum.t * matrix.root * matrix.root - mu
        lambdas = lambdas or lambdas_between(t[t > 0] / (2 * eta), matrix.eps)
    return fixed_step_stages(matrix, init[0], init[1], lambdas, mu, eta, steps)
