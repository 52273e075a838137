"""Keep the finished rows of a scan in a file, from which an interrupted scan continues.

A line of JSON says what is being scanned. Each further line is `[position of the job, row]`.
"""

import hashlib
import json
import os
import stat
from collections.abc import Mapping, Sequence
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any

from .jobs import Job, Row, restored
from .layers import Layer, Product

VERSION = 1
_START = b'{"format": "rankwise scan journal"'
_BINARY = getattr(os, "O_BINARY", 0)


class Journal:
    def __init__(self, output: Path, jobs: Sequence[Job], options: Mapping[str, Any]) -> None:
        self.output, self.path = output, output.with_name(f"{output.name}.resume")
        self.header = _header(jobs, options)
        self.rows: dict[int, Row] = {}
        """What an earlier run of this very scan finished."""
        self.conflict: str | None = None
        """How the scan that left the file differs from this one."""
        self._file: FileIO | None = None
        with suppress(FileNotFoundError):
            # One handle reads and appends, so rows never land under another scan's header.
            self._file = FileIO(os.open(self.path, os.O_RDWR | os.O_APPEND | _BINARY), "r+")
        try:
            if self._file is not None and not self._adopt(self._file.readall()):
                self.close()
        except BaseException:
            self.close()
            raise

    @property
    def has_rows(self) -> bool:
        return self._file is not None

    def _adopt(self, content: bytes) -> bool:
        """Take the rows, if they are of this scan. A line that a kill cut short is passed over."""
        start = content[: len(_START)].rstrip(b"\0")  # a power cut can leave zeros
        if not _START.startswith(start):
            raise FileExistsError(f"{self.path} is in the way: it is not from rankwise scan")
        header, *entries = map(_parsed, content.split(b"\n"))
        if header is None:
            return False
        self.conflict = _difference(header, self.header)
        if self.conflict is None:
            self.rows = {entry[0]: restored(entry[1]) for entry in entries if entry is not None}
        return self.conflict is None

    def keep(self, index: int, row: Row) -> None:
        """Unbuffered, so that the row outlives the process however that ends."""
        text = "\n" + json.dumps([index, row])
        if self._file is None:
            self.path.unlink(missing_ok=True)
            mode = stat.S_IMODE(self.output.stat().st_mode) if self.output.exists() else 0o666
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL | _BINARY
            self._file = FileIO(os.open(self.path, flags, mode), "w")  # as private as the report
            text = json.dumps(self.header) + text
        self._file.write(text.encode())

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def remove(self) -> None:
        """Unless another scan has put its own rows there since."""
        with suppress(FileNotFoundError):
            if self._file and os.path.samestat(os.fstat(self._file.fileno()), self.path.stat()):
                self.close()
                self.path.unlink()


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        return None


def _header(jobs: Sequence[Job], options: Mapping[str, Any]) -> dict[str, Any]:
    from importlib.metadata import version  # slow to import

    plan = [(_described(job.layer), job.base and _described(job.base)) for job in jobs]
    return {
        "format": "rankwise scan journal",
        "version": VERSION,
        "rankwise": version("rankwise"),
        "options": dict(options),
        "files": {s.path: [s.size, s.modified] for job in jobs for s in job.files},
        "plan": hashlib.sha256(json.dumps(plan).encode()).hexdigest(),
    }


def _described(layer: Layer) -> list[Any]:
    """With what an index of shards and an adapter's configuration decide."""
    homes = [tensor.file.path for tensor in layer.tensors if tensor.file]
    down = layer.pair.down if isinstance(layer, Product) else None
    scale = down.lora_scale(down.shape[0]) if down and down.lora_scale else None
    return [layer.name, layer.shape, homes, scale]


def _difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    if (old.get("version"), old.get("rankwise")) != (new["version"], new["rankwise"]):
        return f"it was started by another release, rankwise {old.get('rankwise')}"
    for flag, value in new["options"].items():
        if (before := old["options"].get(flag)) != value:
            given = " ".join(f"{flag} {item}" for item in before or ()) or f"no {flag}"
            return f"it was started with {given}"
    for path in [*old["files"], *new["files"]]:
        if path not in old["files"] or path not in new["files"]:
            return f"it was started {'on' if path in old['files'] else 'without'} {path}"
        if old["files"][path] != new["files"][path]:
            return f"{path} has changed"
    if old["plan"] != new["plan"]:
        return "the order of the sources, an index of shards or a LoRA scale has changed"
    return None
