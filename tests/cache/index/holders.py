"""An owner whose keys a test changes, and what a mirror shows of them."""

from kvgrid_cache.index.feed import ShardInfo
from kvgrid_cache.index.publisher import Publisher
from kvgrid_cache.types.chunk import Tier
from tests.support import keys_of

KEYS = keys_of("index", 10000)


class Holder:
    def __init__(self, feed, background, keys=(), name="shard"):
        self.keys = set(keys)
        self.publisher = Publisher(feed, name, lambda: ShardInfo(name, name, 1), lambda: {Tier.DISK: self.keys})
        self.task = background.spawn(self.publisher.run())

    def toggle(self, key):
        self.keys ^= {key}
        self.publisher.note(Tier.DISK, key, key in self.keys)


def shown(mirror):
    return {key for key in KEYS if mirror.holders(key)}
