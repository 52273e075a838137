"""The result of a scan, and its file formats."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self

from .._files import atomic_write
from .._text import printable
from .extras import optional
from .jobs import Row, restored
from .table import render

VERSION = 1

# What a spreadsheet would run as a formula, or turn into a number or a date.
_NOT_TEXT = re.compile(r"\s*[-=+@].*|[\d.][\d.,:/eE+-]*")


@dataclass(frozen=True, repr=False)
class Report:
    """A row for each matrix, and a reason for each other tensor. `print` shows the table.

    rows     dicts of `name`, `shape`, the keys of `measure`, `dtype` and `read_as`, in natural
             layer order; of an update, also `relative_norm` and `near_rounding`
    skipped  dicts of `name` and `reason`
    """

    rows: list[Row]
    skipped: list[dict[str, str]]

    @classmethod
    def combine(cls, reports: Mapping[Any, "Report"], /) -> Self:
        """One report whose `source` column holds the keys, such as the steps of a training run."""

        def labelled(part: str) -> list[Row]:
            return [
                {"source": "", **entry} | {"source": _label(key, entry.get("source"))}
                for key, report in reports.items()
                for entry in getattr(report, part)
            ]

        return cls(labelled("rows"), labelled("skipped"))

    def to_pandas(self) -> Any:
        """The rows as a data frame."""
        pandas = optional("pandas", "to_pandas", "pandas: pip install pandas")
        return pandas.DataFrame(self.rows, columns=self._columns())

    def to_json(self) -> str:
        """Strict JSON: a value that could not be fitted is null."""
        rows = [{key: _or_none(value) for key, value in row.items()} for row in self.rows]
        content = {"version": VERSION, "rows": rows, "skipped": self.skipped}
        return json.dumps(content, indent=1, allow_nan=False) + "\n"

    def to_csv(self) -> str:
        """The rows. Text that a spreadsheet would not keep as text gets a leading apostrophe."""
        text, columns = io.StringIO(), self._columns()
        csv.writer(text, lineterminator="\n").writerow(map(_cell, columns))
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerows([_cell(row.get(key)) for key in columns] for row in self.rows)
        return text.getvalue()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_json`. An existing file is replaced whole or not at all."""
        with atomic_write(path) as file:
            file.write(self.to_json().encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file from `save` or from `rankwise scan --format json`."""
        try:
            content = json.loads(Path(path).read_bytes())
            version = content["version"]
            if version == VERSION:
                skipped = [_checked(entry, "reason") for entry in content["skipped"]]
                return cls([restored(_checked(row)) for row in content["rows"]], skipped)
            cause = f"format version {version!r} needs a newer rankwise"
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            cause = f"it is truncated or is not JSON ({error})"
        except (KeyError, TypeError, ValueError, RecursionError):
            cause = "it is not a report of rankwise scan"
        raise ValueError(f"cannot load {os.fspath(path)}: {cause}")

    def _columns(self) -> list[str]:
        return list(dict.fromkeys(key for row in self.rows for key in row)) or ["name", "shape"]

    def __str__(self) -> str:
        return render(self.rows, self.skipped)

    def __repr__(self) -> str:
        return (
            f"Report(rows: {len(self.rows)}, skipped: {len(self.skipped)}; print it for the table)"
        )


def _label(key: Any, inner: Any) -> str | float:
    """A step stays a number, so that it sorts as one."""
    if inner is not None:
        return f"{key} {inner}".strip()
    if isinstance(key, Real) and math.isfinite(key):
        return int(key) if isinstance(key, Integral) else float(key)
    return str(key)


def _or_none(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _cell(value: Any) -> Any:
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    if isinstance(value, str):
        return printable(f"'{value}" if _NOT_TEXT.fullmatch(printable(value)) else value)
    return _or_none(value)


def _checked(entry: Any, *texts: str) -> Any:
    if not all(isinstance(entry[key], str) for key in ("name", *texts)):
        raise TypeError
    return entry
