"""Run jobs on a GPU, while a thread reads the tensors of the next ones."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np

from .._arrays.backend import Array
from .._arrays.transfer import Transfer
from .._text import first_line, printable
from .jobs import Finished, Job, Row, batches, run_batch
from .layers import Skip
from .workers import too_large, total_memory


def run_on_device(jobs: Sequence[Job], transfer: Transfer) -> Finished:
    """The device's work stays in the calling thread, whose current stream it follows."""
    queue = list(batches(jobs))
    groups = [[jobs[index] for index in batch] for batch in queue]
    stage = partial(_moved, partial(_staged, transfer))
    with ThreadPoolExecutor(1, "rankwise-reader") as reader:
        ahead = [reader.submit(stage, group) for group in groups[:1]]
        for turn, (batch, group) in enumerate(zip(queue, groups, strict=True)):
            ahead += [reader.submit(stage, later) for later in groups[turn + 1 : turn + 2]]
            results = _measured(group, ahead.pop(0), transfer)
            for index, job, result in zip(batch, group, results, strict=True):
                if isinstance(result, Skip) and job.on_host:
                    result = _on_host(job, result.reason)
                yield index, result


def _staged(transfer: Transfer, x: Array) -> Array:
    if 8 * x.nbytes > total_memory():  # staged memory cannot be paged out
        raise MemoryError("it would lock over an eighth of this machine's memory")
    return transfer.stage(x)


def _moved(move: Callable[[Array], Array], jobs: list[Job]) -> list[Job]:
    """Sparse matrices, and arrays that are on a device already, stay where they are."""

    def if_dense(x: Array) -> Array:
        return move(x) if isinstance(x, np.ndarray) else x

    return [job.loaded(if_dense) if job.on_host else job for job in jobs]


def _measured(jobs: list[Job], staged: Future[list[Job]], transfer: Transfer) -> list[Row | Skip]:
    try:
        return run_batch(_moved(transfer.send, staged.result()))
    except Exception as error:
        return [Skip(job.name, first_line(error)) for job in jobs]


def _on_host(job: Job, failure: str) -> Row | Skip:
    """The CPU tells a bad tensor from a failure of the device, such as too little memory."""
    result = too_large(job, total_memory()) or job()
    if not isinstance(result, Skip):
        message = f"{job.name} was measured on the CPU, since the GPU failed: {failure}"
        warnings.warn(printable(message), RuntimeWarning, stacklevel=1)
    return result
