"""The default solver for a fully observed matrix.

The best pairs are orthogonal, with singular values t_j = s_j - mu. With a step of 2 / t_j for
each, the joint threshold keeps pair j exactly when t_j^2 > 4 lam: when it is worth its penalty.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._arrays.backend import Array, like
from .._linalg.leading import Triplets
from .._linalg.matrix import Matrix, Unit
from .._linalg.misfit import squared_error
from .._linalg.subspace import Floats
from .loop import descend
from .result import Factorization

_UNCONVERGED = (
    "the leading singular vectors of x did not converge: the values near the last wanted one lie "
    "too close together, and the loss may not be the least. Try a larger rank"
)


class Optimum:
    """Orthogonal pairs with the singular values s - mu, and the result of keeping the first k.

    `projection` says that the triplets are those of x itself, so that their values give the loss.
    """

    def __init__(
        self, matrix: Matrix, triplets: Triplets, mu: float, projection: bool = True
    ) -> None:
        if not triplets.converged:
            warnings.warn(_UNCONVERGED, RuntimeWarning, stacklevel=5)
        self.mu, self.converged, self.eps = mu, triplets.converged, matrix.eps
        t = triplets.s - threshold(matrix, 0.0, mu)
        self.t = t = t[t > 0]
        s, root = triplets.s[: len(t)], like(np.sqrt(t), triplets.u)
        self.u, self.v = triplets.u[:, : len(t)] * root, triplets.v[:, : len(t)] * root
        self.gains = t * (s - t / 2)
        self.loss = matrix.energy / 2 - math.fsum(self.gains.tolist())
        # Under this share of the energy, the rounding of that difference would show.
        if not projection or self.loss < max(1e5 * self.eps, 1e-5) * matrix.energy / 2:
            about = 2 * self.loss if projection else math.inf
            self.loss = squared_error(matrix, self.u, self.v, about) / 2
        self.u *= matrix.root
        self.v *= matrix.root
        self.unit = Unit(matrix.root, matrix.energy)  # a path must not keep x alive

    def ranks(self, lambdas: list[float]) -> Iterator[int]:
        """The rank at each rising lam, given in the unit of the matrix.

        In its own basis an orthogonal pair is one number a side, so that is what the loop gets.
        """
        # A pair that is worth exactly its penalty goes, whichever way it was rounded.
        steps, u = 2 / self.t * (1 + 8 * self.eps), np.sqrt(self.t)[None, :]
        v = u.copy()

        def price(u: Array, v: Array) -> tuple[Array, Array, Array]:
            return u, v, steps[: u.shape[1]]

        for lam in lambdas:
            u, v = descend(price, u, v, min(lam, self.unit.energy), 1 if lam else 0)
            yield u.shape[1]

    def result(self, rank: int, lam: float, set_by: str = "") -> Factorization:
        """The first `rank` pairs. They are views, so a whole path takes the memory of one stage."""
        unit, loss = self.unit, self.loss + float(self.gains[rank:].sum())
        ridge = self.mu and self.mu * float(self.t[:rank].sum()) * unit.root * unit.root
        return Factorization(
            u=self.u[:, :rank],
            v=self.v[:, :rank],
            lam=lam,
            mu=self.mu,
            loss=unit.squared(loss),
            objective=unit.squared(loss) + ridge + (2 * lam * rank if rank else 0.0),
            energy=unit.share_explained(loss),
            converged=self.converged,
            set_by=set_by or f"lam={lam:g}",
        )


@dataclass(frozen=True, eq=False)
class Stages(Sequence[Factorization]):
    """The stages of a path, each built when it is asked for: there may be thousands."""

    optimum: Optimum
    ranks: list[int]
    lambdas: list[float]

    def __len__(self) -> int:
        return len(self.ranks)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Stages(self.optimum, self.ranks[index], self.lambdas[index])
        return self.optimum.result(self.ranks[index], self.lambdas[index])


def threshold(matrix: Matrix, lam: float, mu: float) -> float:
    """The singular value of x / unit that a pair must exceed."""
    return (mu + 2 * math.sqrt(lam)) / matrix.root / matrix.root


def every_rank(prices: Floats, eps: float) -> tuple[list[int], list[float]]:
    """Each rank from all pairs to none, and a lam for it, given the lam at which each pair dies."""
    if not len(prices):
        return [0], [0.0]
    rising = np.sqrt(prices[::-1])
    (cuts,) = (rising[1:] > rising[:-1] * (1 + 50 * eps)).nonzero()
    between = rising[cuts] * rising[cuts + 1]
    ranks = [len(prices), *(len(prices) - 1 - cuts).tolist(), 0]
    return ranks, [0.0, *between.tolist(), 2 * float(prices[0])]
