"""The one solver loop: improve the factors, threshold and balance, drop the dead pairs."""

from collections.abc import Callable
from typing import Any, TypeAlias

from .._arrays.backend import Array, namespace
from .._arrays.blocks import spans
from .rescale import rescale

Improve: TypeAlias = Callable[[Array, Array], tuple[Array, Array, Any]]
"""(u, v) -> new arrays u and v, and the step eta that prices their pairs: a float, or one each."""

_STEPS_PER_LOOK = 32  # looking at the pairs makes a GPU wait


def descend(improve: Improve, u: Array, v: Array, lam: float, steps: int) -> tuple[Array, Array]:
    """The active pairs after this many steps. FloatingPointError if the factors overflow.

    A dead pair has no gradient and never returns, so it is safe to drop.
    """
    for block in spans(steps, _STEPS_PER_LOOK):
        if u.shape[1] == 0:
            break
        for _ in range(block.stop - block.start):
            u, v, eta = improve(u, v)
            u, v, keep, finite = rescale(u, v, eta, lam)
        if not finite:
            raise FloatingPointError("the factors overflowed")
        u, v = _kept(u, v, keep)
    return u, v


def _kept(u: Array, v: Array, keep: Array) -> tuple[Array, Array]:
    xp = namespace(u)
    (alive,) = xp.nonzero(keep)
    if alive.shape[0] == u.shape[1]:
        return u, v
    return xp.take(u, alive, axis=1), xp.take(v, alive, axis=1)
