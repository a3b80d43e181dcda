"""An owner's copy of the end of its log, from which it repairs a primary that lacks the last writes."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

_MAX_BYTES = 1 << 20
_MAX_ENTRIES = 2048
"""An owner makes at most about 50 small entries a second."""


class LogEntry(NamedTuple):
    """One version's `Changes`, encoded."""

    version: int
    changes: bytes


@dataclass(slots=True)
class LogTail:
    """All of one boot's entries after `base_version`, up to `confirmed_version`. A heartbeat has no entry."""

    boot: int
    base_version: int
    confirmed_version: int = 0
    sent_version: int = 0
    """The last that was sent, with or without an answer."""
    entries: deque[LogEntry] = field(default_factory=deque)
    size_bytes: int = 0

    def confirm(self, version: int, entry: LogEntry | None) -> None:
        if version <= self.confirmed_version:
            return
        self.confirmed_version = version
        if entry is not None:
            self.entries.append(entry)
            self.size_bytes += len(entry.changes)
        while self.size_bytes > _MAX_BYTES or len(self.entries) > _MAX_ENTRIES:
            oldest = self.entries.popleft()
            self.size_bytes -= len(oldest.changes)
            self.base_version = oldest.version

    def between(self, stored_version: int, next_version: int) -> list[LogEntry] | None:
        """What a log at `stored_version` lacks before it can take `next_version`. None if that is not known."""
        if stored_version == next_version - 1:
            return []
        if next_version != self.confirmed_version + 1:
            return None
        if not max(1, self.base_version) <= stored_version < next_version:
            return None
        return [entry for entry in self.entries if entry.version > stored_version]
