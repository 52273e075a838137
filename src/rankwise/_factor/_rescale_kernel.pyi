from typing import Any

from numpy.typing import NDArray

def rescale(
    u: NDArray[Any],
    v: NDArray[Any],
    limits: float | NDArray[Any],
    balance: bool,
    keep: NDArray[Any],
) -> bool: ...
