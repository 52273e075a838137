"""Run jobs on a `concurrent.futures` executor, whose workers read their own tensors."""

import platform
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from .._arrays.threads import single_threaded_blas
from .._arrays.transfer import transfer_to
from .._text import first_line
from .devices import run_on_device
from .jobs import Finished, Job, Row, batches, restored, run_batch
from .layers import Skip
from .stamps import Stamp
from .workers import too_large, total_memory

Results = list[Row | Skip]


def check_executor(value: Any) -> None:
    if value is not None and not isinstance(value, Executor):
        advice = "; pass client.get_executor()" if hasattr(value, "get_executor") else ""
        kind = type(value).__name__
        raise TypeError(f"executor must be a concurrent.futures.Executor, not {kind}{advice}")


def run_on_executor(jobs: Sequence[Job], executor: Executor, device: str) -> Finished:
    """The executor stays open. What has not started when the scan ends is cancelled."""
    pending: dict[Future[Results], tuple[list[int], Callable[[], Results], bool]] = {}
    finished: SimpleQueue[Future[Results]] = SimpleQueue()

    def submit(batch: list[int], task: Callable[[], Results], is_retry: bool = False) -> None:
        future = executor.submit(task)
        pending[future] = batch, task, is_retry
        future.add_done_callback(finished.put)

    try:
        here = []
        for batch in sorted(batches(jobs), key=lambda batch: -jobs[batch[0]].cost * len(batch)):
            packed = {index: job for index in batch if (job := _packed(jobs[index]))}
            here += [index for index in batch if index not in packed]
            if packed:
                submit(list(packed), partial(measure_on_worker, list(packed.values()), device))
        yield from ((index, jobs[index]()) for index in here)
        while pending:
            batch, task, is_retry = pending.pop(future := finished.get())
            try:
                results = future.result()
            except CancelledError:
                raise RuntimeError("the executor was shut down, or its cluster lost") from None
            except (OSError, ImportError, BrokenExecutor):
                raise
            except Exception as error:
                if is_retry:
                    cause = f"the workers failed on {jobs[batch[0]].name}: {first_line(error)}"
                    raise RuntimeError(cause) from error
                # Dask reports an error if a worker dies just as its result is fetched.
                submit(batch, task, is_retry=True)
                continue
            for index, result in zip(batch, results, strict=True):
                yield index, result if isinstance(result, Skip) else restored(result)
    finally:
        for future in pending:
            future.cancel()


def _packed(job: Job) -> Job | None:
    """The job as it travels: a file by its name, and of an array only the matrix in question.

    None for what stays here: an array on a device, or one that cannot be read.
    """
    if not all(tensor.on_host for tensor in job.tensors):
        return None
    try:
        return job.loaded(lambda x: x, files=False)
    except Exception:
        return None


def measure_on_worker(jobs: list[Job], device: str) -> Results:
    """What is wrong with the worker is raised. Only what is wrong with a tensor is a reason."""
    _check_files(jobs)
    try:
        transfer = transfer_to(device)
    except ImportError as error:
        raise ImportError(f"on {_worker()}, {error}") from None
    with single_threaded_blas():  # the executor is there to fill the cores
        if transfer is not None:
            by_index = dict(run_on_device(jobs, transfer))
            results = [by_index[index] for index in range(len(jobs))]
        else:
            refusal = too_large(jobs[0], total_memory()) if len(jobs) == 1 else None
            results = [refusal] if refusal else run_batch(jobs)
    _check_files(jobs)
    for job, result in zip(jobs, results, strict=True):
        if isinstance(result, Skip):
            _check_reading(job)
    return results


def _check_files(jobs: list[Job]) -> None:
    for stamp in {stamp for job in jobs for stamp in job.files}:
        try:
            with open(stamp.path, "rb"):
                seen = Stamp.of(Path(stamp.path))
        except OSError as error:
            advice = "every worker needs the file at that path"
            message = f"{_worker()} cannot read {stamp.path} ({error.strerror}); {advice}"
            raise type(error)(message) from None
        if not seen.is_copy_of(stamp):
            raise OSError(
                f"{_worker()} sees another file at {stamp.path}: its size or modification time "
                "differs from that at the start of the scan"
            )


def _check_reading(job: Job) -> None:
    for tensor in job.tensors:
        try:
            tensor.read()
        except Exception as error:
            if isinstance(error, ImportError):
                raise ImportError(f"on {_worker()}, {first_line(error)}") from None
            if isinstance(error, OSError) and error.errno:  # not a decompressor's complaint
                raise OSError(f"{_worker()} cannot read {tensor.name}: {error}") from None


def _worker() -> str:
    return f"the worker at {platform.node()}"
