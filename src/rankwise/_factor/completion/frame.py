"""The part of x that has entries, and the way back to a result in the shape and units of x."""

import math

import numpy as np

from ..._arrays.backend import Array, index_like, like, namespace
from ..._arrays.dtypes import wide_dtype
from ..._arrays.lines import row_counts
from ..._arrays.observed import Entries
from ..result import Factorization
from .holdout import Trial
from .loss import rotated
from .model import Model
from .units import Units


class Occupied:
    """The rows that have entries, numbered from 0."""

    def __init__(self, entries: Entries) -> None:
        counts = row_counts(entries)
        (self.empty,) = np.nonzero(counts == 0)
        self.counts = counts[counts > 0]
        places = np.where(counts > 0, np.cumsum(counts > 0) - 1, len(self.counts))
        self._places = like(places, entries.rows)

    def renumber(self, rows: Array) -> Array:
        return namespace(rows).take(self._places, rows) if len(self.empty) else rows

    def spread(self, values: Array) -> Array:
        """Back to all the rows. An empty one gets the mean of the others."""
        if not len(self.empty):
            return values
        xp = namespace(values)
        mean = xp.sum(values / len(self.counts), axis=0, keepdims=True)
        return xp.take(xp.concat([values, mean]), self._places, axis=0)


class Frame:
    """The entries of x without its empty rows and columns."""

    def __init__(self, entries: Entries) -> None:
        self.rows, self.cols = Occupied(entries), Occupied(entries.T)
        rows, cols = self.rows.renumber(entries.rows), self.cols.renumber(entries.cols)
        shape = len(self.rows.counts), len(self.cols.counts)
        self.entries = Entries(rows, cols, entries.values, shape)

    def result(self, units: Units, trial: Trial, lam: float) -> Factorization:
        """The trial as a stage of a path, with its loss over all the entries."""
        entries, root, unit = units.entries, units.root, units.root**2
        xp, model = namespace(entries.values), trial.model.astype(wide_dtype(entries.values))
        loss = float(sum(xp.vecdot(a, a) for a in map(model.residual, entries.blocks()))) / 2
        total = float(xp.vecdot(entries.values, entries.values)) / 2
        pairs = rotated(Model(self.rows.spread(model.u), self.cols.spread(model.v)))
        ridge = trial.mu / 2 * pairs.squared_norm
        shift = None
        if model.cols is not None:
            shift = model.shift * unit
            shift = shift if units.scales is None else shift * units.scales + units.centres
        return Factorization(
            u=like(pairs.u * root, self.entries.values),
            v=like(pairs.v * root, self.entries.values),
            lam=lam,
            mu=trial.mu * unit,
            loss=loss * unit * unit,
            objective=(loss + ridge) * unit * unit + (2 * lam * model.rank if model.rank else 0.0),
            energy=1 - loss / total if total else 1.0,
            converged=False,
            set_by=f"lam={lam:g}",
            row_offsets=self._vector(self.rows, model.rows and model.rows.values * unit),
            col_offsets=self._vector(self.cols, shift),
            col_scales=self._vector(self.cols, units.scales),
            held_out_error=math.sqrt(trial.error) * unit,
            empty_rows=index_like(self.rows.empty, self.entries.values),
            empty_cols=index_like(self.cols.empty, self.entries.values),
        )

    def _vector(self, lines: Occupied, values: Array) -> Array:
        return None if values is None else like(lines.spread(values), self.entries.values)
