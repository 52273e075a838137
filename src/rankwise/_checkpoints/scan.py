"""Measure every weight matrix of a model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from .jobs import Job, plan
from .layers import Skip
from .report import Report
from .sources import label_of, open_source
from .workers import run

Patterns = str | Iterable[str] | None


def scan(
    source: Any,
    /,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    minus: Any = None,
    progress: bool = False,
) -> Report:
    """`measure` of every weight matrix in a source, and a reason for every other tensor.

    A source is a safetensors, PyTorch or NumPy file, a folder, a hub id, a nested mapping of
    arrays or a `torch.nn.Module`; it is never changed. A list of sources gives one report with a
    `source` column. `include` and `exclude` are shell patterns, matched against runs of a name's
    dot-separated parts. With `minus`, another source, the update W - W_base is measured.

    >>> import numpy as np
    >>> report = scan({"fc": {"weight": np.eye(4), "bias": np.zeros(4)}})
    >>> [(row["name"], row["hard_rank"]) for row in report.rows]
    [('fc.weight', 4)]
    >>> report.skipped
    [{'name': 'fc.bias', 'reason': 'a vector or a scalar, not a matrix'}]
    """
    several = isinstance(source, (list, tuple))
    if several and not source:
        raise ValueError("the list of sources is empty")
    columns, steps = [], []
    for label, planned in plan_sources(source if several else [source], include, exclude, minus):
        columns += [{"source": label} if several else {}] * len(planned)
        steps += planned
    jobs = [step for step in steps if isinstance(step, Job)]
    results = {}
    with _progress_bar(jobs, progress) as advance, closing(run(jobs)) as finished:
        for index, result in finished:
            results[index] = result
            advance(jobs[index])
    in_order = (results[index] for index in range(len(jobs)))
    report = Report([], [])
    for column, step in zip(columns, steps, strict=True):
        result = next(in_order) if isinstance(step, Job) else step
        if isinstance(result, Skip):
            report.skipped.append({**column, "name": result.name, "reason": result.reason})
        else:
            report.rows.append({**column, **result})
    return report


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
