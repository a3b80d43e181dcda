"""The prefixes that an operator has pinned. Every shard knows them all, and pins those chunks that it holds."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import msgspec

from kvgrid_cache.policy.allocator import Allocator
from kvgrid_cache.shard.orders import PinOrder, SavedOrderBook

PINS_FILE = "pins-1.json"


class Pin(msgspec.Struct, frozen=True):
    """A pin that is set on one shard directly, as older gateways do. The shard makes it a `PinOrder`."""

    keys: list[bytes]
    until: float
    """In seconds since 1970."""


class Pins:
    """Applies the pins to a node's slot tables, and saves them in its first cache directory."""

    def __init__(
        self, tables: Sequence[Allocator], directory: Path | None, clock: Callable[[], float] = time.time
    ) -> None:
        self._tables = tables
        self._clock = clock
        self.orders = SavedOrderBook(directory / PINS_FILE if directory else None, PinOrder, clock)
        self.by_name: dict[str, PinOrder] = {}
        """The pins that are in force."""
        self._pins_by_key: Counter[bytes] = Counter()
        """How many pins name each key, in the order in which they were set."""
        self._apply()

    def set(self, name: str, pin: Pin | None) -> Pin | None:
        """Replaces or removes a pin, and returns the one that had this name."""
        previous = self.by_name.get(name)
        order = PinOrder(keys=pin.keys, until=pin.until) if pin else PinOrder(until=0.0)
        self.merge({name: self.orders.stamp(order, name)})
        return Pin(previous.keys, previous.until) if previous else None

    def merge(self, orders: Mapping[str, PinOrder]) -> bool:
        """Returns whether any of the orders was news. `save` then writes that to disk."""
        changed = self.orders.merge(orders)
        if changed:
            self._apply()
        return changed

    def expire(self) -> None:
        now = self._clock()
        if any(pin.until <= now for pin in self.by_name.values()):
            self._apply()
        self.orders.forget_old()

    def is_pinned(self, key: bytes) -> bool:
        return any(table.is_pinned(key) for table in self._tables)

    def save(self) -> None:
        """Blocks."""
        self.orders.save()

    def _subtract(self, pin: PinOrder) -> None:
        for key in pin.keys:
            self._pins_by_key[key] -= 1
            if not self._pins_by_key[key]:
                self._pins_by_key.pop(key)

    def _apply(self) -> None:
        in_force = self.orders.in_force()
        for name, pin in in_force.items():
            if self.by_name.get(name) is not pin:
                self._pins_by_key.update(pin.keys)
        for name, pin in self.by_name.items():
            if in_force.get(name) is not pin:
                self._subtract(pin)
        self.by_name = in_force
        for table in self._tables:
            table.pin(self._pins_by_key)
