"""Several real shards in one process. Calls between them skip Ray, so that a test can stall or cut them."""

import asyncio
import secrets

import pytest

from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.named_actor import proxy
from kvgrid_cache.pool.messages import PeerApi
from kvgrid_cache.shard.actor import CacheShard
from kvgrid_cache.shard.node import Shard, ShardConfig
from kvgrid_cache.shard.pool_member import PoolConfig
from tests.support import MIB


class Line:
    def __init__(self, pool, node):
        self._pool, self._node = pool, node

    def within(self, timeout_s):
        return proxy(PeerApi, self._send)

    async def _send(self, method, *arguments):
        await self._pool.before_call(self._node, method)
        if self._node not in self._pool.shards:
            raise ConnectionError(f"{self._node} is not running")
        actor = CacheShard()
        actor._running = self._pool.shards[self._node]
        return await getattr(actor, method)(*arguments)


class Pool:
    def __init__(self, directory):
        self._directory, self._app, self._feed = directory, secrets.token_hex(), EmbeddedFeed()
        self.shards = {}

    async def before_call(self, node, method):
        """Tests replace this."""

    async def start(self, *nodes, dram=2 * MIB, disk=4 * MIB, epochs=None, **options):
        for node in nodes:
            config = ShardConfig(self._app, node, (str(self._directory / node),), dram, disk, 2, PoolConfig(**options))
            self.shards[node] = Shard(config, self._feed, lambda node: Line(self, node))
            await self.shards[node].serve(epochs or {})
        await self.settle()
        return [self.shards[node].store for node in nodes]

    async def settle(self):
        """Does what the flush route does."""
        for _ in range(2):
            flushed = await asyncio.gather(*(shard.flush() for shard in self.shards.values()))
        for shard in self.shards.values():
            await shard.pool.wait_for([mark for _, mark in flushed])

    async def empty_dram(self):
        await self.settle()
        for shard in self.shards.values():
            shard.store.dram.discard_all()
        await self.settle()

    async def stop(self, node):
        await self.shards.pop(node).close()

    def on_disk(self):
        return {node: set(shard.store.disk) for node, shard in self.shards.items()}

    def idle(self):
        gauges = ("pinned_slots", "reads_in_flight", "loans")
        return not any(shard.status()[gauge] for shard in self.shards.values() for gauge in gauges)


@pytest.fixture
async def pool(tmp_path):
    pool = Pool(tmp_path)
    yield pool
    for node in list(pool.shards):
        await pool.stop(node)
