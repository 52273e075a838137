"""Cut large arrays into blocks, so that no temporary is as large as the input."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import Context, ContextVar
from functools import partial, reduce
from itertools import product
from typing import Any, TypeVar

import numpy as np

from .backend import Array, DType, as_result, is_on_cpu, like, namespace, uses_kernel
from .chunked import Chunked
from .threads import core_count, worker_pool

Value = TypeVar("Value")

_HOST_BLOCK = 2**18  # entries: stays in cache
_DEVICE_BLOCK = 2**24  # entries: keeps an accelerator busy
_MOST_THREADS = 8  # each holds a block, and waits its turn for the interpreter
_AHEAD = 4  # blocks a thread that may be done before their results are read
_NARROW = range(32, 257)  # columns
_ONE_CORE_ENTRIES = 2**22  # of a matrix that every core can hold a copy of

_map: ContextVar[Callable[..., Iterator[Any]]] = ContextVar("map", default=map)


def block_entries(x: Array) -> int:
    return _HOST_BLOCK if is_on_cpu(x) else _DEVICE_BLOCK


def spans(length: int, most: int) -> Iterator[slice]:
    """Slices of near-equal size, at most `most` each, that cover range(length)."""
    count = -(-length // max(most, 1))
    return (slice(i * length // count, (i + 1) * length // count) for i in range(count))


def row_spans(x: Array, min_rows: int = 1) -> Iterator[slice]:
    """Row slices that cut each matrix of x into blocks of `block_entries`, or of min_rows."""
    return spans(x.shape[-2], max(block_entries(x) // max(x.shape[-1], 1), min_rows))


def fold_rows(
    x: Array,
    work: Callable[..., Value],
    combine: Callable[[Value, Value], Value],
    *along: Array,
    min_rows: int = 1,
) -> Value:
    """Combine, in order, `work(block, *the same rows of along)` over the row blocks of x.

    `combine` may change its first argument. For a Dask array both functions go to the workers.
    """
    if isinstance(x, Chunked):
        return x.fold(partial(_fold_here, work, combine, min_rows), combine, along)
    if x.shape[-2] <= min_rows or math.prod(x.shape[-2:]) <= _HOST_BLOCK:
        return work(x[..., :, :], *along)
    return _fold_here(work, combine, min_rows, x, *along)


def _fold_here(
    work: Callable[..., Value],
    combine: Callable[[Value, Value], Value],
    min_rows: int,
    x: Array,
    *along: Array,
) -> Value:
    def on_rows(rows: slice) -> Value:
        return work(x[..., rows, :], *(a[rows, ...] for a in along))

    return reduce(combine, _map.get()(on_rows, row_spans(x, min_rows)))


def sharing_rows(x: Array) -> AbstractContextManager[None]:
    """A context in which the folds over a tall, narrow x use a thread a core.

    It should span the work between the folds too: idle BLAS threads would spin on those cores.
    """
    is_worthwhile = uses_kernel(x) and x.shape[-1] in _NARROW and x.size >= 6 * _HOST_BLOCK
    return _on_cores() if is_worthwhile else nullcontext()


def each_matrix(x: Array) -> Iterator[Array]:
    """The matrices of a stack of shape (..., m, n), in order."""
    return (x[*index, ...] if index else x for index in product(*map(range, x.shape[:-2])))


def map_matrices(
    work: Callable[[Array], Value], stack: Array, indices: Sequence[int | slice]
) -> list[Value]:
    """`work(stack[index])` for each index."""
    is_many = len(indices) >= min(core_count(), _MOST_THREADS) > 1
    is_small = math.prod(stack.shape[1:]) <= _ONE_CORE_ENTRIES
    with _on_cores() if uses_kernel(stack) and is_many and is_small else nullcontext():
        return list(_map.get()(lambda index: work(stack[index, ...]), indices))


@contextmanager
def _on_cores() -> Iterator[None]:
    """For NumPy work that BLAS would share out badly: `_map` has a thread a core meanwhile."""
    threads = min(core_count(), _MOST_THREADS)
    with worker_pool(threads) as (pool, is_parallel):
        before = _map.set(partial(_map_ahead, pool, _AHEAD * threads) if is_parallel else map)
        try:
            yield
        finally:
            _map.reset(before)


def _map_ahead(
    pool: Executor, ahead: int, work: Callable[[Any], Value], items: Iterable[Any]
) -> Iterator[Value]:
    """`pool.map` would submit all at once, and their results would pile up unread."""
    pending: deque[Future[Value]] = deque()
    for item in items:
        # In an empty context, a worker never hands work to its own pool.
        pending.append(pool.submit(Context().run, _quietly, work, item))
        if len(pending) > ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _quietly(work: Callable[[Any], Value], item: Any) -> Value:
    with np.errstate(all="ignore"):
        return work(item)


def one_a_matrix(values: Sequence[float], x: Array, dtype: DType) -> Array:
    """A value for each of `each_matrix(x)`, as an array of shape (...) beside x."""
    return as_result(namespace(x).reshape(like(values, x, dtype), tuple(x.shape[:-2])))
