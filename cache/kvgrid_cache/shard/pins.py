"""The prefixes that an operator has pinned. Every shard knows them all, and pins those chunks that it holds."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from kvgrid_cache.disk.format import replace_file
from kvgrid_cache.policy.allocator import Allocator

PINS_FILE = "pins-1.json"
logger = logging.getLogger(__name__)


class Pin(msgspec.Struct, frozen=True):
    """An operator's order to keep a prefix from eviction."""

    keys: list[bytes]
    until: float
    """In seconds since 1970."""


class Pins:
    """Applies the pins to a node's slot tables, and saves them in its first cache directory."""

    def __init__(
        self, tables: Sequence[Allocator], directory: Path | None, clock: Callable[[], float] = time.time
    ) -> None:
        self._tables = tables
        self._file = directory / PINS_FILE if directory else None
        self._clock = clock
        self.by_name: dict[str, Pin] = {}
        try:
            if self._file is not None and self._file.exists():
                self.by_name = msgspec.json.decode(self._file.read_bytes(), type=dict[str, Pin])
        except (OSError, ValueError, msgspec.DecodeError) as error:
            logger.warning("Cannot read %s, so nothing is pinned here: %s", self._file, error)
        self._pins_by_key = Counter(key for pin in self.by_name.values() for key in pin.keys)
        """How many pins name each key, in the order in which they were set."""
        self._apply()

    def set(self, name: str, pin: Pin | None) -> Pin | None:
        """Replaces or removes a pin, and returns the one that had this name. `save` writes that to disk."""
        previous = self.by_name.get(name)
        by_name = dict(self.by_name)  # a copy, because `save` may be reading it on another thread
        if pin is None:
            by_name.pop(name, None)
        else:
            by_name[name] = pin
            self._pins_by_key.update(pin.keys)
        if previous is not None:
            self._subtract(previous)
        self.by_name = by_name
        self._apply()
        return previous

    def expire(self) -> None:
        if any(pin.until <= self._clock() for pin in self.by_name.values()):
            self._apply()

    def is_pinned(self, key: bytes) -> bool:
        return any(table.is_pinned(key) for table in self._tables)

    def save(self) -> None:
        """Blocks. If the drive refuses, the pins last only until the shard restarts."""
        try:
            if self._file is not None:
                replace_file(self._file, msgspec.json.encode(self.by_name))
        except OSError as error:
            logger.warning("Cannot save %s: %s", self._file, error)

    def _subtract(self, pin: Pin) -> None:
        for key in pin.keys:
            self._pins_by_key[key] -= 1
            if not self._pins_by_key[key]:
                self._pins_by_key.pop(key)

    def _apply(self) -> None:
        now = self._clock()
        for pin in self.by_name.values():
            if pin.until <= now:
                self._subtract(pin)
        self.by_name = {name: pin for name, pin in self.by_name.items() if pin.until > now}
        for table in self._tables:
            table.pin(self._pins_by_key)
