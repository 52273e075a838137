"""Every metric from one decomposition."""

from typing import Any

from .._arrays.backend import Array, computing_on, namespace
from .._arrays.host import through_numpy
from .marchenko_pastur import mp_fit
from .power_law import power_law_fit
from .ranks import effective_rank, hard_rank, stable_rank
from .spectrum import as_spectrum


@through_numpy
def measure(w: Any, /) -> dict[str, Array]:
    """Every metric of a matrix, a stack of shape (..., m, n) or a `Spectrum`, by name.

    The three `pl_` values are NaN where the tail is too short to fit.

    >>> metrics = measure([[3, 0], [0, 4]])
    >>> float(metrics["frobenius_norm"]), int(metrics["hard_rank"])
    (5.0, 2)
    """
    values = as_spectrum(w)
    stable, bulk, tail = stable_rank(values), mp_fit(values), power_law_fit(values)
    with computing_on(values._scaled):
        s = values._relative
        xp = namespace(s)
        return {
            "stable_rank": stable,
            "effective_rank": effective_rank(values),
            "hard_rank": hard_rank(values),
            "mp_soft_rank": bulk.soft_rank,
            "mp_ks": bulk.ks,
            "mp_sigma": bulk.sigma,
            "mp_spikes": bulk.spikes,
            "pl_alpha": tail.alpha,
            "pl_xmin": tail.xmin,
            "pl_ks": tail.ks,
            "frobenius_norm": values._absolute(xp.sqrt(stable)),
            "spectral_norm": values._absolute(s[..., 0]),
            "nuclear_norm": values._absolute(xp.sum(s, axis=-1)),
        }
