"""Tell whether a file is still the one that a scan was planned on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class Stamp:
    path: str
    size: int
    modified: int  # nanoseconds

    @classmethod
    def of(cls, path: Path) -> Self:
        status = path.stat()
        return cls(str(path.absolute()), status.st_size, status.st_mtime_ns)

    def is_outdated(self) -> bool:
        """Whether the path now holds something else. A file that is gone misleads no reader."""
        try:
            return Stamp.of(Path(self.path)) != self
        except OSError:
            return False

    def is_copy_of(self, other: "Stamp") -> bool:
        """To the second: file systems and copying tools differ in what they keep below it."""
        return (self.size, self.modified // 10**9) == (other.size, other.modified // 10**9)
