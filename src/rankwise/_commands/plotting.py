"""`rankwise plot`"""

import argparse
import sys
from pathlib import Path
from typing import Any

from .. import plot
from .._checkpoints.figures import FIGURE, as_metric, matplotlib
from .._checkpoints.folders import INDEX
from .._checkpoints.jobs import Job
from .._checkpoints.report import Report
from .._checkpoints.scan import plan_sources
from .._factor.path import rank_path
from .._files import atomic_write
from .._text import first_line
from .scanning import planned
from .terminal import ending_at_ctrl_c


def plot_report(args: argparse.Namespace) -> None:
    ax = _detached_axes(args.output)
    as_metric(args.metric, has_base=args.minus is not None or _is_saved(args.sources[0]))
    if not any(map(_is_saved, args.sources)):
        with ending_at_ctrl_c():
            report = planned(args).run("cpu", None, sys.stderr.isatty())
    elif len(args.sources) > 1 or args.minus:
        raise ValueError("a saved report is plotted alone, without other sources or --minus")
    else:
        report = Report.load(args.sources[0])
    title = "/".join(Path(args.sources[0]).parts[-2:]) if len(args.sources) == 1 else None
    args.draw(report, args.metric, include=args.include, exclude=args.exclude, title=title, ax=ax)
    _save(ax.figure, args.output)


def _detached_axes(output: str) -> Any:
    """Axes for a picture that goes to this file, with no window and no state in pyplot."""
    figure = matplotlib("figure").Figure(**FIGURE)
    if Path(output).suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"cannot tell the picture format of {output}; use .png, .svg or .pdf")
    return figure.add_subplot()


def _is_saved(source: str) -> bool:
    return source.lower().endswith(".json") and not source.endswith(INDEX)


def plot_matrix(args: argparse.Namespace) -> None:
    ax = _detached_axes(args.output)
    with ending_at_ctrl_c():
        job = _find(args.source, args.name, args.minus)
        try:
            subject = rank_path(job.matrix()) if args.draw is plot.path else job.spectrum()
        except ValueError as error:
            raise ValueError(f"cannot plot {job.name}: {first_line(error)}") from None
    args.draw(subject, title=job.name + (" minus its base" if args.minus else ""), ax=ax)
    _save(ax.figure, args.output)


def _find(source: str, pattern: str | None, minus: str | None) -> Job:
    [(_, steps)] = plan_sources([source], pattern, None, minus)
    steps = [step for step in steps if step.name == pattern] or steps
    jobs = [step for step in steps if isinstance(step, Job)]
    if len(jobs) > 1:
        examples = f"{jobs[0].name} or {jobs[-1].name}"
        raise ValueError(f"name one of the {len(jobs)} matrices that match, such as {examples}")
    if not jobs:
        raise ValueError(f"cannot plot {steps[0].name}: {getattr(steps[0], 'reason', '')}")
    return jobs[0]


def _save(figure: Any, path: str) -> None:
    with atomic_write(path) as file:
        figure.savefig(file, format=Path(path).suffix[1:].lower(), dpi=150)
