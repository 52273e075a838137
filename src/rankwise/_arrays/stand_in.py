"""What a matrix that is no array must offer, for the algorithms to take it as one."""

from .backend import Array, DType, Namespace, namespace


class StandIn:
    """Subclasses add `mT`, and `x[..., rows, :]` for a block of rows, or their own way to fold.

    Results end up in the library and on the device of `sample`.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DType, sample: Array) -> None:
        self.shape, self.ndim, self.dtype = shape, len(shape), dtype
        self.device, self._sample = sample.device, sample

    def __array_namespace__(self, api_version: str | None = None) -> Namespace:
        return namespace(self._sample)


def is_plain(x: Array) -> bool:
    """Whether x is a real array of its library, and not one of our stand-ins."""
    return not isinstance(x, StandIn)
