"""Observed entries grouped by row, with one small least-squares problem for each row."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from . import _observed_kernel
from .backend import Array, index_like, like, namespace, solve_regular, to_host, uses_kernel
from .blocks import block_entries, spans
from .dtypes import cast, eps_of
from .observed import Entries
from .threads import even_ranges, in_parallel, thread_count

_JITTER = 16  # times eps: the share by which a diagonal is raised, so that no system is singular
_FREE_PADDING = 2**14  # entries: fewer than these do not pay for another batch


class Lines(Protocol):
    """The rows of a matrix, each with its observed entries."""

    counts: Any
    """The entries in each row, on the host."""

    def gather_sums(self, v: Array) -> Array:
        """For each row i, the sum of v[j] over its entries (i, j)."""

    def solve(self, v: Array, shift: Array, ridge: Array) -> Array:
        """For each row i, the u that minimises, over its entries (i, j),

        sum (x_ij - shift_j - u . v_j)^2 + sum_k ridge_ik u_k^2.
        """


def lines_of(entries: Entries) -> Lines:
    """The one place that chooses between the kernel and its twin."""
    return _Compressed(entries) if uses_kernel(entries.values) else _Padded(entries)


def row_counts(entries: Entries) -> Any:
    """The entries in each row, on the host."""
    if uses_kernel(entries.values):
        return sum(np.bincount(part.rows, minlength=part.shape[0]) for part in entries.blocks())
    xp = namespace(entries.rows)
    bounds = like(np.arange(entries.shape[0] + 1), entries.rows)
    return np.diff(to_host(xp.searchsorted(xp.sort(entries.rows), bounds)).astype(np.int64))


def row_sums(entries: Entries) -> Array:
    if uses_kernel(entries.values):
        return sum(np.bincount(part.rows, part.values, part.shape[0]) for part in entries.blocks())
    return _Padded(entries).sums()


def _jitter(v: Array) -> float:
    return _JITTER * eps_of(v)


class _Compressed:
    """Compressed rows, for the kernel."""

    def __init__(self, entries: Entries) -> None:
        starts, values = np.zeros(entries.shape[0] + 2, np.int64), entries.values
        self.cols, self.values = np.empty_like(entries.cols), np.empty_like(values)
        _observed_kernel.group(entries.rows, entries.cols, values, starts, self.cols, self.values)
        self.starts = starts[:-1]
        self.counts = np.diff(self.starts)

    def gather_sums(self, v: Array) -> Array:
        padded = _aligned(v, v.shape[1])
        out = np.empty((len(self.counts), padded.shape[1]), v.dtype)
        self._share(_observed_kernel.gather_sums, (padded, out), padded.shape[1], 0)
        return out[:, : v.shape[1]]

    def solve(self, v: Array, shift: Array, ridge: Array) -> Array:
        pairs = v.shape[1]
        padded, out = _aligned(v, pairs + 1), np.empty(ridge.shape, v.dtype)
        padded[:, pairs] = -shift
        arguments = self.values, padded, np.ascontiguousarray(ridge), _jitter(v), out
        self._share(_observed_kernel.solve, arguments, pairs * padded.shape[1] // 4, pairs + 8)
        return out

    def _share(
        self, kernel: Callable[..., None], arguments: tuple[Any, ...], cost: int, overhead: int
    ) -> None:
        """Run on all rows, where an entry has this cost, and a row that of `overhead` entries."""
        work = self.starts + overhead * np.arange(len(self.starts))
        parts = even_ranges(work, thread_count(int(work[-1]) * cost))
        in_parallel(lambda part: kernel(self.starts, self.cols, *arguments, *part), parts)


def _aligned(v: Array, least: int) -> Array:
    """v with zeros to `least` columns or more, so that each row is whole cache lines."""
    width = least + -least % _observed_kernel.ROW_MULTIPLE
    buffer = np.zeros(len(v) * width + 16, v.dtype)
    skip = -buffer.ctypes.data % 64 // v.itemsize
    padded = buffer[skip : skip + len(v) * width].reshape(len(v), width)
    padded[:, : v.shape[1]] = v
    return padded


class _Padded:
    """Batches of rows of similar length, for batched products. Nothing here waits for a GPU.

    Rows are padded to at most twice their length, with zeros in a column past the last.
    """

    def __init__(self, entries: Entries) -> None:
        xp, n, self.counts = namespace(entries.values), entries.shape[1], row_counts(entries)
        order = xp.argsort(entries.rows, stable=True)
        starts = np.append(0, np.cumsum(self.counts))
        cols, values = (
            xp.concat([xp.take(a, order), like([padding], a)])
            for a, padding in ((entries.cols, n), (entries.values, 0))
        )
        by_length = np.argsort(-self.counts, kind="stable")
        self._unsort = index_like(np.argsort(by_length), values)
        self._batches = []
        for rows in _similar(by_length, self.counts):
            steps = index_like(np.arange(max(self.counts[rows[0]], 1)), values)
            first, last = (index_like(starts[ends, None], values) for ends in (rows, rows + 1))
            places = xp.where(first + steps < last, first + steps, len(entries))
            self._batches.append(
                (index_like(rows, values), _rows_at(cols, places), _rows_at(values, places))
            )

    def sums(self) -> Array:
        xp = namespace(self._unsort)
        return self._joined([xp.sum(values, axis=1) for _, _, values in self._batches])

    def gather_sums(self, v: Array) -> Array:
        return self._joined([namespace(v).sum(z, axis=1) for _, _, z in self._gathered(v)])

    def solve(self, v: Array, shift: Array, ridge: Array) -> Array:
        xp, pairs = namespace(v), v.shape[1]
        eye = xp.eye(pairs, dtype=v.dtype, device=v.device)
        least = float(xp.finfo(v.dtype).smallest_normal) ** 0.5
        solved = []
        for rows, values, z in self._gathered(xp.concat([v, shift[:, None]], axis=1)):
            z, targets = z[..., :pairs], values - z[..., pairs]
            gram = z.mT @ z
            gram += eye * (_jitter(v) * gram + (xp.take(ridge, rows, axis=0) + least)[:, None, :])
            solved.append(solve_regular(gram, z.mT @ targets[..., None])[..., 0])
        return self._joined(solved)

    def _gathered(self, v: Array) -> Iterator[tuple[Array, Array, Array]]:
        """Blocks of rows, each with its values and the rows of v that they observe."""
        xp, width = namespace(v), v.shape[1]
        v = xp.concat([v, xp.zeros((1, width), dtype=v.dtype, device=v.device)])
        for rows, cols, values in self._batches:
            for part in spans(cols.shape[0], block_entries(v) // (width * (cols.shape[1] + width))):
                yield rows[part], cast(values[part, :], v.dtype), _rows_at(v, cols[part, :])

    def _joined(self, blocks: list[Array]) -> Array:
        xp = namespace(self._unsort)
        return xp.take(xp.concat(blocks), self._unsort, axis=0)


def _similar(rows: Any, counts: Any) -> Iterator[Any]:
    """Cut rows, which come longest first, into runs that need little padding."""
    while len(rows):
        padding = counts[rows[0]] - counts[rows]
        size = np.sum((padding <= counts[rows]) | (np.cumsum(padding) <= _FREE_PADDING))
        yield rows[:size]
        rows = rows[size:]


def _rows_at(a: Array, places: Array) -> Array:
    """a[places], for a matrix of places."""
    xp = namespace(a)
    return xp.reshape(xp.take(a, xp.reshape(places, (-1,)), axis=0), (*places.shape, *a.shape[1:]))
