"""A fit in progress: pairs, a mean, and offsets for the rows and the columns."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..._arrays.backend import Array, DType, index_like, like, namespace
from ..._arrays.dtypes import cast, widen
from ..._arrays.observed import Entries


class Offsets(NamedTuple):
    """One number for each row or each column, and the ridge that shrinks them towards 0."""

    values: Array
    ridge: Array


@dataclass(frozen=True, eq=False)
class Model:
    """x_ij is near u_i . v_j + mean + rows_i + cols_j."""

    u: Array
    v: Array
    mean: float = 0.0
    rows: Offsets | None = None
    cols: Offsets | None = None

    @classmethod
    def blank(cls, entries: Entries, offsets: str) -> "Model":
        """No pairs yet, and zeros for the offsets of "both" sides, of the "columns" or "none"."""
        xp, x = namespace(entries.values), entries.values
        u, v = (xp.zeros((size, 0), dtype=x.dtype, device=x.device) for size in entries.shape)
        if offsets == "none":
            return cls(u, v)
        rows, cols = (Offsets(xp.sum(side, axis=1), like(1.0, x)) for side in (u, v))
        return cls(u, v, float(xp.mean(widen(x))), rows if offsets == "both" else None, cols)

    @property
    def rank(self) -> int:
        return int(self.u.shape[1])

    @property
    def T(self) -> "Model":
        return Model(self.v, self.u, self.mean, self.cols, self.rows)

    @property
    def shift(self) -> Array:
        """mean + cols: what every row starts from."""
        if self.cols is None:
            return filled(self.mean, self.v.shape[:1], self.v)
        return self.cols.values + self.mean

    def with_pairs(self, u: Array, v: Array) -> "Model":
        return replace(self, u=u, v=v)

    @property
    def squared_norm(self) -> float:
        """|u|_F^2 + |v|_F^2, which the ridge penalises."""
        xp = namespace(self.u)
        return float(xp.sum(self.u**2) + xp.sum(self.v**2))

    def turned(self, a: Array, s: Array, b: Array) -> "Model":
        """With the balanced pairs of what `orthogonalise` found."""
        root, dtype = namespace(s).sqrt(s), self.u.dtype
        return self.with_pairs(self.u @ cast(a * root, dtype), self.v @ cast(b * root, dtype))

    def leading(self, rank: int) -> "Model":
        rank = min(rank, self.rank)
        return self.with_pairs(self.u[:, :rank], self.v[:, :rank])

    def without(self, pair: int) -> "Model":
        xp, others = namespace(self.u), index_like(np.delete(np.arange(self.rank), pair), self.u)
        return self.with_pairs(xp.take(self.u, others, axis=1), xp.take(self.v, others, axis=1))

    def grown(self, rank: int, size: float, random: np.random.Generator) -> "Model":
        """With new pairs up to `rank`: u_j = 0, and v_j is random with entries of this size."""
        xp, (m, pairs), n = namespace(self.u), self.u.shape, self.v.shape[0]
        u = xp.zeros((m, rank - pairs), dtype=self.u.dtype, device=self.u.device)
        v = like(random.standard_normal((n, rank - pairs)) * size, self.v)
        return self.with_pairs(xp.concat([self.u, u], axis=1), xp.concat([self.v, v], axis=1))

    def astype(self, dtype: DType) -> "Model":
        rows, cols = (
            side and Offsets(cast(side.values, dtype), cast(side.ridge, dtype))
            for side in (self.rows, self.cols)
        )
        return Model(cast(self.u, dtype), cast(self.v, dtype), self.mean, rows, cols)

    def residual(self, entries: Entries) -> Array:
        return entries.residual(*self.factors())

    def factors(self) -> tuple[Array, Array]:
        """u and v with the offsets as further pairs."""
        u, v = self.u, self.v
        if self.cols is not None:
            u, v = with_column(u, 1.0), with_column(v, self.shift)
        if self.rows is not None:
            u, v = with_column(u, self.rows.values), with_column(v, 1.0)
        return u, v

    def without_offsets(self, row_weights: Array, col_weights: Array) -> "Model":
        """The pairs, moved to take over as much of the offsets as they can.

        If rows = u a and cols = v b, then (u + b) (v + a)^T holds them both, up to a constant.
        """
        a, b = _slopes(self.u, self.rows, row_weights), _slopes(self.v, self.cols, col_weights)
        return Model(self.u + b, self.v + a)


def with_column(factor: Array, column: Array) -> Array:
    """The factor with one more column, given as a vector or as a number for every row."""
    column = filled(column, factor.shape[:1], factor)
    return namespace(factor).concat([factor, column[:, None]], axis=1)


def filled(value: Array, shape: tuple[int, ...], x: Array) -> Array:
    """A number or an array, in this shape and like x. Copying a number in makes a GPU wait."""
    if isinstance(value, float):
        return namespace(x).full(shape, value, dtype=x.dtype, device=x.device)
    return namespace(x).broadcast_to(like(value, x), shape)


def orthogonalise(
    u: Array, v: Array, row_weights: Array = None, col_weights: Array = None
) -> tuple[Array, Array, Array]:
    """(a, s, b), such that u a and v b are orthonormal and u v^T = (u a) diag(s) (v b)^T.

    The inner product may weigh the rows. The three are small, and in the widest precision.
    """
    (u_root, u_inverse), (v_root, v_inverse) = _root(u, row_weights), _root(v, col_weights)
    left, s, right = namespace(u).linalg.svd(u_root @ v_root.mT)
    return u_inverse @ left, s, v_inverse @ right.mT


def _root(factor: Array, weights: Array) -> tuple[Array, Array]:
    """r with r^T r = factor^T diag(weights) factor, and its inverse, even for dependent columns."""
    xp, wide = namespace(factor), widen(factor)
    gram = wide.mT @ (wide if weights is None else wide * cast(weights, wide.dtype)[:, None])
    limits = xp.finfo(factor.dtype)
    norms = xp.sqrt(xp.linalg.diagonal(gram) + float(limits.smallest_normal) ** 0.5)
    squares, vectors = xp.linalg.eigh(gram / norms / norms[:, None])
    roots = xp.sqrt(xp.abs(squares) + float(limits.eps))
    return roots[:, None] * vectors.mT * norms, vectors / roots / norms[:, None]


def _slopes(factor: Array, offsets: Offsets | None, weights: Array) -> Array:
    """The regression of the offsets on the factor, for weights that add up to 1."""
    if offsets is None or factor.shape[1] == 0:
        return 0.0
    centred = factor - weights @ factor
    inverse = _root(centred, weights)[1]
    return cast(inverse @ (widen((weights * offsets.values) @ centred) @ inverse), factor.dtype)
