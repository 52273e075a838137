"""The observed entries of a matrix, as coordinates and values."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from . import _observed_kernel
from .backend import Array, index_like, namespace, uses_kernel
from .blocks import block_entries, spans
from .dtypes import working_dtype
from .threads import in_parallel, thread_count


@dataclass(frozen=True, eq=False)
class Entries:
    """x[rows[e], cols[e]] = values[e], with no coordinate repeated."""

    rows: Array
    cols: Array
    values: Array
    shape: tuple[int, int]

    def __len__(self) -> int:
        return int(self.values.shape[0])

    @property
    def T(self) -> "Entries":
        return Entries(self.cols, self.rows, self.values, (self.shape[1], self.shape[0]))

    def with_values(self, values: Array) -> "Entries":
        return replace(self, values=values)

    def blocks(self) -> Iterator["Entries"]:
        """Runs of entries whose temporaries are small, yet outweigh work on every row."""
        for part in spans(len(self), max(block_entries(self.values), 4 * sum(self.shape))):
            yield Entries(self.rows[part], self.cols[part], self.values[part], self.shape)

    def where(self, mask: Array) -> "Entries":
        return Entries(self.rows[mask], self.cols[mask], self.values[mask], self.shape)

    def at(self, positions: Any) -> "Entries":
        """The entries at these host positions."""
        xp, positions = namespace(self.values), index_like(positions, self.rows)
        rows, cols, values = (xp.take(a, positions) for a in (self.rows, self.cols, self.values))
        return Entries(rows, cols, values, self.shape)

    def residual(self, u: Array, v: Array) -> Array:
        """x - u v^T at the entries."""
        residual = products(-u, v, self.rows, self.cols)
        residual += self.values
        return residual


def products(u: Array, v: Array, rows: Array, cols: Array) -> Array:
    """(u v^T)[rows, cols], for two vectors of positions that are in range and of one dtype."""
    xp, count, pairs = namespace(u), rows.shape[0], max(u.shape[1], 1)
    if uses_kernel(u) and u.dtype == v.dtype == working_dtype(u):
        u, v, rows, cols = map(np.ascontiguousarray, (u, v, rows, cols))
        out = np.empty(count, u.dtype)
        share = -(-count // thread_count(count * pairs))
        in_parallel(
            lambda part: _observed_kernel.products(u, v, rows[part], cols[part], out[part]),
            list(spans(count, share)),
        )
        return out
    parts = list(spans(count, block_entries(u) // pairs)) or [slice(None)]
    blocks = (xp.take(u, rows[part], axis=0) * xp.take(v, cols[part], axis=0) for part in parts)
    return xp.concat([xp.sum(block, axis=1) for block in blocks])
