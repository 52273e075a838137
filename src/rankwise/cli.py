"""The command line: `rankwise scan` and `rankwise plot`."""

import argparse
import errno
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from ._commands.terminal import INTERRUPTED, say
from ._text import printable

_PIPE_CLOSED = 141  # as a shell reports SIGPIPE
_SOURCE = "a safetensors, PyTorch or NumPy file, a folder, or a hub id owner/name[@revision]"
_REPORT_PLOTS = {
    "depth": ("by_depth", "a metric by depth, one line for each kind of layer"),
    "checkpoints": ("by_checkpoint", "a metric by checkpoint, one line for each kind of layer"),
}
_MATRIX_PLOTS = {
    "histogram": ("histogram", "the eigenvalues of one matrix, with its bulk and spikes"),
    "tail": ("tail", "the tail of one matrix's eigenvalues, with its power law"),
    "path": ("path", "rank against loss for one matrix"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    args = _parser().parse_args(argv)
    try:
        if args.output is not None:
            _check_output(Path(args.output))
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(message)
            args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return _PIPE_CLOSED
    except (OSError, ValueError, TypeError, ImportError, MemoryError, RuntimeError) as error:
        message = str(error) or repr(error)
        if isinstance(error, OSError) and error.filename is not None:
            message = f"{error.filename}: {error.strerror}"
        say(message)
        return 1
    return 0


# Each command imports its own work, so that --help needs none of it.
def _scan(args: argparse.Namespace) -> None:
    from ._commands.scanning import scan

    scan(args)


def _plot(args: argparse.Namespace) -> None:
    from . import plot
    from ._commands.plotting import plot_matrix, plot_report

    args.draw = getattr(plot, args.draw)
    (plot_report if "sources" in args else plot_matrix)(args)


def _check_output(path: Path) -> None:
    """Fail before the work, not after it."""
    from ._checkpoints.folders import INDEX
    from ._checkpoints.formats import READERS

    if path.name.lower().endswith((*READERS, INDEX)):
        raise ValueError(f"will not write to {path}: that is the name of a weight file")
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))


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
    scanning.add_argument(
        "--resume", action="store_true", help="continue an interrupted scan that had the same -o"
    )
    scanning.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    scanning.add_argument(
        "--scheduler", metavar="ADDRESS", help="scan on this Dask cluster, such as tcp://host:8786"
    )

    plots = _command(commands, "plot", "draw a report or a matrix")
    kinds = plots.add_subparsers(required=True, metavar="KIND")
    for name, (draw, text) in _REPORT_PLOTS.items():
        kind = _command(kinds, name, text, run=_plot, draw=draw)
        source_help = f"a saved JSON report, or {_SOURCE}"
        kind.add_argument("sources", nargs="+", metavar="SOURCE", help=source_help)
        kind.add_argument(
            "--metric",
            default="stable_rank",
            help="a column of the table, or a key of measure (default: %(default)s)",
        )
        _add_selection(kind)
    for name, (draw, text) in _MATRIX_PLOTS.items():
        kind = _command(kinds, name, text, run=_plot, draw=draw)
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
    parser.add_argument(
        "--minus", metavar="BASE", help="measure the update W - W_base: what fine-tuning changed"
    )


def _add_selection(parser: argparse.ArgumentParser) -> None:
    for flag, text in {
        "--include": "only names that match, such as attn or 'h.[0-3].mlp'; may be repeated",
        "--exclude": "leave out names that match; may be repeated",
    }.items():
        parser.add_argument(flag, action="append", metavar="PATTERN", help=text)
    _add_base(parser)
