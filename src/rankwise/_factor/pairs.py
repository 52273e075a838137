"""The public functions on the column pairs (u_j, v_j) of two factors."""

from functools import partial
from typing import Any

from .._arrays.backend import Array, computing_on, is_writable
from .._arrays.dtypes import cast, dtype_name, is_floating, promote
from .._arrays.host import mark_changed, through_numpy
from .._arrays.intake import as_number, as_numbers, as_real_matrix, check_factors, check_finite
from .rescale import is_ready_for_kernel, rescale


@through_numpy
def joint_prune(u: Array, v: Array, /, eta: Any, lam: float) -> tuple[Array, Array, Array]:
    """Keep pair j if and only if |u_j|^2 + |v_j|^2 > 4 eta lam, and zero the rest.

    This is the proximal map, with step eta, of the penalty 2 lam (number of active pairs).
    Returns new u and v of the same shapes, and `keep`, one boolean a pair.

    >>> joint_prune([[3.0, 1.0]], [[4.0, 1.0]], 1, 1)
    (array([[3., 0.]]), array([[4., 0.]]), array([ True, False]))
    """
    u, v = promote(*as_factors(u, v))
    return _rescale_checked(u, v, _as_eta(eta, u), as_number(lam, "lam"), balanced=False)


@through_numpy
def balance(u: Array, v: Array, /) -> tuple[Array, Array]:
    """u_j a_j and v_j / a_j with a_j = sqrt(|v_j| / |u_j|): the same product, and equal norms.

    A pair with a zero column is left alone.

    >>> balance([[1.0]], [[4.0]])
    (array([[2.]]), array([[2.]]))
    """
    u, v = promote(*as_factors(u, v))
    return _rescale_checked(u, v, 1.0, 0.0)[:2]


def threshold_and_balance(
    u: Array, v: Array, /, eta: Any, lam: float, *, inplace: bool = False
) -> tuple[Array, Array, Array]:
    """`joint_prune`, then `balance`, fused. Returns u, v and `keep`.

    `eta` is a number or one value a pair. With `inplace=True` the results are written into u
    and v, which may be PyTorch parameters, and those same objects are returned.
    """
    if not inplace:
        return _on_copies(u, v, eta, lam)
    if is_ready_for_kernel(u, v):  # on small factors the intake would outweigh the work
        return _rescale_checked(u, v, _as_eta(eta, u), as_number(lam, "lam"), overwrite=True)
    keep = _in_place(u, v, eta, lam)
    mark_changed(u)
    mark_changed(v)
    return u, v, keep


@through_numpy
def _on_copies(u: Any, v: Any, eta: Any, lam: float) -> tuple[Array, Array, Array]:
    u, v = promote(*as_factors(u, v))
    return _rescale_checked(u, v, _as_eta(eta, u), as_number(lam, "lam"))


@partial(through_numpy, writes=True)
def _in_place(u: Any, v: Any, eta: Any, lam: float) -> Array:
    left, right = as_factors(u, v)
    eta, lam = _as_eta(eta, left), as_number(lam, "lam")
    _check_writable(u, left, "u")
    _check_writable(v, right, "v")
    working_u, working_v = promote(left, right)
    new_left, new_right, keep = _rescale_checked(working_u, working_v, eta, lam, overwrite=True)
    if new_left is not left or new_right is not right:
        with computing_on(left):
            left[...] = cast(new_left, left.dtype)
            right[...] = cast(new_right, right.dtype)
    return keep


def as_factors(u: Any, v: Any, names: tuple[str, str] = ("u", "v")) -> tuple[Array, Array]:
    u, v = as_real_matrix(u, names[0], min_columns=0), as_real_matrix(v, names[1], min_columns=0)
    check_factors(u, v, names)
    return u, v


def _as_eta(eta: Any, u: Array) -> Any:
    if type(eta) is float:
        return as_number(eta, "eta", positive=True)
    with computing_on(u):
        return as_numbers(eta, "eta", (u.shape[1],), u, positive=True)


def _check_writable(given: Any, x: Array, name: str) -> None:
    if not is_floating(x) or not (given is x or hasattr(given, "dtype")):
        kind = dtype_name(x) if hasattr(given, "dtype") else type(given).__name__
        raise TypeError(f"inplace=True needs {name} to be an array of floats, not {kind}")
    if not is_writable(x):
        raise ValueError(f"inplace=True needs {name} to be writable, and it is read-only")


def _rescale_checked(
    u: Array, v: Array, eta: Any, lam: float, balanced: bool = True, overwrite: bool = False
) -> tuple[Array, Array, Array]:
    """`rescale`, which finds out for free whether u and v need the check for NaN."""
    new_u, new_v, keep, finite = rescale(u, v, eta, lam, balanced, overwrite)
    if not finite:
        with computing_on(u):
            check_finite(u, "u")
            check_finite(v, "v")
    return new_u, new_v, keep
