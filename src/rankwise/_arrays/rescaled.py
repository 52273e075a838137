"""A matrix with its rows and columns rescaled, formed a block at a time."""

from typing import Any

from .backend import Array, is_row_major
from .chunked import Chunked
from .dtypes import cast
from .sparse import Sparse
from .stand_in import StandIn


def rescaled(x: Array, rows: Array, columns: Array) -> Array:
    """diag(rows) x diag(columns), in the dtype of those factors, without a dense copy of x."""
    if isinstance(x, (Sparse, Chunked)):
        return x.rescaled(rows, columns)
    return Rescaled(x, rows, columns)


class Rescaled(StandIn):
    """The dense case."""

    def __init__(self, x: Array, rows: Array, columns: Array) -> None:
        super().__init__(x.shape, rows.dtype, x)
        self.x, self.rows, self.columns = x, rows, columns
        self.strides = (1, 0) if is_row_major(x) else (0, 1)

    @property
    def mT(self) -> "Rescaled":
        return Rescaled(self.x.mT, self.columns, self.rows)

    def __getitem__(self, index: tuple[Any, slice, slice]) -> Array:
        _, rows, _ = index
        block = cast(self.x[rows, :], self.dtype) * self.rows[rows, None]
        block *= self.columns
        return block
