"""The units that the solver works in: entries near 1, and columns perhaps scaled."""

import math
from dataclasses import dataclass

import numpy as np

from ..._arrays.backend import Array, like, namespace, to_host
from ..._arrays.dtypes import cast, eps_of, widen
from ..._arrays.lines import row_counts, row_sums
from ..._arrays.observed import Entries
from .holdout import Split


@dataclass(frozen=True, eq=False)
class Units:
    """x_ij = entries_ij root^2 scales_j + centres_j, in wide precision. `root` is a power of 2."""

    entries: Entries
    root: float
    centres: Array = None
    scales: Array = None

    @classmethod
    def of(cls, entries: Entries) -> "Units":
        xp, values = namespace(entries.values), widen(entries.values)
        peak = max(float(xp.max(values)), -float(xp.min(values)))
        limit = -math.frexp(float(xp.finfo(values.dtype).smallest_normal))[1] // 2
        root = 2.0 ** min(max(math.frexp(peak)[1] // 2, -limit), limit)
        return cls(entries.with_values(values / root**2), root)

    def scaled(self, split: Split, counts: Array, centred: bool) -> "Units":
        """With columns of one spread. The scales have a geometric mean of 1.

        The centres come from the training entries, so that they cannot flatter the held-out error.
        """
        columns, values = self.entries.T, self.entries.values
        xp, sizes, held_out = namespace(values), like(counts, values), columns.at(split.held_out)
        sums, others = row_sums(columns), sizes - like(row_counts(held_out), values)
        centres = xp.where(others > 0, (sums - row_sums(held_out)) / others, sums / sizes)
        centres = centres if centred else xp.zeros_like(centres)

        def deviations(part: Entries) -> Array:
            return part.values - xp.take(centres, part.rows)

        squares = sum(
            row_sums(part.with_values(deviations(part) ** 2)) for part in columns.blocks()
        )
        spreads = xp.sqrt(squares / sizes)
        varies = spreads > 100 * eps_of(values) * xp.abs(centres)
        host = to_host(spreads[varies]).astype(np.float64)
        typical = math.exp(np.log(host).mean()) if len(host) else 1.0
        scales = xp.where(varies, spreads / typical, 1.0)
        factors = cast(varies, values.dtype) / scales
        values = xp.concat([deviations(a) * xp.take(factors, a.rows) for a in columns.blocks()])
        inner = Units.of(self.entries.with_values(values))
        centres = centres * self.root**2 if centred else None
        return Units(inner.entries, self.root * inner.root, centres, scales)

    def rounding(self, eps: float, sample: Entries) -> float:
        """The variance that bounds the rounding of a typical one of these entries of x."""
        xp, values = namespace(sample.values), widen(sample.values) / self.root / self.root
        if self.scales is not None:
            values = values / xp.take(self.scales, sample.cols)
        return (2 * eps * float(xp.sort(xp.abs(values))[len(sample) // 2])) ** 2
