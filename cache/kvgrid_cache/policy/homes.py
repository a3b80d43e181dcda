"""Which shards' disks a chunk belongs on. Free of I/O, so a simulator can run it."""

import heapq
import math
from collections.abc import Iterable
from typing import NamedTuple

import xxhash


class Home(NamedTuple):
    node: str
    shard: str
    """Kept with the disk, so a restarted node is given the same chunks as before."""
    weight: int


def choose_homes(key: bytes, homes: Iterable[Home], count: int) -> list[str]:
    """Weighted rendezvous hashing: every shard computes the same nodes, each chosen in proportion to its weight."""

    def score(home: Home) -> float:
        uniform = ((xxhash.xxh3_64_intdigest(key + home.shard.encode()) >> 12) + 0.5) / 2**52
        return home.weight / -math.log(uniform)

    return [home.node for home in heapq.nlargest(count, (home for home in homes if home.weight), key=score)]
