"""Fit a power law to the largest eigenvalues, after Clauset, Shalizi and Newman (2009)."""

import math
from dataclasses import dataclass
from typing import Any

from .._arrays.backend import Array, as_result, clip, computing_on, index_dtype, namespace
from .._arrays.dtypes import cast, eps_of
from .._arrays.host import through_numpy
from .._arrays.intake import as_count
from .accuracy import tolerance
from .display import describe
from .spectrum import Spectrum, as_spectrum

MIN_TAIL = 10

_PROBES = 16  # points of a tail that give a lower bound on its distance
_BATCH = 16  # tails whose distance is found at once
_ALL_AT_ONCE = 2**13  # gaps: fewer are quicker to find than to rule out


@dataclass(frozen=True, eq=False, repr=False)
class PowerLawFit:
    """The density e^-alpha, fitted to the eigenvalues e >= xmin. Each field has shape (...).

    alpha      the exponent, 1 + n / sum(ln(e / xmin)); never clamped
    xmin       the smallest eigenvalue of the tail
    ks         the Kolmogorov-Smirnov distance of the tail from the law
    tail_size  n, the number of eigenvalues in the tail
    stderr     the standard error of alpha, (alpha - 1) / sqrt(n)

    Where the tail is too short to fit, `tail_size` is 0 and the other fields are NaN.
    """

    alpha: Array
    xmin: Array
    ks: Array
    tail_size: Array
    stderr: Array

    def __repr__(self) -> str:
        return describe(self, vars(self))


@through_numpy
def power_law_fit(w: Any, /, *, min_tail: int = MIN_TAIL) -> PowerLawFit:
    """Fit a power law to the eigenvalues of a matrix, a stack (..., m, n) or a `Spectrum`.

    Of all tails of `min_tail` eigenvalues or more, the one closest to its own maximum-likelihood
    law is chosen. Eigenvalues that rounding could have produced take no part.

    >>> import numpy as np
    >>> fit = power_law_fit(np.diag(np.arange(1, 501) ** -0.25))
    >>> round(float(fit.alpha), 1), int(fit.tail_size)
    (3.0, 500)
    >>> int(power_law_fit(np.diag([3, 2, 1])).tail_size)
    0
    """
    min_tail = as_count(min_tail, "min_tail", least=2)
    values = as_spectrum(w)
    with computing_on(values._scaled):
        xp, top = namespace(values._scaled), values._scaled[..., 0]
        if min(values.shape[-2:]) < min_tail:
            alpha, xmin, ks, stderr = (as_result(top * math.nan) for _ in range(4))
            none = xp.zeros(top.shape, dtype=index_dtype(top), device=top.device)
            return PowerLawFit(alpha, xmin, ks, as_result(none), stderr)
        tails = _Tails(values, min_tail)
        last, ks = tails.closest()
        slope, s = _pick(tails.slope, last)[..., 0], _pick(values._relative, last)[..., 0]
        size, ks = last[..., 0] + 1, ks[..., 0]
        fitted = ks < math.inf
        one = as_result(xp.where(fitted, xp.ones_like(ks), math.nan))  # NaN where there is no fit
        return PowerLawFit(
            alpha=one + slope,
            xmin=one * values._absolute(s / math.sqrt(values._long_side)) ** 2,
            ks=one * ks,
            tail_size=as_result(xp.where(fitted, size, 0)),
            stderr=one * slope / xp.sqrt(cast(size, ks.dtype)),
        )


class _Tails:
    """Every tail e_1, ..., e_n of a spectrum, indexed by the position of its last value."""

    def __init__(self, values: Spectrum, min_tail: int) -> None:
        s = values._relative
        xp = namespace(s)
        real = s > values._floor
        self.logs = 2 * xp.log(xp.where(real, s, 1.0))
        self.size = xp.arange(1, s.shape[-1] + 1, dtype=s.dtype, device=s.device)
        self.slope = self.size / (xp.cumulative_sum(self.logs, axis=-1) - self.size * self.logs)
        # Equal values make one step of the empirical distribution, at the last of them.
        # Rounding parts them, and the more so the smaller they are.
        following = xp.concat([s[..., 1:], 0 * s[..., :1]], axis=-1)
        eps = eps_of(s)
        apart = clip(100 * eps / (s * s), eps**0.75, max(eps**0.75, tolerance(values._eps)))
        self.is_step = s - following > s * apart
        is_spread = 1 - s > values._floor
        self.allowed = real & self.is_step & is_spread & (self.size >= min_tail)

    def closest(self) -> tuple[Array, Array]:
        """The best tail and its distance, which is infinite if none is allowed: shapes (..., 1).

        All M distances cost M^2, so they are found in the order of a cheap lower bound, until the
        bound rules out the rest.
        """
        xp = namespace(self.logs)
        if math.prod(self.logs.shape) * self.logs.shape[-1] <= _ALL_AT_ONCE:
            distances = self._distances(self.logs, self.slope, self.size, self.allowed)
            best = xp.argmin(distances, axis=-1, keepdims=True)
            return best, _pick(distances, best)
        bounds = self._lower_bounds()
        order = xp.argsort(bounds, axis=-1)
        bounds, count = _pick(bounds, order), order.shape[-1]
        best, least = order[..., :1], xp.full_like(bounds[..., :1], math.inf)
        for start in range(0, count, _BATCH):
            if not bool(xp.any(bounds[..., start, None] < least)):
                break
            batch = order[..., start : min(start + _BATCH, count)]
            logs, slope, allowed = (_pick(a, batch) for a in (self.logs, self.slope, self.allowed))
            found = self._distances(logs, slope, cast(batch + 1, logs.dtype), allowed)
            distances = xp.concat([least, found], axis=-1)
            winner = xp.argmin(distances, axis=-1, keepdims=True)
            best, least = _pick(xp.concat([best, batch], axis=-1), winner), _pick(distances, winner)
        return best, least

    def _lower_bounds(self) -> Array:
        """For each tail, the widest gap at a few evenly spread points."""
        xp, logs = namespace(self.logs), self.logs
        shares = xp.arange(0.5, _PROBES, dtype=logs.dtype, device=logs.device) / _PROBES
        position = xp.floor(shares[:, None] * self.size)
        index = cast(xp.reshape(position, (-1,)), xp.argmax(self.size).dtype)
        at_probes, is_step = (
            xp.reshape(xp.take(a, index, axis=-1), (*logs.shape[:-1], *position.shape))
            for a in (logs, self.is_step)
        )
        excess = at_probes - logs[..., None, :]
        gaps = _gap(excess, self.slope[..., None, :], (position + 1) / self.size)
        return xp.where(self.allowed, xp.max(xp.where(is_step, gaps, 0.0), axis=-2), math.inf)

    def _distances(self, logs: Array, slope: Array, size: Array, allowed: Array) -> Array:
        """Of the tails that have these last values, slopes and sizes."""
        xp, size = namespace(logs), size[..., None]
        excess = xp.abs(self.logs[..., None, :] - logs[..., None])
        gaps = _gap(excess, slope[..., None], self.size / size)
        counted = self.is_step[..., None, :] & (self.size <= size)
        return xp.where(allowed, xp.max(xp.where(counted, gaps, 0.0), axis=-1), math.inf)


def _gap(excess: Array, slope: Array, share: Array) -> Array:
    """|P(E >= e) - share of the tail that is >= e|, for excess = ln(e / xmin)."""
    xp = namespace(excess)
    return xp.abs(xp.exp(-slope * excess) - share)


def _pick(x: Array, index: Array) -> Array:
    return namespace(x).take_along_axis(x, index, axis=-1)
