"""Run jobs on this machine: one single-threaded worker a core, as far as memory allows."""

import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, ClassVar

from .._arrays.threads import core_count
from .jobs import Job, Row
from .layers import Skip

Finished = Generator[tuple[int, Row | Skip], None, None]

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def run(jobs: Sequence[Job]) -> Finished:
    """The position and result of each job, as it finishes."""
    memory = total_memory()
    queue = []
    for index, job in sorted(enumerate(jobs), key=lambda item: -item[1].cost):
        if not job.on_host:  # the current device and stream belong to this thread
            yield index, job()
        elif job.memory > memory:
            needs = f"needs {job.memory / 2**30:,.0f} GiB of memory, more than this machine has"
            yield index, Skip(job.name, needs)
        else:
            queue.append((index, job))
    # A job that outweighs the rest twice over is quicker alone, with BLAS on every core.
    left = sum(job.cost for _, job in queue)
    while queue and (3 * queue[0][1].cost > 2 * left or 4 * queue[0][1].memory > memory):
        left -= queue[0][1].cost
        yield from _in_threads([queue.pop(0)], 1)
    if queue:
        fitting = memory // 2 // max(job.memory for _, job in queue)
        yield from _in_threads(queue, max(1, min(core_count(), fitting)))


def total_memory() -> int:
    """The bytes of this machine or container; 16 GiB where the system does not say."""
    if not hasattr(os, "sysconf"):
        return 2**34
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return min(physical, int(limit)) if limit.isdecimal() else physical


def _in_threads(queue: list[tuple[int, Job]], workers: int) -> Finished:
    """Even a single job gets a thread, so that the caller's can hear Ctrl-C."""
    with ExitStack() as stack:
        initializer = stack.enter_context(_Blas.borrowed()) if workers > 1 else None
        pool = ThreadPoolExecutor(workers, "rankwise", initializer)
        stack.callback(pool.shutdown, cancel_futures=True)
        futures = {pool.submit(job): index for index, job in queue}
        for future in as_completed(futures):
            yield futures[future], future.result()


class _Blas:
    """BLAS's thread counts belong to the process: the last scan to end puts them back."""

    lock: ClassVar = threading.Lock()
    scans: ClassVar[int] = 0
    original: ClassVar[Any] = None

    @classmethod
    @contextmanager
    def borrowed(cls) -> Iterator[Callable[[], object]]:
        """Gives the function by which a worker limits itself, as some builds count by thread."""
        from threadpoolctl import ThreadpoolController

        with cls.lock:
            if cls.scans == 0:
                blas = ThreadpoolController().select(user_api="blas")
                cls.original = blas, blas.limit(limits=None)
            cls.scans += 1
        blas, limiter = cls.original
        try:
            yield lambda: blas.limit(limits=1)
        finally:
            with cls.lock:
                cls.scans -= 1
                if cls.scans == 0:
                    limiter.restore_original_limits()
