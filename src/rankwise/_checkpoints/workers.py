"""Run jobs on this machine: one single-threaded worker a core, as far as memory allows."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import as_completed
from pathlib import Path

from .._arrays.threads import core_count, worker_pool
from .jobs import Finished, Job, batches, run_batch
from .layers import Skip

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
# A scan fills every core, and BLAS's thread counts belong to the process: scans take turns.
_machine = threading.Lock()


def run_on_cores(jobs: Sequence[Job]) -> Finished:
    """The position and result of each job, as it finishes."""
    memory = total_memory()
    queue = []
    for batch in batches(jobs):
        job = jobs[batch[0]]
        if not job.on_host:  # the current device and stream belong to this thread
            yield batch[0], job()
        elif refusal := too_large(job, memory):
            yield batch[0], refusal
        else:
            queue.append((job.cost * len(batch), job.memory, batch))
    queue.sort(reverse=True)
    left = sum(cost for cost, _, _ in queue)
    # What outweighs the rest twice over is quicker alone, with BLAS on every core.
    while queue and (3 * queue[0][0] > 2 * left or 4 * queue[0][1] > memory):
        cost, _, batch = queue.pop(0)
        left -= cost
        yield from _in_threads(jobs, [batch], 1)
    if queue:
        fitting = memory // 2 // max(size for _, size, _ in queue)
        yield from _in_threads(jobs, [batch for _, _, batch in queue], min(core_count(), fitting))


def too_large(job: Job, memory: int) -> Skip | None:
    needs = f"needs {job.memory / 2**30:,.0f} GiB of memory, more than this machine has"
    return Skip(job.name, needs) if job.memory > memory else None


def total_memory() -> int:
    """The bytes of this machine or container; 16 GiB where the system does not say."""
    if not hasattr(os, "sysconf"):
        return 2**34
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return min(physical, int(limit)) if limit.isdecimal() else physical


def _in_threads(jobs: Sequence[Job], queue: list[list[int]], workers: int) -> Finished:
    """Even a single job gets a thread, so that the caller's can hear Ctrl-C."""
    with _machine, worker_pool(workers) as (pool, _):
        futures = {pool.submit(run_batch, [jobs[i] for i in batch]): batch for batch in queue}
        for future in as_completed(futures):
            yield from zip(futures[future], future.result(), strict=True)
