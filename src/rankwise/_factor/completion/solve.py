"""The public solver for a matrix with missing entries."""

import warnings
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from ..._arrays.backend import computing_on, namespace
from ..._arrays.host import through_numpy
from ..._arrays.intake import as_count, as_number
from ..._arrays.missing import as_entries
from ..._arrays.observed import Entries
from ..._arrays.threads import beside_kernels
from ..problem import as_max_rank, check_rank
from ..progress import progress_bar
from ..result import Factorization, RankPath
from .frame import Frame
from .holdout import Holdout
from .loss import Loss
from .model import Model
from .path import Explorer
from .search import Found
from .start import Start, find_start

_OFFSETS = ("both", "columns", "none")
_TOLERANCE = 1e-5  # the squared change of a prediction in one look, over its squared error
_SWEEPS_PER_LOOK = 2
_MOST_LOOKS = 250
_ENOUGH_PAIRS = 32  # under a strong ridge, more pairs than the entries determine still help
_THIN = 10  # entries a line, under which finding no pair says little about x


@through_numpy
def complete(
    x: Any,
    /,
    *,
    lam: float | None = None,
    rank: int | None = None,
    max_rank: int | None = None,
    mu: float | None = None,
    offsets: Literal["both", "columns", "none"] | None = None,
    scale: bool | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Factorization:
    """Factors of x from its observed entries: over those, a minimum of

        |x - u v^T|^2 / 2 + mu (|u|_F^2 + |v|_F^2) / 2 + 2 lam rank.

    NaN and masked entries are missing, and so is whatever a sparse matrix does not store. Give at
    most one of `lam` and `rank`; `max_rank` caps the rank. The fit may add `offsets`, for "both"
    rows and columns or the "columns" alone, and may `scale` the columns to one spread. Whatever
    is None is chosen on held-out entries, and the result is then refitted to all of them.
    `complete(x).fill(x)` gives x back, an array or a data frame, with its holes filled.

    >>> rng = np.random.default_rng(0)
    >>> truth = rng.normal(size=(200, 3)) @ rng.normal(size=(3, 100))
    >>> fit = complete(np.where(rng.random(truth.shape) < 0.3, truth, np.nan))
    >>> fit.rank, np.allclose(fit.to_dense(), truth)
    (3, True)
    """
    if lam is not None and rank is not None:
        raise ValueError("give at most one of lam and rank")
    if offsets is not None and not (isinstance(offsets, str) and offsets in _OFFSETS):
        raise ValueError(f"offsets must be None or one of {_OFFSETS}, got {offsets!r}")
    if scale is not None and not isinstance(scale, (bool, np.bool_)):
        raise TypeError(f"scale must be None, True or False, not {type(scale).__name__}")
    lam, mu = (None if a is None else as_number(a, name) for a, name in ((lam, "lam"), (mu, "mu")))
    rank = None if rank is None else as_count(rank, "rank")
    max_rank, random = as_max_rank(max_rank), np.random.default_rng(as_count(seed, "seed"))
    entries = as_entries(x, "x")
    if len(entries) == 0:
        raise ValueError(f"x has no observed entries: all of its shape {entries.shape} is missing")
    check_rank(rank or 0, entries.shape)

    with (
        computing_on(entries.values),
        beside_kernels(entries.values),
        progress_bar(progress, "sweeps") as tick,
    ):
        frame = Frame(entries)
        del entries
        most = _most_pairs(frame.entries, lam, rank, max_rank)
        start = find_start(frame, offsets, scale, most, random, tick)
        fit = _solve(frame, start, lam, rank, mu, most, offsets is None, random)
    if fit.rank == max_rank != rank:
        fit = replace(fit, set_by=f"max_rank={max_rank}")
    chosen = lam is None and rank is None and max_rank != 0
    if doubt := _doubt(frame.entries, fit, start.found, chosen):
        warnings.warn(doubt, RuntimeWarning, stacklevel=3)
    return fit


def _most_pairs(entries: Entries, lam: float | None, rank: int | None, cap: int | None) -> int:
    """Unless a rank is given, the factors never dwarf the entries."""
    (m, n), count = entries.shape, len(entries)
    if rank is None:
        supported = lam is not None or count >= m + n - 1
        rank = max(_ENOUGH_PAIRS, 2 * count // (m + n)) if supported else 0
    return min(m, n, rank, rank if cap is None else cap)


def _solve(
    frame: Frame,
    start: Start,
    lam: float | None,
    rank: int | None,
    mu: float | None,
    most: int,
    offsets_optional: bool,
    random: np.random.Generator,
) -> Factorization:
    units, holdout, found = start
    unit, share = units.root**2, holdout.loss.count / len(units.entries)
    penalty = min((lam or 0.0) / unit / unit, len(units.entries) * holdout.mean_square)
    explorer = Explorer(holdout, found, None if mu is None else mu / unit, random)
    best = explorer.start(most, offsets_optional and units.scales is None)
    if lam is not None:
        best = explorer.by_lam(best, penalty * share, most)
        stages, lambdas, set_by = [best], [lam], f"lam={lam:g}"
    elif rank is not None:
        best = explorer.by_rank(best, most)
        stages, lambdas, set_by = [best], [0.0], f"rank={rank}"
    else:
        (best, stages), set_by = explorer.by_error(best, most), "held-out entries"
        lambdas = [price / share * unit * unit for price in explorer.lambdas(stages)]
    path = [frame.result(units, stage, at) for stage, at in zip(stages, lambdas, strict=True)]
    (lam,) = (at for stage, at in zip(stages, lambdas, strict=True) if stage is best)

    loss, model = Loss(holdout.all_entries(), holdout.tick), best.model
    if rank is not None:  # pairs that the training entries could not support get another chance
        model = model.grown(most, (best.error + holdout.floor) ** 0.25, random)
    model, converged = _refit(loss, holdout, model, best.mu, penalty)
    unresolved = (_TOLERANCE * best.error + holdout.floor) * sum(loss.shape)
    model = loss.prune(model, explorer.faded if rank is None else unresolved)
    fit = frame.result(units, best._replace(model=model), lam)
    return replace(fit, converged=converged, set_by=set_by, path=RankPath(tuple(path)))


def _refit(loss: Loss, holdout: Holdout, model: Model, mu: float, lam: float) -> tuple[Model, bool]:
    """Descend until the predictions rest, and say whether they did."""
    xp, before = namespace(model.u), model.residual(holdout.sample)
    for look in range(_MOST_LOOKS):
        model = loss.settle(model, mu, _SWEEPS_PER_LOOK, lam, relaxed=look > 0)
        after = model.residual(holdout.sample)
        if bool(xp.mean((after - before) ** 2) <= _TOLERANCE * xp.mean(after**2) + holdout.floor):
            return model, True
        before = after
    return model, False


def _doubt(entries: Entries, fit: Factorization, found: Found, chosen: bool) -> str:
    """What the user must know before trusting this fit, if anything."""
    (m, n), count = entries.shape, len(entries)
    seen = f"{count} observed entries in {m} rows and {n} columns"
    if chosen and count < m + n - 1:
        return f"{seen} are too few to support any rank: one pair has {m + n - 1} unknowns"
    if chosen and fit.rank == 0 and count < min(_THIN * (m + n), m * n / 2):
        return f"no pair predicts the held-out entries: {seen} may be too few to show one"
    if fit.mu == 0 and count < (unknowns := fit.rank * (m + n - fit.rank)):
        return f"{seen} are too few for rank {fit.rank} with mu=0: it has {unknowns} unknowns"
    if found.ambiguous and found.clear and fit.rank >= found.rank:
        return (
            "the observed entries form parts that overlap little, and the fit may have joined them "
            "wrongly: predictions far from those entries can be much worse than the held-out error"
        )
    if not fit.converged:
        sweeps = _MOST_LOOKS * _SWEEPS_PER_LOOK
        return (
            f"the fit did not converge in {sweeps} sweeps; a larger mu or a lower rank would help"
        )
    return ""
