"""Measure how many directions of a matrix carry signal, and factor it at that rank.

measure(w)                   every rank of a matrix, and the fits to its spectrum
scan(model, minus=base)      the same for each layer, or for what fine-tuning changed
factorize(x, shrink=True)    the signal in x without its noise; `.to_dense()` is the matrix
complete(x).fill(x)          x with its missing entries filled

Plots are in `rankwise.plot`, and estimators in `rankwise.sklearn`.
"""

import concurrent.futures.thread  # noqa: F401  # which cannot load once the main thread has ended
from importlib import import_module
from typing import TYPE_CHECKING

# Each module loads when one of its names is first used.
_MODULES = {
    "._checkpoints.report": ["Report"],
    "._checkpoints.scan": ["scan"],
    "._factor.completion.solve": ["complete"],
    "._factor.fixed_step": ["factor_step"],
    "._factor.pairs": ["balance", "joint_prune", "threshold_and_balance"],
    "._factor.path": ["rank_path"],
    "._factor.result": ["Factorization", "RankPath"],
    "._factor.solve": ["factorize"],
    "._spectral.marchenko_pastur": ["MPFit", "mp_fit", "mp_ks", "mp_soft_rank"],
    "._spectral.measure": ["measure"],
    "._spectral.power_law": ["PowerLawFit", "power_law_fit"],
    "._spectral.ranks": ["effective_rank", "hard_rank", "stable_rank"],
    "._spectral.signal": ["signal_rank"],
    "._spectral.spectrum": ["Spectrum", "spectrum"],
}

if TYPE_CHECKING:
    from ._checkpoints.report import Report as Report
    from ._checkpoints.scan import scan as scan
    from ._factor.completion.solve import complete as complete
    from ._factor.fixed_step import factor_step as factor_step
    from ._factor.pairs import balance as balance
    from ._factor.pairs import joint_prune as joint_prune
    from ._factor.pairs import threshold_and_balance as threshold_and_balance
    from ._factor.path import rank_path as rank_path
    from ._factor.result import Factorization as Factorization
    from ._factor.result import RankPath as RankPath
    from ._factor.solve import factorize as factorize
    from ._spectral.marchenko_pastur import MPFit as MPFit
    from ._spectral.marchenko_pastur import mp_fit as mp_fit
    from ._spectral.marchenko_pastur import mp_ks as mp_ks
    from ._spectral.marchenko_pastur import mp_soft_rank as mp_soft_rank
    from ._spectral.measure import measure as measure
    from ._spectral.power_law import PowerLawFit as PowerLawFit
    from ._spectral.power_law import power_law_fit as power_law_fit
    from ._spectral.ranks import effective_rank as effective_rank
    from ._spectral.ranks import hard_rank as hard_rank
    from ._spectral.ranks import stable_rank as stable_rank
    from ._spectral.signal import signal_rank as signal_rank
    from ._spectral.spectrum import Spectrum as Spectrum
    from ._spectral.spectrum import spectrum as spectrum
else:
    __all__ = sorted(name for names in _MODULES.values() for name in names)

    def __getattr__(name: str) -> object:
        if name in ("plot", "sklearn"):
            return import_module(f".{name}", __name__)
        for module, names in _MODULES.items():
            if name in names:
                return globals().setdefault(name, getattr(import_module(module, __name__), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
