"""The prefixes that an operator has pinned. Every shard knows them all, and keeps those chunks that it holds."""

import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from kvgrid_cache.disk.format import replace_file
from kvgrid_cache.policy.slots import SlotTable

PINS_FILE = "pins-1.json"
logger = logging.getLogger(__name__)


class Pin(msgspec.Struct, frozen=True):
    keys: list[bytes]
    until: float
    """In seconds since 1970."""


class Pins:
    def __init__(
        self, tables: Sequence[SlotTable], directory: Path | None, clock: Callable[[], float] = time.time
    ) -> None:
        self._tables, self._file, self._clock = tables, directory and directory / PINS_FILE, clock
        self.by_name: dict[str, Pin] = {}
        try:
            if self._file is not None and self._file.exists():
                self.by_name = msgspec.json.decode(self._file.read_bytes(), type=dict[str, Pin])
        except (OSError, ValueError, msgspec.DecodeError) as error:
            logger.warning("Cannot read %s, so nothing is pinned here: %s", self._file, error)
        self._apply()

    def set(self, name: str, pin: Pin | None) -> Pin | None:
        """Replaces or removes a pin, and returns the one that had this name. `save` makes that last."""
        before = self.by_name.get(name)
        self.by_name = {other: each for other, each in (self.by_name | {name: pin}).items() if each is not None}
        self._apply()
        return before

    def expire(self) -> None:
        if any(pin.until <= self._clock() for pin in self.by_name.values()):
            self._apply()

    def is_pinned(self, key: bytes) -> bool:
        return any((slot := table.published.get(key)) and slot.pinned for table in self._tables)

    def save(self) -> None:
        """Blocks. If the drive refuses, the pins last only until the shard restarts."""
        try:
            if self._file is not None:
                replace_file(self._file, msgspec.json.encode(self.by_name))
        except OSError as error:
            logger.warning("Cannot save %s: %s", self._file, error)

    def _apply(self) -> None:
        self.by_name = {name: pin for name, pin in self.by_name.items() if pin.until > self._clock()}
        keys = dict.fromkeys(key for pin in self.by_name.values() for key in pin.keys)
        for table in self._tables:
            table.pin(keys)
