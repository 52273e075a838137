"""The loss on observed entries: how it improves the factors, and how it prices a pair.

A sweep solves for every row of u, then of v (alternating least squares). A pair at its best size
lowers the objective by half of its energy E_j = sum over the entries of (u_ij v_lj)^2. With the
step (|u_j|^2 + |v_j|^2) / E_j, the joint threshold keeps it exactly when E_j > 4 lam.
"""

from dataclasses import replace

import numpy as np

from ..._arrays.backend import Array, like, namespace, to_host
from ..._arrays.dtypes import widen
from ..._arrays.lines import Lines, lines_of
from ..._arrays.observed import Entries
from ..._linalg.subspace import Floats, Tick
from ..loop import descend
from .model import Model, Offsets, filled, orthogonalise, with_column

_RELAXATION = 1.4  # each half of a sweep overshoots; any value under 2 still descends


class Loss:
    """Half the squared error on these entries. `tick` is told of each sweep."""

    def __init__(self, entries: Entries, tick: Tick) -> None:
        self.count, self.shape, self.tick = len(entries), entries.shape, tick
        self.rows, self.cols = lines_of(entries), lines_of(entries.T)
        self.row_counts = like(self.rows.counts, entries.values)
        self.col_counts = like(self.cols.counts, entries.values)

    def sweep(self, model: Model, u_ridge: Array, v_ridge: Array, relaxed: bool) -> Model:
        """A better u, then a better v. Each ridge broadcasts against its factor.

        Relaxed sweeps speed up a slow descent, but only add error to the long first steps.
        """
        relaxation = _RELAXATION if relaxed and model.rank else 1.0
        model = improve_rows(self.rows, model, u_ridge, relaxation)
        model = improve_rows(self.cols, model.T, v_ridge, relaxation).T
        self.tick(1)
        return model

    def settle(
        self, model: Model, mu: float, sweeps: int, lam: float = 0.0, relaxed: bool = True
    ) -> Model:
        """The model after this many sweeps, rotated and without the pairs that are not worth lam.

        A rotation makes a GPU wait, so the sweeps share one.
        """
        mu = min(mu, 4.0 * self.count)  # entries are near 1, so this already removes every pair
        for _ in range(sweeps):
            model = self.sweep(model, mu, mu, relaxed)
        return self.prune(rotated(model), lam)

    def prune(self, model: Model, lam: float) -> Model:
        """Drop the pairs that are not worth lam."""

        def price(u: Array, v: Array) -> tuple[Array, Array, Array]:
            return u * 1, v * 1, self._steps(u, v) if lam else 1.0  # the loop overwrites u and v

        return model.with_pairs(*descend(price, model.u, model.v, lam, 1))

    def prices(self, model: Model) -> Floats:
        """The lam at which each pair dies, descending."""
        if model.rank == 0:
            return np.zeros(0)
        return np.sort(to_host(self._energies(model.u, model.v)).astype(np.float64))[::-1] / 4

    def _energies(self, u: Array, v: Array) -> Array:
        return namespace(u).sum(widen(u * u * self.rows.gather_sums(v * v)), axis=0)

    def _steps(self, u: Array, v: Array) -> Array:
        xp, energies = namespace(u), self._energies(u, v)
        sizes = xp.sum(widen(u * u), axis=0) + xp.sum(widen(v * v), axis=0)
        return xp.where(energies > 0, sizes / energies, xp.inf)


def rotated(model: Model) -> Model:
    """The same product from orthogonal, balanced pairs, largest first: the least ridge penalty."""
    return model.turned(*orthogonalise(model.u, model.v)) if model.rank else model


def improve_rows(lines: Lines, model: Model, ridge: Array, relaxation: float) -> Model:
    """Move u and the row offsets to their best for this v, times `relaxation`."""
    u, v, ridge = model.u, model.v, filled(ridge, model.u.shape, model.u)
    if model.rows is not None:  # an offset is the u of a pair whose v is all ones
        u, v, ridge = (
            with_column(u, model.rows.values),
            with_column(v, 1.0),
            with_column(ridge, model.rows.ridge),
        )
    if u.shape[1] == 0:
        return model
    best = lines.solve(v, model.shift, ridge)
    best -= u
    best *= relaxation
    best += u
    if model.rows is None:
        return replace(model, u=best)
    return replace(model, u=best[:, :-1], rows=Offsets(best[:, -1], model.rows.ridge))
