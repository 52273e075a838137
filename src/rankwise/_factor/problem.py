"""Intake of the arguments that the solvers share."""

from itertools import pairwise
from typing import Any

from .._arrays.backend import Array, computing_on, to_host
from .._arrays.dtypes import widen
from .._arrays.intake import as_array, as_count, as_number, check_finite, check_together
from .pairs import as_factors
from .result import Factorization

MISSING_ADVICE = "; to factor a matrix with missing entries, use rankwise.complete"


def check_fit(u: Array, v: Array, x: Array, name: str) -> None:
    """Raise unless u v^T can be compared with x."""
    check_together(u, x, (name, "x"))
    if (u.shape[0], v.shape[0]) != tuple(x.shape):
        raise ValueError(
            f"{name} must have {x.shape[0]} and {x.shape[1]} rows to match x of shape "
            f"{tuple(x.shape)}, got shapes {tuple(u.shape)} and {tuple(v.shape)}"
        )


def as_init(init: Any, x: Array, max_rank: int | None) -> tuple[Array, Array]:
    if isinstance(init, Factorization):
        init = init.u, init.v
    if not isinstance(init, (tuple, list)) or len(init) != 2:
        raise TypeError("init must be a pair (u, v) or a Factorization")
    names = "init[0]", "init[1]"
    u, v = as_factors(init[0], init[1], names)
    check_fit(u, v, x, "init")
    if max_rank is not None and u.shape[1] > max_rank:
        raise ValueError(f"init has {u.shape[1]} pairs, more than max_rank={max_rank}")
    for side, name in zip((u, v), names, strict=True):
        check_finite(side, name)
    return u, v


def check_rank(rank: int, shape: tuple[int, ...]) -> None:
    if rank > min(shape):
        raise ValueError(f"rank must be at most {min(shape)} for x of shape {tuple(shape)}")


def as_max_rank(max_rank: Any) -> int | None:
    return None if max_rank is None else as_count(max_rank, "max_rank")


def as_lambdas(lambdas: Any) -> list[float]:
    array = as_array(lambdas, "lambdas")
    if array.ndim != 1 or array.shape[0] == 0:
        raise ValueError(f"lambdas must be a list of one or more numbers, got shape {array.shape}")
    with computing_on(array):
        values = [as_number(lam, "lambdas") for lam in to_host(widen(array)).tolist()]
    for first, second in pairwise(values):
        if first > second:
            raise ValueError(f"lambdas must be sorted in rising order, got {first} before {second}")
    return values
