import pytest

from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.shard import actor
from kvgrid_cache.shard.node import ShardConfig
from tests.support import MIB


class Address:
    def open(self):
        return EmbeddedFeed()


async def test_a_starting_shard_keeps_every_clear_whatever_their_order(tmp_path):
    shard = actor.CacheShard()
    for epochs in ({"dram": 9, "disk": 7}, {"dram": 5}):
        with pytest.raises(ConnectionError):
            await shard.catch_up(epochs)
    config = ShardConfig(tmp_path.name, "node", (str(tmp_path),), MIB, MIB, 1)
    try:
        assert await shard.ensure(config, Address(), "", {}, {}) == {"dram": 9, "disk": 7}
    finally:
        await shard.stop()
