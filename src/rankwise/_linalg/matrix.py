"""A real matrix seen only through products with thin ones."""

import math
import operator
from dataclasses import dataclass
from functools import partial

from .._arrays.backend import (
    Array,
    DType,
    has_float64,
    is_row_major,
    is_strided,
    namespace,
    sum_squares,
)
from .._arrays.blocks import fold_rows
from .._arrays.dtypes import cast, eps_of, packed, wide_dtype, widen, working_dtype
from .._arrays.intake import check_finite
from .._arrays.rescaled import rescaled
from .._arrays.scaling import largest_entry, rounding_floor, safe_limit
from .._arrays.sparse import is_compressed, stored_entries
from .._arrays.stand_in import is_plain
from .reduce import tall

_SHORT_SUM = 2**14
_SMALL = 2**21  # entries: converted once, and not block by block in every product


@dataclass(frozen=True, eq=False)
class Unit:
    """A power of four that brings the norm of x near 1, so that nothing in it can overflow.

    Factors return to the units of x exactly when multiplied by `root`.
    """

    root: float  # sqrt(unit)
    energy: float  # |x / unit|_F^2

    def squared(self, value: float) -> float:
        """A squared quantity, such as a loss, back in the units of x. It may overflow."""
        return value * self.root * self.root * self.root * self.root

    def per_squared_unit(self, value: float) -> float:
        """The inverse of `squared`."""
        return value / self.root / self.root / self.root / self.root

    def share_explained(self, loss: float) -> float:
        """The share of the energy that a fit with this loss, in the unit, explains."""
        return 1 - 2 * loss / self.energy if self.energy else 1.0


@dataclass(frozen=True, eq=False)
class Matrix(Unit):
    """The matrix x / unit, for a finite x of any dtype and scale. A large x is never copied."""

    x: Array
    dtype: DType  # of the products

    @classmethod
    def of(cls, x: Array, name: str, advice: str = "") -> "Matrix":
        """Measure x, and raise if it is not finite."""
        root, dtype = 1.0, working_dtype(x)
        if is_plain(x) and x.shape[0] * x.shape[1] <= _SMALL:
            x = packed(x, dtype)
        entries = _entries_by_rows(x)
        energy, limit = _energy(entries, root, dtype), safe_limit(x) ** 2
        if not 1 / limit < energy < limit:
            check_finite(entries, name, advice)
            root = _power_of_two(math.sqrt(float(largest_entry(entries))))
            energy = _energy(entries, root, dtype)
        rest = _power_of_two(energy**0.25)
        return cls(root * rest, energy / rest**4, x, dtype)

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[0], self.x.shape[1]

    @property
    def eps(self) -> float:
        return float(namespace(self.x).finfo(self.dtype).eps)

    @property
    def T(self) -> "Matrix":
        return Matrix(self.root, self.energy, self.x.mT, self.dtype)

    def tall(self) -> "Matrix":
        """This matrix or its transpose, whichever has at least as many rows as columns."""
        return self if tall(self.x) is self.x else self.T

    def floor(self, top: float) -> float:
        """The rounding floor of the singular values, given the largest."""
        wide_eps = 2.0**-52 if has_float64(self.x) else 2.0**-23
        frobenius = math.sqrt(self.energy) / top if top else 0.0
        return top * rounding_floor(frobenius, self.shape, eps_of(self.x), wide_eps)

    def times(self, thin: Array) -> Array:
        """(x / unit) @ thin, in the dtype of thin."""
        x, thin = self.x, thin / self.root
        if self._multiplies(thin):
            product = x @ thin
        elif is_row_major(x):
            parts = fold_rows(x, partial(_block_times, thin=thin), operator.iadd)
            product = namespace(thin).concat(parts)
        else:
            product = fold_rows(x.mT, _transposed_block_times, operator.iadd, thin, min_rows=256)
        product /= self.root
        return product

    def normal(self, thin: Array) -> Array:
        """(x / unit)^T (x / unit) @ thin."""
        if self._multiplies(thin) or not is_row_major(self.x):
            return self.T.times(self.times(thin))
        work = partial(_block_normal, thin=thin / self.root, root=self.root)
        return fold_rows(self.x, work, operator.iadd, min_rows=256) / self.root

    def _multiplies(self, thin: Array) -> bool:
        """Whether x @ thin works as it is, without a copy of x."""
        x = self.x
        return is_compressed(x) or (is_plain(x) and x.dtype == thin.dtype and not is_strided(x))

    def rescaled(self, rows: Array, columns: Array) -> Array:
        """x / unit with each row and column multiplied by its factor."""
        return rescaled(self.x, *(cast(side / self.root, self.dtype) for side in (rows, columns)))

    def widened(self) -> "Matrix":
        """The same matrix, with its energy and every product in wide precision."""
        dtype = wide_dtype(self.x)
        if dtype == self.dtype:
            return self
        return Matrix(self.root, _energy(_entries_by_rows(self.x), self.root, dtype), self.x, dtype)


def _power_of_two(value: float) -> float:
    return 2.0 ** round(math.log2(value)) if value else 1.0


def _block_times(block: Array, thin: Array) -> list[Array]:
    return [packed(block, thin.dtype) @ thin]


def _transposed_block_times(block: Array, thin: Array) -> Array:
    return packed(block, thin.dtype).mT @ thin


def _block_normal(block: Array, thin: Array, root: float) -> Array:
    block = packed(block, thin.dtype)
    return block.mT @ (block @ thin / root / root)


def in_unit(block: Array, root: float, dtype: DType) -> Array:
    """A copy of block / root^2, which itself may be out of range."""
    scaled = cast(block, dtype) * (1 / root)
    scaled *= 1 / root
    return scaled


def row_squares(block: Array) -> Array:
    """The squared norm of each row, in wide precision. Only short sums are done in a narrower."""
    block = widen(block) if block.shape[1] > _SHORT_SUM else block
    return widen(sum_squares(block))


def _entries_by_rows(x: Array) -> Array:
    """The entries of x, turned so that blocks of rows follow the memory."""
    entries = stored_entries(x)
    return entries if is_row_major(entries) else entries.mT


def _energy(x: Array, root: float, dtype: DType) -> float:
    """|x / root^2|_F^2."""
    work = partial(_block_energy, root=root, dtype=dtype)
    return float(fold_rows(x, work, operator.add))


def _block_energy(block: Array, root: float, dtype: DType) -> Array:
    block = cast(block, dtype) if root == 1 else in_unit(block, root, dtype)
    return namespace(block).sum(row_squares(block))
