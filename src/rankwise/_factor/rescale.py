"""Threshold and balance, in the array API, and the one place that picks the kernel instead."""

import math
from typing import Any

import numpy as np

from .._arrays.backend import Array, clip, computing_on, namespace, uses_kernel
from .._arrays.dtypes import cast, widen
from .._arrays.scaling import safe_limit
from . import _rescale_kernel

_KERNEL_DTYPES = {np.dtype(np.float32), np.dtype(np.float64)}


def rescale(
    u: Array, v: Array, eta: Any, lam: float, balanced: bool = True, overwrite: bool = True
) -> tuple[Array, Array, Array, Any]:
    """Threshold, and balance if asked, without checks: u, v, keep, and whether all was finite.

    A pair that is not finite is never pruned, so a solver cannot mistake divergence for rank 0.
    With `overwrite`, finite u and v may be changed and returned.
    """
    if not uses_kernel(u):
        with computing_on(u):
            return _rescale(u, v, eta, lam, balanced)
    if not (overwrite and u.flags.carray and v.flags.carray):
        u, v = u.copy(), v.copy()
    keep = np.empty(u.shape[1], np.bool_)
    finite = _rescale_kernel.rescale(u, v, 4 * (eta * lam), balanced, keep)
    if not finite:
        keep[:] = True
    return u, v, keep, finite


def is_ready_for_kernel(u: Any, v: Any) -> bool:
    """Whether u and v would pass the intake, and the kernel can change them where they lie."""
    return (
        uses_kernel(u)
        and uses_kernel(v)
        and u.dtype is v.dtype
        and u.dtype in _KERNEL_DTYPES
        and u.ndim == v.ndim == 2
        and u.shape[1] == v.shape[1]
        and u.size * v.size > 0
        and u.flags.carray
        and v.flags.carray
    )


def _rescale(
    u: Array, v: Array, eta: Any, lam: float, balanced: bool
) -> tuple[Array, Array, Array, Array]:
    xp = namespace(u)
    (u_sums, u_units), (v_sums, v_units) = _measure_columns(u), _measure_columns(v)
    finite = xp.isfinite(u_sums + v_sums)
    if lam == 0:
        keep = u_sums + v_sums > 0
    else:
        # Compare in units of a power of two near the limit: exact, and never out of range.
        scale = math.sqrt(lam) * (math.sqrt(eta) if isinstance(eta, float) else 1.0)
        tiny = float(xp.finfo(u_sums.dtype).smallest_normal)
        unit = 2.0 ** math.floor(math.log2(min(max(scale, tiny), 1 / tiny)))
        u_scale, v_scale = u_units / unit, v_units / unit
        limit = 4 * (eta * (lam / unit / unit))
        keep = u_sums * u_scale * u_scale + v_sums * v_scale * v_scale > limit
    keep = keep | ~finite
    u_factors = v_factors = cast(keep, u_sums.dtype)
    if balanced:
        a = xp.sqrt(xp.sqrt(v_sums) / xp.sqrt(u_sums)) * (xp.sqrt(v_units) / xp.sqrt(u_units))
        tiny = float(xp.finfo(u.dtype).smallest_normal)
        a = xp.where((u_sums > 0) & (v_sums > 0), clip(a, tiny, 1 / tiny), 1.0)
        u_factors, v_factors = u_factors * a, v_factors / a
    return u * cast(u_factors, u.dtype), v * cast(v_factors, v.dtype), keep, xp.all(finite)


def _measure_columns(x: Array) -> tuple[Array, Array]:
    """(sums, units) with |x_j|^2 = sums_j units_j^2. The units are powers of two."""
    xp, wide = namespace(x), widen(x)
    if wide.dtype != x.dtype:  # squares of float32 always fit float64
        sums = xp.sum(wide * wide, axis=0)
        return sums, xp.ones_like(sums)
    peaks, limit = xp.max(xp.abs(x), axis=0), safe_limit(x)
    units = xp.where(peaks > limit, limit**2, xp.ones_like(peaks))
    units = xp.where(peaks < 1 / limit, limit**-2, units)
    return xp.sum((x / units) ** 2, axis=0), units
