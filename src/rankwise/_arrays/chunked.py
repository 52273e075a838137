"""Dask arrays: work goes to the chunks, and only small results come back."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

from .backend import Array, computing_on
from .stand_in import StandIn
from .threads import single_threaded_blas

_CHUNK_ENTRIES = 2**22  # where we must choose chunks ourselves
_MOST_ENTRIES = 2**24  # where whole rows are long: Dask's default chunk, in float64
_FAN_IN = 8


class Chunked(StandIn):
    """A Dask array. Results end up in the library of its chunks."""

    def __init__(self, array: Any) -> None:
        if any(math.isnan(side) for side in array.shape):  # after a filter, or from a data frame
            array = array.copy().compute_chunk_sizes()
        super().__init__(array.shape, array.dtype, array._meta)
        self.array = array

    @property
    def mT(self) -> "Chunked":
        return Chunked(self.array.swapaxes(-1, -2))

    @property
    def strides(self) -> tuple[int, int]:
        """Only their order has meaning: passes go down the longer side."""
        return (1, 0) if self.shape[-2] >= self.shape[-1] else (0, 1)

    def __getitem__(self, index: Any) -> "Chunked":
        return Chunked(self.array[index])

    def rescaled(self, rows: Array, columns: Array) -> "Chunked":
        return Chunked(self.array.astype(rows.dtype) * rows[:, None] * columns)

    def fold(
        self, work: Callable[..., Any], combine: Callable[[Any, Any], Any], along: Sequence[Array]
    ) -> Any:
        """`work` on each chunk of whole rows and those rows of `along`, combined in a tree."""
        import dask

        array, n = self._in_whole_rows(), self.shape[1]
        bounds, run = pairwise(accumulate(array.chunks[0], initial=0)), dask.delayed(_run)
        parts = [
            run(work, (stop - start, n), chunk, *(side[start:stop, ...] for side in along))
            for chunk, (start, stop) in zip(array.to_delayed().ravel(), bounds, strict=True)
            if stop > start
        ]
        fan_in = _FAN_IN if _FAN_IN * n * n <= _MOST_ENTRIES else 2  # a worker holds them at once
        while len(parts) > 1:
            groups = (parts[i : i + fan_in] for i in range(0, len(parts), fan_in))
            parts = [dask.delayed(_combine)(combine, self.array._meta, *group) for group in groups]
        return _compute(parts)[0]

    def _in_whole_rows(self) -> Any:
        """Flat chunks are merged too: each would give an n x n result, far larger than itself."""
        (heights, widths), n = self.array.chunks, self.shape[1]
        enough = min(n, _MOST_ENTRIES // n)
        if len(widths) == 1 and 2 * max(heights) >= enough:
            return self.array
        return self.array.rechunk((max(_CHUNK_ENTRIES // n, enough, 1), -1))

    def map_stacks(self, work: Callable[[Array], Any]) -> list[Any] | None:
        """`work` on runs of whole matrices, in order; None if one is too large for a chunk."""
        import dask

        m, n = self.shape[-2:]
        if m * n > _CHUNK_ENTRIES:
            return None
        stack = self.array.rechunk({-2: -1, -1: -1} | dict.fromkeys(range(self.ndim - 2), "auto"))
        stack = stack.reshape(-1, m, n).rechunk((_CHUNK_ENTRIES // (m * n), -1, -1))
        chunks = zip(stack.chunks[0], stack.to_delayed().ravel(), strict=True)
        return _compute([dask.delayed(_run)(work, (count, m, n), chunk) for count, chunk in chunks])


def is_remote(x: Array) -> bool:
    """Whether the rows of x lie elsewhere: each pass is costly, and only `fold_rows` reads them."""
    return isinstance(x, Chunked)


def _run(work: Callable[..., Any], shape: tuple[int, ...], chunk: Array, *along: Array) -> Any:
    if chunk.shape != shape:
        raise ValueError(
            f"a chunk of the Dask array has shape {chunk.shape} where the array declares {shape}; "
            "give map_blocks its chunks=, or call compute_chunk_sizes()"
        )
    with computing_on(chunk):
        return work(chunk, *along)


def _combine(combine: Callable[[Any, Any], Any], sample: Array, first: Any, *rest: Any) -> Any:
    with computing_on(sample):
        return reduce(combine, rest, deepcopy(first))  # Dask may use a task's input again


def _compute(tasks: list[Any]) -> list[Any]:
    import dask

    # A graph carries a thin factor at most, which has to travel somehow.
    # Set before `distributed` loads its defaults, the key would take them away when it goes.
    key = "distributed.admin.large-graph-warning-threshold"
    quiet = dask.config.set({key: "1TB"} if dask.config.get(key, None) else {})
    with quiet, single_threaded_blas():  # Dask has a thread of its own for each core
        return list(dask.compute(*tasks))
