"""The pool as a tier below one node's DRAM."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import NamedTuple

from kvgrid_cache.disk.tier import DiskTier
from kvgrid_cache.index.mirror import SILENCE_S
from kvgrid_cache.policy.homes import Home
from kvgrid_cache.policy.lower_tier import Locator, Source
from kvgrid_cache.policy.runs import Runs, Stripes, Whereabouts
from kvgrid_cache.policy.slots import Slot
from kvgrid_cache.pool.peer_table import PeerTable
from kvgrid_cache.types.chunk import Chunk
from kvgrid_cache.types.epochs import Epochs

_REOPENING_POLL_S = 0.2


class _Sent(NamedTuple):
    """When a peer confirmed a chunk, and the clears that were known when it was sent."""

    at: float
    epochs: Epochs


class PooledTier:
    """The `LowerTier` made of this node's disk and the peers. With no peers it does what the disk alone does.

    The two are one tier because a chunk's copies are counted and placed over all disks together.
    """

    def __init__(
        self, disk: DiskTier, peers: PeerTable, *, node: str, shard: str, copies: int, epochs: Callable[[], Epochs]
    ) -> None:
        self._disk = disk
        self._peers = peers
        self._node = node
        self._shard = shard
        self._copies = copies
        self._epochs = epochs
        self._stripes = Stripes([])
        self._runs = Runs(self._whereabouts)
        self._just_sent: OrderedDict[bytes, _Sent] = OrderedDict()
        """Chunks that a peer has confirmed, and that the index may not show yet. The oldest comes first."""
        self.draining = False
        self.refresh()

    @property
    def weight(self) -> int:
        """This node's weight when chunks are placed."""
        return 0 if self.draining else self._disk.capacity

    @property
    def home_nodes(self) -> set[str]:
        """The nodes whose disks take new chunks."""
        return set(self._stripes.by_node)

    def refresh(self) -> None:
        """Takes in the shards that have come and gone."""
        homes = [Home(shard.node, shard.shard, shard.disk_bytes) for shard in self._peers.refresh()]
        homes.append(Home(self._node, self._shard, self.weight))
        self._stripes = Stripes(homes)
        cutoff = time.monotonic() - SILENCE_S
        while self._just_sent and next(iter(self._just_sent.values())).at < cutoff:
            self._just_sent.popitem(last=False)

    async def lookup(self, keys: Iterable[bytes]) -> Locator:
        return self._locate

    def touch(self, key: bytes, used_at: int) -> None:
        self._disk.touch(key, used_at)
        self._peers.touch(key, used_at)

    def needs_write(self, key: bytes) -> bool:
        if self._was_just_sent(key):
            return False
        return len(self._disk_holders(key)) < min(self._copies, len(self._stripes.by_node))

    async def persist(self, slot: Slot, buffer: memoryview) -> bool:
        chunk = slot.chunk
        assert chunk is not None
        # Without the index, a chunk on another node's disk could not be found again.
        if self._peers.index_is_down:
            return await self._disk.persist(slot, buffer)
        holders = self._disk_holders(chunk.key)
        missing_copies = self._copies - len(holders)
        is_usable = partial(self._can_take, holders)
        homes = self._runs.place(self._stripes, chunk.key, chunk.parent, slot.used_at, missing_copies, is_usable)
        if homes == [self._node]:
            return await self._disk.persist(slot, buffer) or self.is_on_a_disk(chunk.key)

        is_home = self._node in homes
        writes = [self._disk.persist(slot, buffer)] if is_home else []
        writes += [self._send(node, chunk, slot.used_at) for node in homes if node != self._node]
        results = await asyncio.gather(*writes, return_exceptions=True)
        if not is_home and not self.is_on_a_disk(chunk.key) and self.weight:  # no home took it
            results.append(await self._disk.persist(slot, buffer))
        return True in results or self.is_on_a_disk(chunk.key)

    def set_epochs(self, epochs: Epochs) -> None:
        """Peers learn of clears from the supervisor, and from each fetch."""
        self._disk.set_epochs(epochs)

    async def forget(self, keys: list[bytes]) -> None:
        """Removes this node's copies. The gateway asks each peer itself."""
        await self._disk.forget(keys)
        for key in keys:
            self._just_sent.pop(key, None)

    def close(self) -> None:
        self._disk.close()

    def is_on_a_disk(self, key: bytes) -> bool:
        """Whether some disk that is not draining holds `key`."""
        return self._was_just_sent(key) or bool(self._disk_holders(key))

    async def replicate(self, chunk: Chunk, used_at: int) -> bool:
        """Gives a chunk on this shard's disk the copies it lacks elsewhere. False if none of those was made."""
        # A peer that is reopening may have the missing copy. A drain cannot wait to find out.
        while self._peers.any_is_reopening and not self.draining:
            await asyncio.sleep(_REOPENING_POLL_S)
        await self._peers.wait_for_index()
        return await self._add_copies(chunk, used_at, self._disk_holders(chunk.key))

    async def confirm(self, chunk: Chunk, used_at: int) -> bool:
        """Makes sure that the nodes which the index names hold a chunk, since the index may be wrong.

        A node that lacks it fetches it. False if the chunk is on no other disk afterwards.
        """
        if self._was_just_sent(chunk.key):
            return True
        named = self._disk_holders(chunk.key)
        if await self._send_to_all(named, chunk, used_at):
            return True
        return await self._add_copies(chunk, used_at, holders=set(), refusing=named)

    def _locate(self, key: bytes, tried: Collection[str]) -> Source | None:
        source = self._disk.locate(key, tried)
        if source is not None:
            return source
        return self._peers.best_holder(key, tried)

    def _was_just_sent(self, key: bytes) -> bool:
        sent = self._just_sent.get(key)
        return sent is not None and sent.epochs == self._epochs()

    def _disk_holders(self, key: bytes) -> set[str]:
        nodes = self._peers.disk_holders(key)
        if self.weight and key in self._disk:
            nodes.add(self._node)
        return nodes

    def _whereabouts(self, key: bytes) -> Whereabouts:
        return Whereabouts(self._disk_holders(key), self._peers.arena_count(key))

    def _can_take(self, excluded: Collection[str], node: str) -> bool:
        return node not in excluded and (node == self._node or self._peers.peer(node).answers)

    async def _add_copies(self, chunk: Chunk, used_at: int, holders: set[str], refusing: Collection[str] = ()) -> bool:
        """The chunks of one prefix move to one stripe, but not to their own, which would have to take all of a disk."""
        missing_copies = self._copies - len(holders)
        if missing_copies <= 0:
            return await self.confirm(chunk, used_at)
        is_usable = partial(self._can_take, {*holders, *refusing})
        nodes = self._stripes.choose(chunk.key, self._stripes.for_request(used_at), missing_copies, is_usable)
        return await self._send_to_all(nodes, chunk, used_at)

    async def _send_to_all(self, nodes: Iterable[str], chunk: Chunk, used_at: int) -> bool:
        """Whether any of them has the chunk afterwards."""
        sends = [self._send(node, chunk, used_at) for node in nodes if node != self._node]
        return True in await asyncio.gather(*sends, return_exceptions=True)

    async def _send(self, node: str, chunk: Chunk, used_at: int) -> bool:
        epochs = self._epochs()
        written = await self._peers.peer(node).write(chunk, used_at)
        if written:
            self._just_sent[chunk.key] = _Sent(time.monotonic(), epochs)
            self._just_sent.move_to_end(chunk.key)
        return written
