"""A real matrix seen only through products with thin ones."""

import math
from dataclasses import dataclass, replace

from .._arrays.backend import Array, DType, by_rows, like, namespace
from .._arrays.blocks import row_blocks, row_spans
from .._arrays.dtypes import cast, wide_dtype, widen, working_dtype
from .._arrays.intake import check_finite
from .._arrays.scaling import largest_entry, rounding_floor, safe_limit
from .._arrays.sparse import Sparse, stored_entries

_SHORT_SUM = 2**14


@dataclass(frozen=True, eq=False)
class Matrix:
    """The matrix x / unit, for a finite x of any dtype and scale. x is never copied.

    The unit is a power of four that brings the norm near 1, so nothing here can overflow, and
    factors return to the units of x exactly when multiplied by `root`.
    """

    x: Array
    root: float  # sqrt(unit)
    energy: float  # |x / unit|_F^2
    dtype: DType  # of the products

    @classmethod
    def of(cls, x: Array, name: str, advice: str = "") -> "Matrix":
        """Measure x, and raise if it is not finite."""
        entries, root, dtype = stored_entries(x), 1.0, working_dtype(x)
        energy, limit = _energy(entries, root, dtype), safe_limit(x) ** 2
        if not 1 / limit < energy < limit:
            check_finite(x, name, advice)
            root = _power_of_two(math.sqrt(float(largest_entry(entries))))
            energy = _energy(entries, root, dtype)
        rest = _power_of_two(energy**0.25)
        return cls(x, root * rest, energy / rest**4, dtype)

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[0], self.x.shape[1]

    @property
    def eps(self) -> float:
        return float(namespace(self.x).finfo(self.dtype).eps)

    @property
    def T(self) -> "Matrix":
        return replace(self, x=self.x.mT)

    def floor(self, top: float) -> float:
        """The rounding floor of the singular values, given the largest."""
        wide_eps = float(namespace(self.x).finfo(wide_dtype(self.x)).eps)
        frobenius = math.sqrt(self.energy) / top if top else 0.0
        eps = float(namespace(self.x).finfo(working_dtype(self.x)).eps)
        return top * rounding_floor(frobenius, self.shape, eps, wide_eps)

    def times(self, thin: Array) -> Array:
        """(x / unit) @ thin, in the dtype of thin."""
        thin = thin / self.root
        if self.x.dtype == thin.dtype or isinstance(self.x, Sparse):
            product = self.x @ thin
        else:
            blocks = [cast(block, thin.dtype) @ thin for block in row_blocks(self.x, 64)]
            product = namespace(thin).concat(blocks)
        product /= self.root
        return product

    def normal(self, thin: Array) -> Array:
        """(x / unit)^T (x / unit) @ thin."""
        return self.T.times(self.times(thin))

    def squared_error(self, u: Array, v: Array) -> float:
        """|x / unit - u v^T|_F^2."""
        errors = self.row_errors(u, v) if by_rows(self.x) is self.x else self.T.row_errors(v, u)
        return float(namespace(u).sum(errors))

    def row_errors(self, u: Array, v: Array) -> Array:
        """The squared norm of each row of x / unit - u v^T, in wide precision."""
        if isinstance(self.x, Sparse):
            return self._expanded_row_errors(widen(u), widen(v))
        errors = self._formed_row_errors(u, v, self.dtype)
        if errors.dtype != self.dtype and namespace(u).sum(errors) < 1e-4 * self.energy:
            return self._formed_row_errors(
                u, v, errors.dtype
            )  # rounding would show in so close a fit
        return errors

    def _formed_row_errors(self, u: Array, v: Array, dtype: DType) -> Array:
        transposed, parts = cast(v, dtype).mT, []
        for rows in row_spans(self.x):
            residual = self._scaled(cast(self.x[rows, :], dtype))
            residual -= cast(u[rows, :], dtype) @ transposed
            parts.append(_row_squares(residual))
        return namespace(u).concat(parts)

    def _expanded_row_errors(self, u: Array, v: Array) -> Array:
        """The residual of a sparse matrix is dense, so its square is multiplied out instead."""
        xp = namespace(u)
        squares = self.x.with_values(self._scaled(widen(stored_entries(self.x))) ** 2)
        rows = squares @ xp.ones((v.shape[0], 1), dtype=v.dtype, device=v.device)
        errors = rows[:, 0] + xp.sum(u * (u @ (v.mT @ v) - 2 * self.times(v)), axis=1)
        return xp.clip(errors, min=0.0)

    def _scaled(self, block: Array) -> Array:
        scaled = block * (1 / self.root)
        scaled *= 1 / self.root
        return scaled

    def rescaled(self, rows: Array, columns: Array) -> Array:
        """A copy of x / unit with each row and column multiplied by its factor."""
        rows, columns = cast(rows / self.root, self.dtype), cast(columns / self.root, self.dtype)
        if isinstance(self.x, Sparse):
            return self.x.rescaled(rows, columns)
        scaled = cast(self.x, self.dtype) * rows[:, None]
        scaled *= columns
        return scaled

    def widened(self) -> "Matrix":
        """The same matrix, with its energy and every product in wide precision."""
        dtype = wide_dtype(self.x)
        if dtype == self.dtype:
            return self
        return Matrix(self.x, self.root, _energy(stored_entries(self.x), self.root, dtype), dtype)

    def squared(self, value: float) -> float:
        """A squared quantity, such as a loss, back in the units of x. It may overflow."""
        return value * self.root * self.root * self.root * self.root

    def per_squared_unit(self, value: float) -> float:
        """The inverse of `squared`."""
        return value / self.root / self.root / self.root / self.root

    def share_explained(self, loss: float) -> float:
        """The share of the energy that a fit with this loss, in the unit, explains."""
        return 1 - 2 * loss / self.energy if self.energy else 1.0


def _power_of_two(value: float) -> float:
    return 2.0 ** round(math.log2(value)) if value else 1.0


def _row_squares(block: Array) -> Array:
    """The squared norm of each row, in wide precision. Only short sums are done in a narrower."""
    block = widen(block) if block.shape[1] > _SHORT_SUM else block
    return widen(namespace(block).vecdot(block, block))


def _energy(x: Array, root: float, dtype: DType) -> float:
    """|x / root^2|_F^2."""
    xp, x = namespace(x), by_rows(x)
    total = like(0.0, x, wide_dtype(x))
    for block in row_blocks(x):
        block = cast(block, dtype) if root == 1 else cast(block, dtype) / root / root
        total = total + xp.sum(_row_squares(block))
    return float(total)
