"""The observed entries of a matrix, as coordinates and values, and their intake."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import array_api_compat as compat
import numpy as np

from . import _observed_kernel
from .backend import (
    Array,
    computing_on,
    index_dtype,
    is_on_cpu,
    like,
    namespace,
    to_host,
    uses_kernel,
)
from .blocks import block_entries, row_spans, spans
from .dtypes import cast, working_dtype
from .intake import as_real_matrix
from .sparse import is_sparse
from .threads import in_parallel, thread_count

MAX_SIDE = 2**31 - 1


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
        xp, positions = namespace(self.values), as_index(positions, self.rows)
        rows, cols, values = (xp.take(a, positions) for a in (self.rows, self.cols, self.values))
        return Entries(rows, cols, values, self.shape)

    def residual(self, u: Array, v: Array) -> Array:
        """x - u v^T at the entries."""
        residual = products(-u, v, self.rows, self.cols)
        residual += self.values
        return residual


def as_index(positions: Any, beside: Array) -> Array:
    """Host positions, in the dtype that indexes arrays on the device of `beside`."""
    return like(positions, beside, index_dtype(beside))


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


def as_entries(value: Any, name: str) -> tuple[Entries, Array]:
    """The observed entries, row by row, and an empty array that shows where results belong.

    NaN and masked entries are missing, and so is what a sparse matrix does not store. Entries of
    PyTorch or JAX on the CPU come as NumPy arrays, so that they reach the kernels.
    """
    if max(shape := getattr(value, "shape", ()), default=0) > MAX_SIDE:
        raise ValueError(f"{name} has shape {tuple(shape)}; the limit on a side is {MAX_SIDE}")
    entries, beside = (_stored if is_sparse(value) else _present)(value, name)
    with computing_on(entries.values):
        xp = namespace(entries.values)
        if not bool(xp.all(xp.isfinite(entries.values))):
            if bool(xp.any(xp.isinf(entries.values))):
                raise ValueError(f"{name} holds infinity; mark a missing entry with NaN")
            entries = entries.where(~xp.isnan(entries.values))
        if isinstance(entries.values, np.ndarray):
            rows, cols = (np.ascontiguousarray(a, np.int32) for a in (entries.rows, entries.cols))
            entries = replace(entries, rows=rows, cols=cols)
    return entries, beside


def _present(value: Any, name: str) -> tuple[Entries, Array]:
    x = as_real_matrix(masked_as_nan(value), name)
    with computing_on(x):
        beside = like([], x, working_dtype(x))
        foreign = compat.is_torch_array(x) or compat.is_jax_array(x)
        on_host = foreign and is_on_cpu(x) and uses_kernel(np.empty(0))
        parts = []
        for span in row_spans(x):
            block = cast(x[span, :], beside.dtype)
            block = to_host(block) if on_host else block
            xp = namespace(block)
            flat = xp.reshape(block, (-1,))
            (found,) = xp.nonzero(~xp.isnan(flat))
            rows = found // x.shape[1]
            parts.append((rows + span.start, found - rows * x.shape[1], xp.take(flat, found)))
        rows, cols, values = (xp.concat(list(column)) for column in zip(*parts, strict=True))
    return Entries(rows, cols, values, (x.shape[0], x.shape[1])), beside


def masked_as_nan(value: Any) -> Any:
    """NaN in place of each masked entry, of an array or of a list of rows."""
    rows = value if isinstance(value, (list, tuple)) else [value]
    if not any(isinstance(row, np.ma.MaskedArray) for row in rows):
        return value
    masked = np.ma.array(value)
    return np.where(np.ma.getmaskarray(masked), np.nan, masked.data)


def _stored(value: Any, name: str) -> tuple[Entries, Array]:
    if value.ndim != 2:
        raise ValueError(f"sparse {name} must have 2 dimensions, got shape {value.shape}")
    if value.format in ("bsr", "dia"):
        raise TypeError(
            f"the {value.format} format pads with zeros, so it cannot tell which entries of {name} "
            "are observed; give them as coo, csr or csc"
        )
    if value.dtype.kind == "c":
        raise TypeError(f"{name} is complex; the solver takes real matrices only")
    with computing_on(value.data if value.format in ("coo", "csr", "csc") else np.empty(0)):
        compressed = value.tocsr()
        if not compressed.has_canonical_format:
            compressed = compressed.copy()
            compressed.sum_duplicates()
        if compressed.nnz < value.nnz:
            raise ValueError(_repeats(value.tocoo(), name))
        stored = compressed.tocoo(copy=False)
        values = cast(stored.data, working_dtype(stored.data))
        return Entries(stored.row, stored.col, values, value.shape), like([], values)


def _repeats(stored: Any, name: str) -> str:
    xp, width = namespace(stored.data), stored.shape[1]
    cells = xp.sort(cast(stored.row, xp.int64) * width + stored.col)
    repeated = cells[1:][cells[1:] == cells[:-1]]
    return (
        f"{name} has duplicate coordinates ({repeated.shape[0]} in all), the first at "
        f"{divmod(int(repeated[0]), width)}; keep one value, or the mean, for each entry"
    )
