"""Drains a shard's disk into the other nodes': on an operator's order, or because the node is about to go."""

import asyncio
from collections.abc import Collection, Mapping
from typing import NamedTuple

from kvgrid_cache.shard.mover import Mover, Progress
from kvgrid_cache.shard.orders import Order, SavedOrderBook, drain_name, drain_order
from kvgrid_cache.shard.pool_member import PoolMember
from kvgrid_cache.shard.store import Store
from kvgrid_cache.tasks import Background
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.status import SpreadCounts

DRAINS_FILE = "drains-1.json"
_SLOTS_PER_STEP = 256


class DrainReport(NamedTuple):
    """How far a drain has got."""

    by_operator: bool
    moved: int
    left: int
    """The chunks that are not yet known to be on another disk."""
    finished: bool
    """Every chunk was offered to the other disks. Those that are `left` found no room."""
    blocked: bool
    """No other disk can be reached at the moment."""
    only_in_dram: int = 0
    """The chunks that were on no disk when the drain began. A drain does not move them."""
    pinned_only_in_dram: int = 0


class Drain:
    """Keeps new chunks off a draining disk, and moves its chunks in the background, on the shard's event loop."""

    def __init__(
        self, node: str, shard: str, store: Store, pool: PoolMember, mover: Mover, background: Background
    ) -> None:
        self._node = node
        self._own_name = drain_name(shard)
        self._store = store
        self._disk = store.disk
        self._pool = pool
        self._mover = mover
        self._background = background
        drives = store.disk.drives
        self.orders = SavedOrderBook(drives[0].directory / DRAINS_FILE if drives else None, Order)
        """The drains of all shards."""
        self._is_leaving = False
        self._may_leave: Collection[str] = ()
        self._moving: asyncio.Task[None] | None = None
        self._progress = Progress()
        self._finished = False
        self._moved_before = 0
        """What `spread` has already reported."""
        self._only_in_dram = 0
        self._pinned_only_in_dram = 0
        self._apply()

    def set(self, draining: bool) -> None:
        """Takes an operator's order. Undoing also ends a drain that the supervisor has begun."""
        tier = self._pool.tier
        tier.refresh()
        if draining and self._disk.drives and not tier.home_nodes - {self._node}:
            raise SetupError("No other node has a disk that could take this one's chunks.")
        if not draining:
            self._is_leaving = False
        self.merge({self._own_name: self.orders.stamp(drain_order(draining), self._own_name)})

    def merge(self, orders: Mapping[str, Order]) -> bool:
        """Returns whether any of the orders was news."""
        if not self.orders.merge(orders):
            return False
        if for_this_node := self.orders.by_name.get(drain_name(self._node)):
            self.orders.merge({self._own_name: for_this_node})
        self._apply()
        return True

    def follow(self, is_leaving: bool, may_leave: Collection[str]) -> DrainReport | None:
        """Takes the supervisor's word on this node, and on the others that may go. None unless the shard is draining.

        The moving starts here, so it also goes on after a restart, and after the other disks were out of reach.
        """
        self._is_leaving = is_leaving
        self._may_leave = may_leave
        self._apply()
        if not self._pool.tier.draining:
            return None
        if not self._finished and (self._has_targets() or not self._disk.drives):
            self._move()
        left = self._disk_chunks() if self._progress.left is None else self._progress.left
        return DrainReport(
            by_operator=self._is_ordered(),
            moved=self._progress.moved,
            left=left,
            finished=self._finished,
            blocked=bool(self._disk.drives) and not self._finished and not self._has_answering_targets(),
            only_in_dram=self._only_in_dram,
            pinned_only_in_dram=self._pinned_only_in_dram,
        )

    async def spread(self) -> SpreadCounts:
        """Waits until every chunk was offered to the other disks. `moved` counts from the last call."""
        moving = self._move()
        await asyncio.wait([moving])
        if moving.cancelled():
            raise SetupError("The drain was stopped before it had ended.")
        moving.result()
        moved = self._progress.moved - self._moved_before
        self._moved_before = self._progress.moved
        return {"moved": moved, "not_moved": self._progress.left or 0}

    def _is_ordered(self) -> bool:
        order = self.orders.by_name.get(self._own_name)
        return order is not None and order.until > 0

    def _disk_chunks(self) -> int:
        return self._disk.unread_slots + sum(drive.table.chunks for drive in self._disk.drives)

    def _has_targets(self) -> bool:
        return bool(self._pool.tier.home_nodes) and not self._pool.peers.index_is_down

    def _has_answering_targets(self) -> bool:
        peers = self._pool.peers
        others = self._pool.tier.home_nodes - {self._node}
        return self._has_targets() and not all(peers.peer(node).failing for node in others)

    def _apply(self) -> None:
        tier = self._pool.tier
        peers = self._pool.peers
        draining = self._is_leaving or self._is_ordered()
        if not draining and not tier.draining:
            return
        if draining != tier.draining:
            self._start_over()
        tier.draining = draining
        peers.leaving = self._may_leave if draining else ()
        tier.refresh()
        if not tier.home_nodes and not self._is_leaving:  # the supervisor will keep one of them for these chunks
            peers.leaving = ()
            tier.refresh()

    def _start_over(self) -> None:
        if self._moving is not None:
            self._moving.cancel()
        self._moving = None
        self._progress = Progress()
        self._finished = False
        self._moved_before = 0

    def _move(self) -> asyncio.Task[None]:
        if self._moving is None or self._moving.done():
            self._finished = False
            self._moving = self._background.spawn(self._offer_all())
        return self._moving

    async def _count_only_in_dram(self) -> None:
        await self._store.writes.drain()
        chunks = 0
        pinned = 0
        for count, (key, slot) in enumerate(list(self._store.dram.published.items()), 1):
            if key not in self._disk and not self._pool.tier.is_on_a_disk(key):
                chunks += 1
                pinned += slot.pinned
            if count % _SLOTS_PER_STEP == 0:
                await asyncio.sleep(0)
        self._only_in_dram = chunks
        self._pinned_only_in_dram = pinned

    async def _offer_all(self) -> None:
        await self._count_only_in_dram()
        counts = await self._mover.spread(self._progress)
        self._finished = not counts["not_moved"] or self._has_answering_targets()
