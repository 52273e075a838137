"""Measure every weight matrix of a model."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from typing import Any

from .._arrays.transfer import as_device, transfer_to
from .devices import run_on_device
from .executors import check_executor, run_on_executor
from .jobs import Finished, Job, Row
from .layers import Skip
from .planning import plan
from .report import Report
from .sources import label_of, open_source
from .workers import run_on_cores

Patterns = str | Iterable[str] | None


def scan(
    source: Any,
    /,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    minus: Any = None,
    device: Any = "cpu",
    executor: Executor | None = None,
    progress: bool = False,
) -> Report:
    """`measure` of every weight matrix in a source, and a reason for every other tensor.

    A source is a safetensors, PyTorch or NumPy file, a folder, a hub id, a nested mapping of
    arrays or a `torch.nn.Module`; it is never changed. A list of sources gives one report with a
    `source` column. `include` and `exclude` are shell patterns, matched against runs of a name's
    parts, between dots or slashes. With `minus`, another source, the update W - W_base is
    measured.

    `device` ("cpu", "cuda" or "cuda:N") is where files and arrays in host memory are measured;
    arrays on a GPU are measured where they are. With an `executor`, its workers do the work, on
    their own `device`, and read files themselves.

    >>> import numpy as np
    >>> report = scan({"fc": {"weight": np.eye(4), "bias": np.zeros(4)}})
    >>> [(row["name"], row["hard_rank"]) for row in report.rows]
    [('fc.weight', 4)]
    >>> report.skipped
    [{'name': 'fc.bias', 'reason': 'a vector or a scalar, not a matrix'}]
    """
    sources = source if isinstance(source, (list, tuple)) else [source]
    device = checked_device(device, executor, sources)
    return Scan(source, include, exclude, minus).run(device, executor, progress)


def checked_device(device: Any, executor: Executor | None, sources: Sequence[Any]) -> str:
    """The device's name. A missing GPU is found out before any file is downloaded or opened."""
    check_executor(executor)
    name = as_device(device)
    if executor is None and any(label_of(source, "") for source in sources):
        transfer_to(name)
    return name


class Scan:
    """The jobs of a scan, and the place of each in its report."""

    def __init__(self, source: Any, include: Patterns, exclude: Patterns, minus: Any) -> None:
        several = isinstance(source, (list, tuple))
        if several and not source:
            raise ValueError("the list of sources is empty")
        planned = plan_sources(source if several else [source], include, exclude, minus)
        self._steps = [
            ({"source": label} if several else {}, step)
            for label, steps in planned
            for step in steps
        ]
        self.jobs = [step for _, step in self._steps if isinstance(step, Job)]

    def run(
        self,
        device: str,
        executor: Executor | None,
        progress: bool,
        known: Mapping[int, Row] | None = None,
        keep: Callable[[int, Row], None] | None = None,
    ) -> Report:
        """Run the jobs whose rows are not `known`, and hand each new row to `keep`."""
        results: dict[int, Row | Skip] = dict(known or {})
        left = [index for index in range(len(self.jobs)) if index not in results]
        jobs = [self.jobs[index] for index in left]
        with (
            closing(_finishing(jobs, device, executor)) as finished,
            _progress_bar(jobs, progress) as advance,
        ):
            for position, result in finished:
                job = jobs[position]
                if any(stamp.is_outdated() for stamp in job.files):
                    result = Skip(job.name, "its file changed during the scan")
                results[left[position]] = result
                if keep is not None and not isinstance(result, Skip):
                    keep(left[position], result)
                advance(job)
        return self._report(results[index] for index in range(len(self.jobs)))

    def _report(self, results: Iterator[Row | Skip]) -> Report:
        report = Report([], [])
        for column, step in self._steps:
            result = next(results) if isinstance(step, Job) else step
            if isinstance(result, Skip):
                report.skipped.append({**column, "name": result.name, "reason": result.reason})
            else:
                report.rows.append({**column, **result})
        return report


def _finishing(jobs: list[Job], device: str, executor: Executor | None) -> Finished:
    if executor is not None:
        return run_on_executor(jobs, executor, device)
    transfer = transfer_to(device) if any(job.on_host for job in jobs) else None
    return run_on_cores(jobs) if transfer is None else run_on_device(jobs, transfer)


def plan_sources(
    sources: Sequence[Any], include: Patterns, exclude: Patterns, minus: Any
) -> Iterator[tuple[str, list[Job | Skip]]]:
    """The label and the steps of each source. No weight is read yet."""
    include, exclude = as_patterns(include, "include"), as_patterns(exclude, "exclude")
    base = None if minus is None else open_source(minus)
    for number, source in enumerate(sources, 1):
        tensors, name = open_source(source), label_of(source, "the source")
        steps = plan(tensors, include, exclude, base)
        if not steps:
            example = max(tensors.values(), key=lambda tensor: len(tensor.shape) == 2).name
            raise ValueError(f"the patterns select no tensor of {name}; names look like {example}")
        yield label_of(source, f"source {number}"), steps


def as_patterns(value: Patterns, name: str) -> list[str]:
    patterns = (
        list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    )
    if value is not None and not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{name} must be a shell pattern or a list of them, got {value!r}")
    return [pattern for pattern in patterns if pattern is not None]


@contextmanager
def _progress_bar(jobs: list[Job], shown: bool) -> Iterator[Callable[[Job], object]]:
    """The bar advances by work, not by count, so that its estimate of the time left holds."""
    if not shown:
        yield lambda job: None
        return
    from tqdm import tqdm

    layout = f"{len(jobs)} matrices {{percentage:3.0f}}%|{{bar}}| {{elapsed}}<{{remaining}}"
    total = sum(job.cost for job in jobs)
    with tqdm(total=total, bar_format=layout, leave=False, smoothing=0, miniters=1) as bar:
        yield lambda job: bar.update(job.cost)
