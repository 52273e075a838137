"""The default solver for a fully observed matrix.

The best pairs are orthogonal, with singular values t_j = s_j - mu. With a step of 2 / t_j for
each, the joint threshold keeps pair j exactly when t_j^2 > 4 lam: when it is worth its penalty.
"""

import math
import warnings
from collections.abc import Iterator

import numpy as np

from .._arrays.backend import Array, like
from .._arrays.dtypes import wide_dtype
from .._linalg.errors import squared_error
from .._linalg.leading import Triplets, Wanted, leading_triplets
from .._linalg.matrix import Matrix
from .._linalg.subspace import Floats, Tick
from .loop import descend
from .result import Factorization


class Optimum:
    """Orthogonal pairs with the singular values s - mu, and the result of keeping the first k.

    `projection` says that the triplets are those of x itself, so that their values give the loss.
    """

    def __init__(
        self, matrix: Matrix, triplets: Triplets, mu: float, projection: bool = True
    ) -> None:
        self.matrix, self.mu, self.converged = matrix, mu, triplets.converged
        t = triplets.s - threshold(matrix, 0.0, mu)
        self.t = t = t[t > 0]
        s, root = triplets.s[: len(t)], like(np.sqrt(t), triplets.u)
        u, v = triplets.u[:, : len(t)] * root, triplets.v[:, : len(t)] * root
        gains = t * (s - t / 2)
        loss = matrix.energy / 2 - gains.sum()
        # Under this share of the energy, the rounding of that difference would show.
        if not projection or loss < max(1e5 * matrix.eps, 1e-5) * matrix.energy / 2:
            loss = squared_error(matrix, u, v) / 2
        self.losses = loss + np.append(np.cumsum(gains[::-1])[::-1], 0)
        self.u, self.v = u * matrix.root, v * matrix.root

    def ranks(self, lambdas: list[float]) -> Iterator[int]:
        """The rank at each rising lam, given in the unit of the matrix.

        In its own basis an orthogonal pair is one number a side, so that is what the loop gets.
        """
        x, dtype = self.u, wide_dtype(self.u)
        # A pair that is worth exactly its penalty goes, whichever way it was rounded.
        steps = like(2 / self.t * (1 + 8 * self.matrix.eps), x, dtype)
        u, v = (like(np.sqrt(self.t)[None, :], x, dtype) for _ in range(2))

        def price(u: Array, v: Array) -> tuple[Array, Array, Array]:
            return u, v, steps[: u.shape[1]]

        for lam in lambdas:
            u, v = descend(price, u, v, min(lam, self.matrix.energy), 1)
            yield u.shape[1]

    def result(self, rank: int, lam: float, set_by: str) -> Factorization:
        """The first `rank` pairs. They are views, so a whole path takes the memory of one stage."""
        matrix, loss = self.matrix, float(self.losses[rank])
        ridge = self.mu * float(self.t[:rank].sum()) * matrix.root * matrix.root
        return Factorization(
            u=self.u[:, :rank],
            v=self.v[:, :rank],
            lam=lam,
            mu=self.mu,
            loss=matrix.squared(loss),
            objective=matrix.squared(loss) + ridge + (2 * lam * rank if rank else 0.0),
            energy=matrix.share_explained(loss),
            converged=self.converged,
            set_by=set_by,
        )


def best_triplets(
    matrix: Matrix, wanted: Wanted, seed: int, tick: Tick, start: tuple[Array, Array] | None = None
) -> Triplets:
    """`leading_triplets`, with a warning if they did not converge."""
    triplets = leading_triplets(matrix, wanted, seed, start, tick)
    if not triplets.converged:
        warnings.warn(
            "the leading singular vectors of x did not converge: the values near the last wanted "
            "one lie too close together, and the loss may not be the least. Try a larger rank",
            RuntimeWarning,
            stacklevel=5,
        )
    return triplets


def threshold(matrix: Matrix, lam: float, mu: float) -> float:
    """The singular value of x / unit that a pair must exceed."""
    return (mu + 2 * math.sqrt(lam)) / matrix.root / matrix.root


def lambdas_between(prices: Floats, eps: float) -> list[float]:
    """A lam for each rank, from all pairs to none, given the descending lam at which each dies."""
    if not len(prices):
        return [0.0]
    rising = prices[::-1]
    distinct = rising[1:] > rising[:-1] * (1 + 100 * eps)
    between = np.sqrt(rising[1:]) * np.sqrt(rising[:-1])
    return [0.0, *between[distinct].tolist(), 2 * float(rising[-1])]
