"""A `ByteRig` whose workers lie on several nodes, each with a shard of its own.

This module imports vLLM, so tests get it through the `start_engine` fixture.
"""

import asyncio
import copy

from msgspec.structs import replace

from kvgrid.engine.connector.node_parts import shard_parts
from kvgrid.engine.connector.options import OPTIONS_FIELD, ConnectorOptions
from kvgrid_cache.client.bridge import ShardBridge
from kvgrid_cache.client.spanned_link import make_link
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.shard.node import Shard
from kvgrid_cache.types.protocol import socket_address
from tests.platform.engine.byte_rig import ByteRig


class SpannedRig(ByteRig):
    def __init__(self, app, nodes, cache_directory=None, dram_slots=None):
        super().__init__(app, cache_directory, dram_slots)
        self._other_nodes = [f"node-{number}" for number in range(1, nodes)]
        self._bridges = []
        self.other_shards = []

    async def stop(self):
        await super().stop()
        for part in (*self._bridges, *self.other_shards):
            await part.close()

    async def _start_shard(self, model, hbm_blocks):
        config = await super()._start_shard(model, hbm_blocks)
        addresses = []
        for node in self._other_nodes:
            directories = tuple(f"{directory}/{node}" for directory in self._directories)
            shard_config = replace(self.shard.config, node=node, directories=directories)
            self.other_shards.append(Shard(shard_config, EmbeddedFeed(), connect=None))
            await self.other_shards[-1].serve({})
            self._bridges.append(ShardBridge(socket_address(self._app, node)))
            addresses.append(await self._bridges[-1].start("127.0.0.1"))
        extra = config.kv_transfer_config.kv_connector_extra_config
        self._options = ConnectorOptions(*extra[OPTIONS_FIELD])._replace(bridges=tuple(addresses))
        extra[OPTIONS_FIELD] = list(self._options)
        config.parallel_config.nnodes = 1 + len(addresses)
        return config

    def _config_of(self, worker, config):
        node = ["node", *self._other_nodes][worker // config.parallel_config.local_world_size]
        options = self._options._replace(address=socket_address(self._app, node), bridges=())
        config = copy.copy(config)
        config.kv_transfer_config = copy.deepcopy(config.kv_transfer_config)
        config.kv_transfer_config.kv_connector_extra_config[OPTIONS_FIELD] = list(options)
        return config

    async def _shake_hands(self, page_formats):
        addresses = [self._options.address, *self._options.bridges]
        parts = shard_parts(addresses, self.manager.layout.chunk_bytes, self.manager.node_parts.sizes)
        self._link_task.cancel()
        self.link = make_link(parts, self._options.engine)
        self._link_task = asyncio.create_task(self.link.run())
        await super()._shake_hands(page_formats)
