"""An operator's standing orders: pins and drains.

Every shard and the supervisor hold all of them, and the supervisor brings each shard into agreement with itself. Of two
orders with one name, the later one wins. An order is ended by a later one that is already over, so a shard that was
away cannot bring it back.
"""

import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
import xxhash
from msgspec.structs import replace

from kvgrid_cache.disk.format import replace_file

_DRAIN_PREFIX = "drain:"
_FOR_EVER = float(1 << 40)
_REMEMBER_END_S = 86_400
"""The end of an order is remembered for at least this long, in case only a shard that is away knows that order."""
logger = logging.getLogger(__name__)

Version = tuple[int, float]
"""Of two orders with one name, the one with the higher version wins."""


class Order(msgspec.Struct, frozen=True, kw_only=True):
    """Something that holds until a given time. A drain is a plain `Order`."""

    until: float
    """In seconds since 1970. It is 0 in an order that ends an earlier one."""
    at: int = 0
    """When it was given, in microseconds since 1970. Release f25a8d7 did not record that."""
    remember_until: float = 0.0
    """Until then, some shard may still have an earlier order of this name in force."""

    @property
    def version(self) -> Version:
        return self.at, self.until

    @property
    def needed_until(self) -> float:
        return max(self.until, self.remember_until)


class PinOrder(Order, frozen=True, kw_only=True):
    """A pin, or its end. A pin of release f25a8d7 has only `keys` and `until`."""

    keys: list[bytes] = []
    tenant: str | None = None
    model: str | None = None
    tokens: int | None = None
    size: int | None = None
    """The bytes of one copy of its chunks."""


AnyOrder = TypeVar("AnyOrder", bound=Order)


def drain_name(shard_or_node: str) -> str:
    """A drain names its shard's id, which outlasts the node's. It names the node only if that id is not known."""
    return _DRAIN_PREFIX + shard_or_node


def drain_order(draining: bool) -> Order:
    return Order(until=_FOR_EVER if draining else 0.0)


class OrderBook(Generic[AnyOrder]):
    """The latest order of each name, including those that are over and must still be remembered."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self.by_name: dict[str, AnyOrder] = {}
        """It is replaced and never changed, because `save` may be reading it on another thread."""
        self.digest = 0
        """Books with the same orders have the same digest. The digest of two books together is the XOR of theirs."""

    def in_force(self) -> dict[str, AnyOrder]:
        now = self._clock()
        return {name: order for name, order in self.by_name.items() if order.until > now}

    def versions(self) -> dict[str, Version]:
        return {name: order.version for name, order in self.by_name.items()}

    def newer_than(self, versions: Mapping[str, Version]) -> dict[str, AnyOrder]:
        """The orders that a book with these versions lacks."""
        return {
            name: order
            for name, order in self.by_name.items()
            if name not in versions or order.version > versions[name]
        }

    def stamp(self, order: AnyOrder, *names: str) -> AnyOrder:
        """Dates a new order, after the known ones with these names even if the clock has gone back."""
        now = self._clock()
        earlier = max((self.by_name[name].at for name in names if name in self.by_name), default=0)
        return replace(order, at=max(int(now * 1e6), earlier + 1), remember_until=now + _REMEMBER_END_S)

    def merge(self, orders: Mapping[str, AnyOrder]) -> bool:
        """Takes those that are new or later, and returns whether there were any."""
        taken = {}
        for name, order in orders.items():
            known = self.by_name.get(name)
            if known is None:
                taken[name] = order
            elif order.version > known.version:
                taken[name] = replace(order, remember_until=max(order.remember_until, known.needed_until))
                self._toggle(name, known)
        for name, order in taken.items():
            self._toggle(name, order)
        self.by_name = self.by_name | taken
        return bool(taken)

    def forget_old(self) -> None:
        now = self._clock()
        old = {name for name, order in self.by_name.items() if order.needed_until <= now}
        for name in old:
            self._toggle(name, self.by_name[name])
        if old:
            self.by_name = {name: order for name, order in self.by_name.items() if name not in old}

    def _toggle(self, name: str, order: AnyOrder) -> None:
        self.digest ^= xxhash.xxh3_64_intdigest(msgspec.msgpack.encode((name, order.at, float(order.until))))


class SavedOrderBook(OrderBook[AnyOrder]):
    """An order book that is kept in a JSON file, if the node has a drive."""

    def __init__(self, file: Path | None, kind: type[AnyOrder], clock: Callable[[], float] = time.time) -> None:
        super().__init__(clock)
        self._file = file
        try:
            if file is not None and file.exists():
                self.merge(msgspec.json.decode(file.read_bytes(), type=dict[str, kind]))  # type: ignore[valid-type]
        except (OSError, ValueError, msgspec.DecodeError) as error:
            logger.warning("Cannot read %s, so this shard has only what the others tell it: %s", file, error)

    def save(self) -> None:
        """Blocks. If the drive refuses, the shard gets the orders from the supervisor again when it restarts."""
        try:
            if self._file is not None:
                replace_file(self._file, msgspec.json.encode(self.by_name))
        except OSError as error:
            logger.warning("Cannot save %s: %s", self._file, error)
