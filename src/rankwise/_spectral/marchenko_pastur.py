"""Fit the Marchenko-Pastur law: split a spectrum into a bulk of noise and spikes of signal."""

import math
from dataclasses import dataclass
from typing import Any

from .._arrays.backend import Array, as_result, clip, computing_on, like, namespace
from .._arrays.dtypes import cast
from .._arrays.host import through_numpy
from .._arrays.intake import as_number, as_numbers
from .._arrays.scaling import ratio
from .display import describe
from .laws import MAX_ALPHA, MIN_ALPHA, bulk_cdf, bulk_edges, bulk_median, noise_edges
from .spectrum import Spectrum, as_spectrum

DEFAULT_ALPHA = 0.01

# Two corrections settle planted spikes. More would not stop on a heavy tail, where each one
# lowers the noise level and uncovers more "spikes".
_CORRECTIONS = 2
# The top of a bulk is under three times its median. Noise that is taken for rounding therefore
# lies wholly under the floor, and is never counted as spikes.
_TOP_OVER_MEDIAN = 3


@dataclass(frozen=True, eq=False, repr=False)
class MPFit:
    """A fitted Marchenko-Pastur law. Each field has shape (...), one value a matrix.

    sigma         the noise deviation of one entry
    lower, upper  the edges of the bulk of eigenvalues, sigma^2 (1 -+ sqrt(M / N))^2
    ks            the Kolmogorov-Smirnov distance of the bulk from the law; 1 if it is empty
    spikes        the number of eigenvalues above what the noise explains
    soft_rank     min(1, upper / e_1)
    """

    sigma: Array
    lower: Array
    upper: Array
    ks: Array
    spikes: Array
    soft_rank: Array

    def __repr__(self) -> str:
        return describe(self, vars(self))


@through_numpy
def mp_fit(w: Any, /, *, sigma: Any = None, alpha: float = DEFAULT_ALPHA) -> MPFit:
    """Fit the Marchenko-Pastur law to a matrix, a stack of shape (..., m, n) or a `Spectrum`.

    `sigma` is the noise deviation of one entry (a number, or one a matrix). By default it is
    estimated from the bulk, and then at most half of a noisy spectrum counts as spikes.
    Pure noise shows a spike with probability `alpha`.

    >>> import numpy as np
    >>> noise = np.random.default_rng(0).normal(scale=2, size=(400, 100))
    >>> fit = mp_fit(noise + 1)
    >>> int(fit.spikes), round(float(fit.sigma), 1)
    (1, 2.0)
    """
    alpha = as_alpha(alpha)
    values = as_spectrum(w)
    with computing_on(values._scaled):
        s = values._relative
        xp, long_side = namespace(s), values._long_side
        aspect = s.shape[-1] / long_side
        if sigma is None:
            variance, spikes = estimate_noise(values, alpha)
            sigma = values._absolute(xp.sqrt(variance[..., 0]))
        else:
            sigma = as_numbers(sigma, "sigma", values.shape[:-2], s) * xp.ones_like(s[..., 0])
            variance = ratio(sigma / values._unit, values._scaled[..., 0])[..., None] ** 2
            spikes = _count_spikes(_bearable_noise(values, alpha), variance)
        lower, upper = bulk_edges(aspect)
        return MPFit(
            sigma=as_result(sigma),
            lower=as_result((sigma * math.sqrt(lower)) ** 2),
            upper=as_result((sigma * math.sqrt(upper)) ** 2),
            ks=as_result(_ks_distance(s**2 / (variance * long_side), aspect)),
            spikes=as_result(spikes[..., 0]),
            soft_rank=as_result(clip(variance[..., 0] * (long_side * upper), high=1.0)),
        )


@through_numpy
def mp_soft_rank(w: Any, /) -> Array:
    """min(1, upper / e_1): near 1 for noise, near 0 under a dominant spike.

    Read it beside `mp_ks`, which says whether the bulk looks like noise at all.
    """
    return mp_fit(w).soft_rank


@through_numpy
def mp_ks(w: Any, /) -> Array:
    """The Kolmogorov-Smirnov distance between the bulk and the fitted law; 1 if it is empty."""
    return mp_fit(w).ks


def as_alpha(value: Any) -> float:
    alpha = as_number(value, "alpha")
    if not MIN_ALPHA <= alpha <= MAX_ALPHA:
        raise ValueError(f"alpha must lie between {MIN_ALPHA} and {MAX_ALPHA}, got {alpha}")
    return alpha


def estimate_noise(values: Spectrum, alpha: float) -> tuple[Array, Array]:
    """The noise variance of one entry over s_1^2, and the spike count, with shapes (..., 1).

    The median, which spikes barely move, gives a first count k. The energy beyond those k
    spikes, spread over its (m - k)(n - k) degrees of freedom, corrects it.
    """
    s = values._relative
    xp, long_side, count = namespace(s), values._long_side, s.shape[-1]
    energy, half, bearable = s * s, count // 2, _bearable_noise(values, alpha)
    position = xp.arange(count, dtype=s.dtype, device=s.device)
    noisy = s[..., half, None] * _TOP_OVER_MEDIAN > values._floor

    rests = xp.flip(xp.cumulative_sum(xp.flip(energy, axis=-1), axis=-1), axis=-1)
    beyond = rests / ((long_side - position) * (count - position))
    # Left out of the noise, a borderline value would lower the very edge that it must cross.
    doubtful = bearable[..., :half] <= beyond[..., :half]
    corrected = xp.where(doubtful, beyond[..., :half], beyond[..., 1 : half + 1])
    corrected = xp.concat([beyond[..., :1], corrected], axis=-1)  # for 0 to `half` spikes

    middle = energy[..., half, None] + energy[..., (count - 1) // 2, None]
    variance = middle / (2 * long_side * bulk_median(count / long_side))
    for _ in range(_CORRECTIONS):
        k = _count_spikes(bearable[..., :half], variance)
        variance = xp.take_along_axis(corrected, k, axis=-1)
    variance = xp.where(noisy, variance, 0.0)
    spikes = _count_spikes(bearable, variance)
    return variance, xp.where(noisy & (spikes > half), half, spikes)


def _bearable_noise(values: Spectrum, alpha: float) -> Array:
    """The variance under which each value clears its noise edge; 0 under the rounding floor."""
    s, (m, n) = values._relative, values.shape[-2:]
    edges = like(noise_edges(m, n, alpha, values._complex), s)
    return namespace(s).where(s > values._floor, s * s / edges, 0.0)


def _count_spikes(bearable: Array, variance: Array) -> Array:
    """How many leading values in a row stand out from noise of this variance."""
    xp = namespace(bearable)
    misses = xp.cumulative_sum(cast(bearable <= variance, bearable.dtype), axis=-1)
    return xp.count_nonzero(misses == 0, axis=-1, keepdims=True)


def _ks_distance(e: Array, aspect: float) -> Array:
    """For descending eigenvalues in units of sigma^2. Where sigma is 0, none is in the bulk."""
    xp = namespace(e)
    lower, upper = bulk_edges(aspect)
    inside = (e >= lower) & (e <= upper)
    at_or_above = xp.cumulative_sum(cast(inside, e.dtype), axis=-1)
    size = at_or_above[..., -1:]
    gap = bulk_cdf(e, aspect) - (size - at_or_above) / size  # just before each step of 1 / size
    distance = xp.max(xp.where(inside, xp.maximum(gap, 1 / size - gap), 0.0), axis=-1)
    return xp.where(size[..., 0] > 0, distance, 1.0)
