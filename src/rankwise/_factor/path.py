"""`rank_path`: factorizations along a rising penalty."""

from typing import Any

from .._arrays.backend import Array, computing_on
from .._arrays.dtypes import cast, promote
from .._arrays.host import through_numpy
from .._arrays.intake import as_count, as_number, as_real_matrix
from .._linalg.leading import Wanted, leading_triplets
from .._linalg.matrix import Matrix
from .._linalg.subspace import Tick
from .fixed_step import fixed_step_stages
from .optimum import Optimum, Stages, every_rank, threshold
from .problem import MISSING_ADVICE, as_init, as_lambdas, as_max_rank
from .progress import progress_bar
from .result import RankPath


@through_numpy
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
    progress: bool = False,
) -> RankPath:
    """One `Factorization` for each lam in rising order, each started from the last.

    By default each stage is the minimum at its lam, with at most `max_rank` pairs. With `eta`
    and `steps`, a stage is exactly `steps` calls of `factor_step` instead. `init` is a pair
    (u, v) or a `Factorization` to start from. Without `lambdas`, the path shows every rank from
    `max_rank` (or that of `init`, or of x) down to 0. `progress` shows a bar.

    >>> rank_path([[3, 0], [0, 1]], [0.1, 1, 10]).ranks
    [2, 1, 0]
    """
    x = as_real_matrix(x, "x", sparse=True, dask=eta is None)
    mu, max_rank, seed = as_number(mu, "mu"), as_max_rank(max_rank), as_count(seed, "seed")
    lambdas = None if lambdas is None else as_lambdas(lambdas)
    if (eta is None) != (steps is None):
        raise ValueError("eta and steps come together: give both, or neither")
    if eta is not None:
        eta, steps = as_number(eta, "eta", positive=True), as_count(steps, "steps", least=1)
    with computing_on(x):
        if init is not None:
            init = as_init(init, x, max_rank)
            if lambdas is None and max_rank is None:
                max_rank = init[0].shape[1]
        most = min(x.shape) if max_rank is None else min(*x.shape, max_rank)
        if eta is None or steps is None:
            with progress_bar(progress, "products") as tick:
                return _best_path(x, lambdas, init, most, mu, seed, tick)
        x, *factors = promote(x, *(init or ()))
        matrix = Matrix.of(x, "x", MISSING_ADVICE)
        if not factors or lambdas is None:
            best = Optimum(matrix, leading_triplets(matrix, Wanted(most), seed), 0.0)
            factors = factors or [best.u, best.v]
            # The fixed step keeps a pair of value t while 2 t > 4 eta lam.
            t = best.t * matrix.root * matrix.root - mu
            lambdas = lambdas or every_rank(t[t > 0] / (2 * eta), matrix.eps)[1]
        with progress_bar(progress, "steps", steps * len(lambdas)) as tick:
            u, v = factors
            return RankPath(tuple(fixed_step_stages(matrix, u, v, lambdas, mu, eta, steps, tick)))


def _best_path(
    x: Array, lambdas: list[float] | None, init: Any, most: int, mu: float, seed: int, tick: Tick
) -> RankPath:
    matrix = Matrix.of(x, "x", MISSING_ADVICE)
    wanted = Wanted(most, threshold(matrix, lambdas[0] if lambdas else 0.0, mu))
    start = init and tuple(cast(side, matrix.dtype) for side in init)
    optimum = Optimum(matrix, leading_triplets(matrix, wanted, seed, start, tick), mu)
    if lambdas is None:
        ranks, scaled = every_rank(optimum.t**2 / 4, matrix.eps)
        lambdas = [matrix.squared(lam) for lam in scaled]
    else:
        ranks = list(optimum.ranks([matrix.per_squared_unit(lam) for lam in lambdas]))
    return RankPath(Stages(optimum, ranks, lambdas))
