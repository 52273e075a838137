"""The command line: `rankwise scan` and `rankwise plot`."""

import argparse
import errno
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from . import plot
from ._checkpoints.folders import INDEX
from ._checkpoints.formats import READERS
from ._checkpoints.jobs import Job
from ._checkpoints.names import first_line, natural_key, printable, without_numbers
from ._checkpoints.report import Report
from ._checkpoints.scan import plan_sources, scan
from ._checkpoints.table import render
from ._factor.path import rank_path
from ._files import atomic_write

_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE
_SOURCE = "a safetensors, PyTorch or NumPy file, a folder, or a hub id owner/name[@revision]"
_REPORT_PLOTS = {
    "depth": (plot.by_depth, "a metric by depth, one line for each kind of layer"),
    "checkpoints": (plot.by_checkpoint, "a metric by checkpoint, one line for each kind of layer"),
}
_MATRIX_PLOTS = {
    "histogram": (plot.histogram, "the eigenvalues of one matrix, with its bulk and spikes"),
    "tail": (plot.tail, "the tail of one matrix's eigenvalues, with its power law"),
    "path": (plot.path, "rank against loss for one matrix"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    args = _parser().parse_args(argv)
    try:
        if args.output is not None:
            _check_output(Path(args.output))
        args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return _PIPE_CLOSED
    except (OSError, ValueError, TypeError, ImportError, MemoryError, RuntimeError) as error:
        message = str(error) or repr(error)
        if isinstance(error, OSError) and error.filename is not None:
            message = f"{error.filename}: {error.strerror}"
        print(f"rankwise: {printable(message)}", file=sys.stderr)
        return 1
    return 0


def _scan(args: argparse.Namespace) -> None:
    report = _report(args)
    by_suffix = {".json": "json", ".csv": "csv"}.get(Path(args.output or "").suffix.lower())
    form = args.format or by_suffix or "table"
    text = {"table": lambda: f"{report}\n", "json": report.to_json, "csv": report.to_csv}[form]()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if args.output is None:
        sys.stdout.writelines(text.splitlines(keepends=True))
    else:
        with atomic_write(args.output) as file:
            file.write(text.encode())
    if args.output is not None or form == "csv":  # which has no place for what was skipped
        print(render(report.rows, report.skipped, tables=False), file=sys.stderr)


def _report(args: argparse.Namespace) -> Report:
    sources = args.sources
    if len({without_numbers(source) for source in sources}) == 1:
        sources = sorted(sources, key=natural_key)  # a shell puts step-1000 before step-200
    with _ending_at_ctrl_c():
        return scan(
            sources if len(sources) > 1 else sources[0],
            include=args.include,
            exclude=args.exclude,
            minus=args.minus,
            progress=sys.stderr.isatty(),
        )


def _plot_report(args: argparse.Namespace) -> None:
    ax = plot._detached_axes(args.output)
    plot._check_metric(args.metric, has_base=args.minus is not None or _is_saved(args.sources[0]))
    if not any(map(_is_saved, args.sources)):
        report = _report(args)
    elif len(args.sources) > 1 or args.minus:
        raise ValueError("a saved report is plotted alone, without other sources or --minus")
    else:
        report = Report.load(args.sources[0])
    title = "/".join(Path(args.sources[0]).parts[-2:]) if len(args.sources) == 1 else None
    args.draw(report, args.metric, include=args.include, exclude=args.exclude, title=title, ax=ax)
    _save(ax.figure, args.output)


def _is_saved(source: str) -> bool:
    return source.lower().endswith(".json") and not source.endswith(INDEX)


def _plot_matrix(args: argparse.Namespace) -> None:
    ax = plot._detached_axes(args.output)
    with _ending_at_ctrl_c():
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


def _check_output(path: Path) -> None:
    """Fail before the work, not after it."""
    if path.name.lower().endswith((*READERS, INDEX)):
        raise ValueError(f"will not write to {path}: that is the name of a weight file")
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))


@contextmanager
def _ending_at_ctrl_c() -> Iterator[None]:
    """Nothing is written yet, so there is no need to wait for LAPACK, which cannot be stopped."""

    def end(*_: object) -> NoReturn:
        os.write(2, b"\nrankwise: interrupted\n")
        os._exit(_INTERRUPTED)

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, end)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="rankwise",
        description="Measure how many directions of a model's weight matrices carry signal.",
        epilog="Try: rankwise scan openai-community/gpt2",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    scanning = _command(commands, "scan", "measure every weight matrix of a model", run=_scan)
    scanning.add_argument("sources", nargs="+", metavar="SOURCE", help=_SOURCE)
    _add_selection(scanning)
    scanning.add_argument(
        "--format", choices=["table", "json", "csv"], help="default: by FILE's suffix, else table"
    )
    scanning.add_argument("-o", "--output", metavar="FILE", help="write here, whole or not at all")

    plots = _command(commands, "plot", "draw a report or a matrix")
    kinds = plots.add_subparsers(required=True, metavar="KIND")
    for name, (draw, text) in _REPORT_PLOTS.items():
        kind = _command(kinds, name, text, run=_plot_report, draw=draw)
        source_help = f"a saved JSON report, or {_SOURCE}"
        kind.add_argument("sources", nargs="+", metavar="SOURCE", help=source_help)
        kind.add_argument("--metric", default="stable_rank", help="default: %(default)s")
        _add_selection(kind)
    for name, (draw_matrix, text) in _MATRIX_PLOTS.items():
        kind = _command(kinds, name, text, run=_plot_matrix, draw=draw_matrix)
        kind.add_argument("source", metavar="SOURCE", help=_SOURCE)
        kind.add_argument("name", nargs="?", metavar="NAME", help="a pattern for one matrix")
        _add_base(kind)
    for kind in kinds.choices.values():
        kind.add_argument("-o", "--output", required=True, metavar="FILE", help=".png, .svg, .pdf")
    return parser


def _command(commands: Any, name: str, text: str, **defaults: Any) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")
    parser.set_defaults(**defaults)
    return parser


def _add_base(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--minus", metavar="BASE", help="measure the update W - W_base")


def _add_selection(parser: argparse.ArgumentParser) -> None:
    for flag, text in {
        "--include": "only names that match, such as attn or 'h.[0-3].mlp'; may be repeated",
        "--exclude": "leave out names that match; may be repeated",
    }.items():
        parser.add_argument(flag, action="append", metavar="PATTERN", help=text)
    _add_base(parser)
