"""The difference of two matrices, formed a block at a time."""

from typing import Any

from .backend import Array, like, placement, to_host
from .dtypes import widen, working_dtype
from .stand_in import StandIn


class Difference(StandIn):
    """a - b in wide precision, beside a. The other may lie in any library, on any device."""

    def __init__(self, a: Array, b: Array) -> None:
        super().__init__(a.shape, like(0, a, working_dtype(a)).dtype, a)
        self.a, self.b = a, b

    @property
    def mT(self) -> "Difference":
        return Difference(self.a.mT, self.b.mT)

    def sides(self, index: Any) -> tuple[Array, Array]:
        a = widen(self.a[index])
        return a, moved_beside(widen(self.b[index]), a)

    def __getitem__(self, index: Any) -> Array:
        a, b = self.sides(index)
        return a - b


def moved_beside(x: Array, other: Array) -> Array:
    """x, copied through the host if it is not in the library and on the device of `other`."""
    return x if placement(x) == placement(other) else like(to_host(x).copy(), other)
