"""Which of some shards' disks a chunk belongs on. `runs.py` chooses those shards."""

import heapq
import math
from collections.abc import Iterable
from typing import NamedTuple

import xxhash

# The top 52 of a hash's 64 bits, and a half, fit a float exactly. They make a fraction that is never 0 or 1.
_DROPPED_BITS = 12
_FRACTION_RANGE = 2**52


class Home(NamedTuple):
    """A disk that chunks can be placed on."""

    node: str
    shard: str
    """Stored on the disk, so that a restarted node is given the same chunks as before."""
    weight: int


def choose_homes(key: bytes, homes: Iterable[Home], count: int) -> list[str]:
    """Weighted rendezvous hashing: every shard computes the same nodes, each chosen in proportion to its weight."""

    def score(home: Home) -> float:
        digest = xxhash.xxh3_64_intdigest(key + home.shard.encode())
        uniform = ((digest >> _DROPPED_BITS) + 0.5) / _FRACTION_RANGE
        return home.weight / -math.log(uniform)

    candidates = (home for home in homes if home.weight)
    return [home.node for home in heapq.nlargest(count, candidates, key=score)]
