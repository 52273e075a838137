"""Intake of a matrix with missing entries."""

from dataclasses import replace
from typing import Any

import numpy as np

from .backend import computing_on, namespace
from .blocks import row_spans
from .dtypes import cast, working_dtype
from .intake import as_real_matrix, check_sparse_shape, complex_error
from .observed import Entries
from .sparse import Sparse, is_sparse

MAX_SIDE = 2**31 - 1


def as_entries(value: Any, name: str) -> Entries:
    """The observed entries, row by row, in their working dtype.

    NaN and masked entries are missing, and so is what a sparse matrix does not store.
    """
    if max(shape := getattr(value, "shape", ()), default=0) > MAX_SIDE:
        raise ValueError(f"{name} has shape {tuple(shape)}; the limit on a side is {MAX_SIDE}")
    entries = (_stored if is_sparse(value) else _present)(value, name)
    with computing_on(entries.values):
        xp = namespace(entries.values)
        if not bool(xp.all(xp.isfinite(entries.values))):
            if bool(xp.any(xp.isinf(entries.values))):
                raise ValueError(f"{name} holds infinity; mark a missing entry with NaN")
            entries = entries.where(~xp.isnan(entries.values))
        if isinstance(entries.values, np.ndarray):
            rows, cols = (np.ascontiguousarray(a, np.int32) for a in (entries.rows, entries.cols))
            entries = replace(entries, rows=rows, cols=cols)
    return entries


def _present(value: Any, name: str) -> Entries:
    x = as_real_matrix(masked_as_nan(value), name)
    with computing_on(x):
        xp, parts = namespace(x), []
        for span in row_spans(x):
            flat = xp.reshape(cast(x[span, :], working_dtype(x)), (-1,))
            (found,) = xp.nonzero(~xp.isnan(flat))
            rows = found // x.shape[1]
            parts.append((rows + span.start, found - rows * x.shape[1], xp.take(flat, found)))
        rows, cols, values = (xp.concat(list(column)) for column in zip(*parts, strict=True))
    return Entries(rows, cols, values, (x.shape[0], x.shape[1]))


def masked_as_nan(value: Any) -> Any:
    """NaN in place of each masked entry, of an array or of a list of rows."""
    rows = value if isinstance(value, (list, tuple)) else [value]
    if not any(isinstance(row, np.ma.MaskedArray) for row in rows):
        return value
    masked = np.ma.array(value)
    return np.where(np.ma.getmaskarray(masked), np.nan, masked.data)


def _stored(value: Any, name: str) -> Entries:
    check_sparse_shape(value, name)
    if value.format in ("bsr", "dia"):
        raise TypeError(
            f"the {value.format} format pads with zeros, so it cannot tell which entries of {name} "
            "are observed; give them as coo, csr or csc"
        )
    if value.dtype.kind == "c":
        raise complex_error(name)
    with computing_on(value.data if value.format in ("coo", "csr", "csc") else np.empty(0)):
        compressed = Sparse.of(value.tocsr()).compressed
        if compressed.nnz < value.nnz:
            raise ValueError(_repeats(value.tocoo(), name))
        stored = compressed.tocoo(copy=False)
        values = cast(stored.data, working_dtype(stored.data))
        return Entries(stored.row, stored.col, values, value.shape)


def _repeats(stored: Any, name: str) -> str:
    xp, width = namespace(stored.data), stored.shape[1]
    cells = xp.sort(cast(stored.row, xp.int64) * width + stored.col)
    repeated = cells[1:][cells[1:] == cells[:-1]]
    return (
        f"{name} has duplicate coordinates ({repeated.shape[0]} in all), the first at "
        f"{divmod(int(repeated[0]), width)}; keep one value, or the mean, for each entry"
    )
