"""Search x as it is, or with scaled columns, and keep the fit that the held-out entries favour."""

import math
from typing import NamedTuple

import numpy as np

from ..._arrays.backend import Array, namespace
from ..._arrays.dtypes import storage_eps
from ..._linalg.subspace import Tick
from .frame import Frame
from .holdout import TINY, Holdout, Split
from .search import Found, search
from .units import Units

_LEAST_PER_COLUMN = 10  # entries in a typical column, for its scale to be worth estimating
_LEAST_IN_A_TABLE = 3  # which is mostly full, and whose columns often differ in their units
# In units of `_surprise`: a gain that is worth a second search, scales that are far from equal,
# and a fit that leaves nothing to gain.
_PROMISING, _UNEQUAL, _EXACT = 0.1, 0.7, math.log(1e-9)


class Start(NamedTuple):
    units: Units
    holdout: Holdout
    found: Found


def find_start(
    frame: Frame,
    offsets: str | None,
    scale: bool | None,
    most: int,
    random: np.random.Generator,
    tick: Tick,
) -> Start:
    """Unless `offsets` says otherwise, scaled columns are a table's, whose rows have none."""
    entries, counts = frame.entries, frame.cols.counts
    split, units, typical = Split.draw(len(entries), random), Units.of(entries), np.median(counts)

    def searched(units: Units, usual_offsets: str) -> Start:
        rounding = units.rounding(storage_eps(entries.values), entries.at(split.sample))
        holdout = Holdout(units.entries, split, rounding, tick)
        return Start(units, holdout, search(holdout, offsets or usual_offsets, most, random))

    if scale:
        return searched(units.scaled(split, counts, offsets != "none"), "columns")
    plain = searched(units, "both")
    is_table = 2 * len(entries) > math.prod(entries.shape)
    if scale is not None or typical < (_LEAST_IN_A_TABLE if is_table else _LEAST_PER_COLUMN):
        return plain
    scaled = units.scaled(split, counts, offsets != "none")
    xp = namespace(scaled.scales)
    if len(entries) < TINY and float(xp.max(scaled.scales) / xp.min(scaled.scales)) > 10:
        return searched(scaled, "columns")  # the held-out entries are too few to notice
    scales = xp.take(scaled.scales, plain.holdout.held_out.cols)
    width = 2 * float(xp.mean(xp.log(scales)))  # what wider columns cost in likelihood
    rescaled, equal = _surprise(plain, scales), _surprise(plain)
    size = float(xp.mean(scaled.entries.at(split.sample).values ** 2)) + plain.holdout.floor
    promising = rescaled + width < equal - _PROMISING
    unequal = math.log(float(xp.mean(scales**2))) - width > _UNEQUAL
    if not (promising or unequal) or rescaled - math.log(size) - 4 * math.log(scaled.root) < _EXACT:
        return plain
    other = searched(scaled, "columns")
    # The scales have seen the held-out entries, which gains them about 1 / count.
    return other if _surprise(other) + width + 2 / typical < equal else plain


def _surprise(start: Start, scales: Array = 1.0) -> float:
    """Twice the negative log-likelihood of a held-out entry with normal noise, up to a constant."""
    squares = start.holdout.judge(start.found.model, 0.0).squares + start.holdout.floor
    error = float(namespace(squares).mean(squares / scales / scales))
    return math.log(error) + 4 * math.log(start.units.root)
