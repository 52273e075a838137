"""`rankwise scan`"""

import argparse
import io
import logging
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .._checkpoints.extras import extra, optional
from .._checkpoints.jobs import Row
from .._checkpoints.journal import Journal
from .._checkpoints.names import natural_key, without_numbers
from .._checkpoints.report import Report
from .._checkpoints.scan import Scan, checked_device
from .._checkpoints.table import render
from .._files import atomic_write
from .._text import first_line
from .terminal import ending_at_ctrl_c, say

_FORMATS = {".json": "json", ".csv": "csv"}


def scan(args: argparse.Namespace) -> None:
    output = None if args.output is None else Path(args.output)
    is_kept = output is not None and (output.is_file() or not output.exists())
    if args.resume and not is_kept:
        raise ValueError("--resume needs -o FILE, as the interrupted scan had it")
    journal = None

    def advice() -> str:
        return "; --resume continues from here" if journal and journal.has_rows else ""

    with ExitStack() as stack:
        with ending_at_ctrl_c(advice), _cluster(args.scheduler) as executor:
            device = checked_device(args.device, executor, args.sources)
            work = planned(args)
            if is_kept:
                journal = Journal(Path(args.output).resolve(), work.jobs, _options(args))
                stack.callback(journal.close)
            known = _known_rows(journal, len(work.jobs), args.resume) if journal else None
            keep = journal.keep if journal else None
            report = work.run(device, executor, sys.stderr.isatty(), known, keep)
        form = args.format or _FORMATS.get(Path(args.output or "").suffix.lower(), "table")
        _write(report, form, args.output)
        if journal:
            journal.remove()
    if args.output is not None or form == "csv":  # which has no place for what was skipped
        print(render(report.rows, report.skipped, tables=False), file=sys.stderr)


def planned(args: argparse.Namespace) -> Scan:
    sources = _in_numeric_order(args.sources)
    return Scan(sources if len(sources) > 1 else sources[0], args.include, args.exclude, args.minus)


def _in_numeric_order(sources: list[str]) -> list[str]:
    """A shell puts step-1000 before step-200. Names that differ only in numbers trade places."""
    series = defaultdict(list)
    for source in sorted(sources, key=natural_key, reverse=True):
        series[without_numbers(source)].append(source)
    return [series[without_numbers(source)].pop() for source in sources]


def _options(args: argparse.Namespace) -> dict[str, list[str]]:
    """Those that decide the rows. Where they are computed and how they are written does not."""
    minus = [] if args.minus is None else [os.path.normpath(args.minus)]
    given = {"--include": args.include, "--exclude": args.exclude, "--minus": minus}
    return {flag: sorted(set(values or ())) for flag, values in given.items()}


def _known_rows(journal: Journal, total: int, resume: bool) -> dict[int, Row]:
    if resume and journal.conflict:
        advice = "without --resume, the scan starts over"
        raise ValueError(f"cannot resume from {journal.path}: {journal.conflict}; {advice}")
    done = f"{len(journal.rows)} of {total} matrices"
    if resume:
        say(f"resuming after {done}" if journal.rows else "nothing to resume; starting anew")
    elif journal.rows:
        say(f"starting over; with --resume, {done} would be done already")
    elif journal.conflict:
        say(f"starting over; the rows of another scan in {journal.path} will be replaced")
    return journal.rows if resume else {}


@contextmanager
def _cluster(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    distributed = optional("distributed", "--scheduler", extra("dask", "'dask[distributed]'"))
    with ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()  # Dask logs tracebacks of the failures that end in one line here
        try:
            client = stack.enter_context(distributed.Client(address, set_as_default=False))
        except Exception as error:
            raise OSError(f"no Dask scheduler answers at {address}: {first_line(error)}") from None
        if not client.nthreads():
            say(f"waiting for a worker to join {address}")
        yield client.get_executor(pure=False)


def _write(report: Report, form: str, output: str | None) -> None:
    text = {"table": lambda: f"{report}\n", "json": report.to_json, "csv": report.to_csv}[form]()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if output is None:
        sys.stdout.writelines(text.splitlines(keepends=True))
    else:
        with atomic_write(output) as file:
            file.write(text.encode())
