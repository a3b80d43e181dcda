"""Keeps a run of a prefix on a few nodes. Free of I/O, so a simulator can run it.

A hit ends at the first missing chunk, so each node that a prefix touches is one more whose loss cuts it. But a restore
reads in order, so neighbouring chunks must lie on different nodes if several drives are to work at once.

The nodes are therefore grouped into stripes of four. A run is the part of a prefix from one fork to the next, such as
a conversation after its system prompt. It stays in one stripe, and its chunks are scattered over that stripe's nodes.
"""

import bisect
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import xxhash

from kvgrid_cache.policy.homes import Home, choose_homes
from kvgrid_cache.types.keys import NO_PARENT

STRIPE_NODES = 4
"""A stripe has at least this many nodes, unless the pool has fewer, and less than twice as many."""
_MAX_FOLLOWERS = 2
"""So many of a chunk's children stay in its run, since the next turn of a chat often rewrites the last chunk."""
_POPULAR_ARENAS = 3
"""A chunk that is in so many other nodes' arenas ends a prefix that many requests share."""
_REMEMBERED = 16384
_MAX_LEAD_CHUNKS = 3
"""A shard passes over a node that it has given so many chunks more than that node's share."""


class Stripes:
    """The disks that take new chunks, grouped in order of their shards' ids, so that all shards agree."""

    def __init__(self, homes: Iterable[Home]) -> None:
        ordered = sorted((home for home in homes if home.weight), key=lambda home: home.shard)
        count = max(1, len(ordered) // STRIPE_NODES)
        bounds = [len(ordered) * number // count for number in range(count + 1)]
        self._stripes = [ordered[start:end] for start, end in pairwise(bounds)]
        self._weight_ends = list(accumulate(sum(home.weight for home in stripe) for stripe in self._stripes))
        self.by_node = {home.node: number for number, stripe in enumerate(self._stripes) for home in stripe}
        """The number of each node's stripe."""

    def for_request(self, used_at: int) -> int:
        """A stripe that is chosen in proportion to its weight, and is the same for all chunks with one time of use."""
        point = xxhash.xxh3_64_intdigest(str(used_at).encode()) * self._weight_ends[-1] >> 64
        return min(bisect.bisect_right(self._weight_ends, point), len(self._stripes) - 1)

    def members(self, stripe: int) -> list[Home]:
        return self._stripes[stripe]

    def choose(self, key: bytes, stripe: int, count: int, is_usable: Callable[[str], bool]) -> list[str]:
        """Up to `count` usable nodes, from `stripe` and, if it has too few, from the next ones."""
        nodes: list[str] = []
        for number in range(stripe, stripe + len(self._stripes)):
            if len(nodes) >= count:
                break
            usable = [home for home in self._stripes[number % len(self._stripes)] if is_usable(home.node)]
            nodes += choose_homes(key, usable, count - len(nodes))
        return nodes


class Whereabouts(NamedTuple):
    """What the index says of a chunk."""

    disk_nodes: Collection[str]
    other_arenas: int


@dataclass(slots=True)
class _Placed:
    """A chunk or a request that one shard has dealt with lately."""

    node: str
    """A node of its stripe. It is not the stripe's number, which changes when nodes come and go."""
    followers: int = 0


class Runs:
    """Decides for one shard whether a new chunk goes on with its parent's run, or starts a new one.

    Nothing about a run is stored: the index tells where the parent lies, however it was placed.
    """

    def __init__(self, whereabouts: Callable[[bytes], Whereabouts]) -> None:
        self._whereabouts = whereabouts
        self._recent: OrderedDict[bytes | int, _Placed] = OrderedDict()
        """By key, since the index lags. And by a request's time of use, for its chunks that have no stored parent."""
        self._leads: defaultdict[str, float] = defaultdict(float)
        """By node: how many more chunks than its share this shard has placed there."""

    def place(
        self, stripes: Stripes, key: bytes, parent: bytes, used_at: int, count: int, is_usable: Callable[[str], bool]
    ) -> list[str]:
        """The nodes for `count` more copies of a chunk."""
        if count <= 0:
            return []
        node = self._node_to_follow(stripes, parent, used_at)
        stripe = stripes.by_node[node] if node in stripes.by_node else stripes.for_request(used_at)
        first = self._choose_evenly(key, [home for home in stripes.members(stripe) if is_usable(home.node)])
        nodes = first + stripes.choose(
            key, stripe, count - len(first), lambda node: is_usable(node) and node not in first
        )
        if nodes:
            self._remember(key, _Placed(nodes[0]))
            self._remember(used_at, _Placed(nodes[0]))
        return nodes

    def _choose_evenly(self, key: bytes, homes: list[Home]) -> list[str]:
        """One of `homes`, if there is any. By the hash alone, a prefix would often lie mostly on one drive."""
        not_ahead = [home for home in homes if self._leads[home.node] < _MAX_LEAD_CHUNKS]
        chosen = choose_homes(key, not_ahead or homes, 1)
        total_weight = sum(home.weight for home in homes)
        for home in homes:
            self._leads[home.node] += (home.node in chosen) - home.weight / total_weight
        return chosen

    def _node_to_follow(self, stripes: Stripes, parent: bytes, used_at: int) -> str | None:
        """None at a fork. If all its children followed, a popular system prompt would draw everything to one stripe."""
        placed = self._recent.get(parent)
        if placed is None and parent != NO_PARENT:
            disk_nodes, other_arenas = self._whereabouts(parent)
            node = min(stripes.by_node.keys() & disk_nodes, default=None)
            if node is not None:
                placed = _Placed(node, followers=_MAX_FOLLOWERS if other_arenas >= _POPULAR_ARENAS else 0)
        if placed is None:  # the start of a prefix, or a window or a state, whose parent is not stored
            same_request = self._recent.get(used_at)
            return same_request.node if same_request else None
        self._remember(parent, placed)
        placed.followers += 1
        return placed.node if placed.followers <= _MAX_FOLLOWERS else None

    def _remember(self, name: bytes | int, placed: _Placed) -> None:
        self._recent[name] = placed
        self._recent.move_to_end(name)
        if len(self._recent) > _REMEMBERED:
            self._recent.popitem(last=False)
