"""Keeps the logs of a stage's servers, which `kvgrid up` deletes when it stops."""

import os
from contextlib import suppress
from pathlib import Path

_PATTERNS = (
    "*.log",
    "bench/*.log",
    "kvg-*/*.log",
    "kvg-*/ray/session_latest/logs/worker-*",
    "kvg-*/ray/session_latest/logs/raylet*.err",
    "kvg-*/ray/session_latest/logs/serve/*.log",
)
_MAX_BYTES_PER_LOG = 256 << 10


def find_logs(scratch: Path) -> list[Path]:
    found: list[Path] = []
    for pattern in _PATTERNS:
        with suppress(OSError):  # a server that stops deletes its folder meanwhile
            found += scratch.glob(pattern)
    return found


class ServerLogs:
    """A hard link to each log in a stage's scratch folder. A link grows with its log, and outlives it."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._links: dict[Path, Path] = {}
        (scratch / "kept").mkdir()

    def keep_new(self) -> None:
        for log in find_logs(self._scratch):
            if log not in self._links:
                link = self._scratch / "kept" / str(len(self._links))
                with suppress(FileNotFoundError):
                    link.hardlink_to(log)
                    self._links[log] = link

    def append_to(self, path: Path) -> None:
        """Adds the end of each log to one file, which is easy to copy off a rented machine."""
        self.keep_new()
        with path.open("ab") as combined:
            for log, link in self._links.items():
                with link.open("rb") as kept:
                    kept.seek(max(0, kept.seek(0, os.SEEK_END) - _MAX_BYTES_PER_LOG))
                    if tail := kept.read():
                        combined.write(f"\n===== {log.relative_to(self._scratch)}\n".encode() + tail)
