"""Find the pairs that stand above the noise, whose size is not known beforehand.

A block of pairs is annealed from a random start, and grows when it is full. Pairs that are
strong and yet of no use to the held-out entries are then taken out.
"""

from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from ..._arrays.backend import like, to_host
from .annealing import Annealing
from .holdout import Holdout
from .joins import is_loosely_joined
from .loss import improve_rows
from .model import Model, orthogonalise

_FIRST_BLOCK = 14  # with an offset and the target, this fills the kernel's vectors
_GAP, _CLEAR = 2.5, 4.0  # ratios of neighbouring values: a likely gap, and one beyond doubt
_MADE_UP, _GONE = 0.8, 1e-6  # what remains of the error that dropping a pair adds
_TRIES = 5
_LEAST_STARTS, _MOST_STARTS = 5, 10  # where the entries are loosely joined
_UNSEEN = 0.2  # of its value in all the rows: the fullest ones do without this pair


class Found(NamedTuple):
    model: Model
    """The whole block, strongest pair first."""
    rank: int
    """How many pairs stand above the noise."""
    noise: float
    """The variance of the noise in one entry."""
    clear: bool
    """Whether a wide gap parts those pairs from the rest."""
    at_rest: bool
    """False if the error was still falling when the sweeps ran out."""
    ambiguous: bool
    """Whether a strong pair is all but redundant: a sign of a local minimum."""


def search(holdout: Holdout, offsets: str, most: int, random: np.random.Generator) -> Found:
    """The block stops growing once it has `most` pairs."""
    runs = [_anneal(holdout, offsets, most, random)]
    run, ambiguous = runs[0]
    if run.rank > 1 and is_loosely_joined(holdout.loss):
        # Parts can be joined wrongly and still fit every entry, at the price of extra pairs.
        agreeing = 1
        while len(runs) < (_LEAST_STARTS if agreeing > 1 else _MOST_STARTS):
            runs.append(_anneal(holdout, offsets, most, random))
            if _is_simpler_or_better(runs[-1][0], run):
                run, ambiguous = runs[-1]
            agreeing = sum(not _is_simpler_or_better(run, other) for other, _ in runs)
        ambiguous = ambiguous or agreeing == 1
    rank, sizes = run.rank, run.sizes
    clear = rank > 0 and sizes[rank - 1] > _CLEAR * sizes[rank:].max(initial=1)
    return Found(run.trial().model, rank, float(run.noise), bool(clear), run.at_rest, ambiguous)


def _anneal(
    holdout: Holdout, offsets: str, most: int, random: np.random.Generator
) -> tuple[Annealing, bool]:
    """One run from a random start, and whether it is ambiguous."""
    run, side = Annealing(holdout, offsets), min(holdout.loss.shape)
    run.grow(min(_FIRST_BLOCK, side), random)
    while run.rest(until_full=run.model.rank < min(most, side)):
        run.grow(min(_next_block(run.model.rank), side), random)
    return _without_redundant(_through_fullest(_without_noisy(run)))


def _is_simpler_or_better(run: Annealing, other: Annealing) -> bool:
    holdout, first, second = run.holdout, run.trial(), other.trial()
    if run.rank < other.rank:
        return not holdout.is_better(second, first, 2.0)
    return first.error < second.error / 2 and holdout.is_better(first, second, 2.0)


def _next_block(pairs: int) -> int:
    """Half as many again, in whole tiles of the kernel."""
    return pairs + 8 * max(1, round(pairs / 16))


def _as_good(run: Annealing, other: Annealing) -> bool:
    return not run.holdout.is_better(other.trial(), run.trial(), 1.0)


def _without_noisy(run: Annealing) -> Annealing:
    """Outliers and noisy lines rise above the edge. Cut at a gap, if what follows is of no use."""
    sizes, error = run.sizes[: run.rank], run.trial().error
    for rank in 1 + np.flatnonzero(sizes[:-1] > _GAP * sizes[1:]):
        fewer = run.branch(run.model.leading(int(rank)))
        if fewer.trial().error < _GAP * error:
            fewer.rest()
            if _as_good(fewer, run):
                return fewer
    return run


def _through_fullest(run: Annealing) -> Annealing:
    """Parts of x that share few entries can each get pairs of their own, which fit as well.

    The rows or columns that reach into all the parts show the true rank, and how the parts line up.
    """
    if run.rank < 2:
        return run
    loss, model = run.holdout.loss, run.trial().model.leading(run.rank)
    values = run.sizes[: run.rank] * float(run.edge)
    for lines, side, weights in (
        (loss.rows, model, run.col_weights),
        (loss.cols, model.T, run.row_weights),
    ):
        fullest = lines.counts >= np.sort(lines.counts)[-2 * model.rank - 2 :][0]
        a, s, b = orthogonalise(side.u, side.v, like(fullest / fullest.sum(), side.u), weights)
        rank = int(np.sum(to_host(s) > _UNSEEN * values))
        if 0 < rank < model.rank:
            seen = side.turned(a, s, b).leading(rank)
            merged = improve_rows(lines, seen, float(run.noise) / values[0], 1.0)
            fewer = run.branch(merged if side is model else merged.T)
            fewer.rest()
            if _as_good(fewer, run):
                return fewer
    return run


def _without_redundant(run: Annealing) -> tuple[Annealing, bool]:
    """Drop the strong pairs that the others make up for, and say whether one had to stay.

    Without it the fit may fall into a poor local minimum, so its neighbours are tried in its place.
    """
    error, kept = run.trial().error, run
    while kept.rank > 1 and kept.sizes[kept.rank - 1] > _CLEAR:
        model = kept.model.leading(kept.rank)
        fewer = kept.branch(model.without(model.rank - 1))
        cost = fewer.trial().error - error
        fewer.look()
        if fewer.trial().error - error > _MADE_UP * cost:
            break
        others = (kept.branch(model.without(j)) for j in reversed(range(model.rank - 1)))
        for candidate in islice(chain([fewer], others), _TRIES):
            candidate.rest()
            if _as_good(candidate, run) or candidate.trial().error - error < _GONE * cost:
                kept = candidate
                break
        else:
            return kept, True
    return kept, False
