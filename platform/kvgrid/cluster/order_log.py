"""The supervisor's record of pins and drains."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from kvgrid.cluster.overview import PinDetails
from kvgrid_cache.shard.api import ShardApi
from kvgrid_cache.shard.orders import Order, OrderBook, PinOrder, drain_name, drain_order

_LEARN_TIMEOUT_S = 10.0


class PlacedPin(NamedTuple):
    """The effect of setting or ending a pin."""

    order: PinOrder
    """With its date."""
    previous: PinOrder | None
    """The pin of that name that was in force."""


class OrderLog:
    """Dates new orders, and carries all orders from shard to shard. After a restart it learns them from the shards."""

    def __init__(self) -> None:
        self._book: OrderBook[Order] = OrderBook()
        self._has_heard_a_shard = asyncio.Event()

    async def place_pin(self, name: str, order: PinOrder) -> PlacedPin:
        """Just after a restart it waits for a shard's orders, or it would miss the pin that this one replaces."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LEARN_TIMEOUT_S):
                await self._has_heard_a_shard.wait()
        previous = self._pins().get(name)
        dated = self._book.stamp(order, name)
        assert isinstance(dated, PinOrder)
        self._book.merge({name: dated})
        return PlacedPin(dated, previous)

    def place_drain(self, shard_or_node: str, draining: bool) -> None:
        name = drain_name(shard_or_node)
        self._book.merge({name: self._book.stamp(drain_order(draining), name)})

    def pin_details(self) -> dict[str, PinDetails]:
        return {
            name: PinDetails(tenant=pin.tenant, model=pin.model, tokens=pin.tokens, bytes=pin.size)
            for name, pin in self._pins().items()
        }

    def forget_old(self) -> None:
        self._book.forget_old()

    async def reconcile(self, shard: ShardApi, digest: int) -> None:
        """Brings a shard whose orders have this digest into agreement. Only the orders that differ are sent."""
        if digest != self._book.digest:
            missed = self._book.newer_than(await shard.order_versions())
            self._book.merge(await shard.exchange_orders(missed, self._book.versions()))
        self._has_heard_a_shard.set()

    def _pins(self) -> dict[str, PinOrder]:
        return {name: order for name, order in self._book.in_force().items() if isinstance(order, PinOrder)}
