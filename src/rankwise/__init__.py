"""Measure how many directions of a matrix carry signal, and factor it at that rank."""

from ._checkpoints.report import Report
from ._checkpoints.scan import scan
from ._factor.completion.solve import complete
from ._factor.fixed_step import factor_step
from ._factor.pairs import balance, joint_prune, threshold_and_balance
from ._factor.path import rank_path
from ._factor.result import Factorization, RankPath
from ._factor.solve import factorize
from ._spectral.marchenko_pastur import MPFit, mp_fit, mp_ks, mp_soft_rank
from ._spectral.measure import measure
from ._spectral.power_law import PowerLawFit, power_law_fit
from ._spectral.ranks import effective_rank, hard_rank, stable_rank
from ._spectral.signal import signal_rank
from ._spectral.spectrum import Spectrum, spectrum

__all__ = [
    "Factorization",
    "MPFit",
    "PowerLawFit",
    "RankPath",
    "Report",
    "Spectrum",
    "balance",
    "complete",
    "effective_rank",
    "factor_step",
    "factorize",
    "hard_rank",
    "joint_prune",
    "measure",
    "mp_fit",
    "mp_ks",
    "mp_soft_rank",
    "power_law_fit",
    "rank_path",
    "scan",
    "signal_rank",
    "spectrum",
    "stable_rank",
    "threshold_and_balance",
]
