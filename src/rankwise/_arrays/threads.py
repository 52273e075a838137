"""Spread GIL-free work over the cores."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import copy_context
from functools import cache, partial
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from .backend import Array, uses_kernel

Part = TypeVar("Part")
Result = TypeVar("Result")

_WORK_PER_THREAD = 2**21  # multiplications that are worth starting a thread for
_LONG_CALL = 2**32  # m n min(m, n) of a decomposition that takes a good part of a second
_control = threading.Lock()


class _Pool(ThreadPoolExecutor):
    """Once the main thread has ended a pool takes no work, so the caller does it."""

    def submit(self, work: Callable[..., Result], /, *args: Any, **options: Any) -> Future[Result]:
        try:
            return super().submit(work, *args, **options)
        except RuntimeError:
            done: Future[Result] = Future()
        done.set_result(work(*args, **options))
        return done


def core_count() -> int:
    """The cores that this process may use, capped by OMP_NUM_THREADS."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cap = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(usable or 1, int(cap))) if cap.isdecimal() else usable or 1


def thread_count(multiplications: int) -> int:
    """How many threads this much work is worth."""
    return max(1, min(core_count(), multiplications // _WORK_PER_THREAD))


def even_ranges(work_before: Any, threads: int) -> list[tuple[int, int]]:
    """A range of lines for each thread, given the work before each line and, last, the total."""
    shares = np.arange(threads, dtype=work_before.dtype) * (int(work_before[-1]) // threads)
    return list(pairwise([*np.searchsorted(work_before, shares).tolist(), len(work_before) - 1]))


def in_parallel(work: Callable[[Part], Result], parts: Sequence[Part]) -> list[Result]:
    """[work(part) for part in parts], with a thread for each part."""
    if len(parts) <= 1:
        return [work(part) for part in parts]
    with _Pool(len(parts) - 1) as pool:
        others = pool.map(work, parts[1:])
        return [work(parts[0]), *others]


def interruptibly(decompose: Callable[[Array], Result], x: Array) -> Result:
    """decompose(x). LAPACK cannot be stopped, so after Ctrl-C a long call ends unheeded."""
    is_long = isinstance(x, np.ndarray) and x.size * min(x.shape[-2:]) >= _LONG_CALL
    if not (is_long and threading.current_thread() is threading.main_thread()):
        return decompose(x)
    pool = _Pool(1)
    try:
        return pool.submit(copy_context().run, decompose, x).result()
    finally:
        pool.shutdown(wait=False)


@contextmanager
def worker_pool(threads: int) -> Iterator[tuple[Executor, bool]]:
    """A pool for work that calls BLAS, and whether it has all these threads.

    It does while BLAS can be held to one thread; otherwise it has one, and BLAS keeps the cores.
    What has not started when the block ends is cancelled.
    """
    with single_threaded_blas() if threads > 1 else nullcontext() as limit:
        pool = _Pool(1 if limit is None else threads, "rankwise", limit)
        try:
            yield pool, limit is not None
        finally:
            pool.shutdown(cancel_futures=True)


def beside_kernels(values: Array) -> AbstractContextManager[object]:
    """Keep the cores for the kernels: after a small product, BLAS threads spin on them."""
    return single_threaded_blas() if uses_kernel(values) else nullcontext()


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def _is_single_threaded() -> bool:
    return all(library.num_threads == 1 for library in _blas().lib_controllers)


@contextmanager
def single_threaded_blas() -> Iterator[Callable[[], object] | None]:
    """Hold BLAS to one thread, and restore its count afterwards.

    Gives what worker threads must call too, since some builds count by thread. The count mostly
    belongs to the process, so while one caller controls it, others change nothing and get None.
    """
    if not _control.acquire(blocking=False):
        yield None
        return
    try:
        with ExitStack() as stack:
            # Only a count that was changed here is restored. One that another thread has set with
            # threadpoolctl would outlast that thread's own block.
            if not _is_single_threaded():
                stack.enter_context(_blas().limit(limits=1))
            if _is_single_threaded():
                yield partial(_blas().limit, limits=1)
            else:
                stack.close()
                yield None
    finally:
        _control.release()
