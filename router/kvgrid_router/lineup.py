"""A request's candidates and their nodes as arrays: their numbers in the index, their speeds and their loads."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from kvgrid_cache.index.feed import READ_SOURCES, SHARED, ReplicaInfo, ShardInfo
from kvgrid_cache.index.mirror import Mirror, Owner
from kvgrid_cache.index.rows import NO_HOLDER
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.rates import PrefillCost
from kvgrid_router.loads import LoadBook, Seconds

_UNMEASURED_PREFILL = PrefillCost(seconds_per_token=1e-4, doubling_tokens=32768)
"""It only orders the very first requests, for which any positive cost will do."""
_CANDIDATES_PER_CHANGE = 16
"""The medians are taken anew after one change for every so many candidates."""
_BYTE_BITS = 8
SAMPLE_COLUMNS = 64
"""So many of a prompt's chunks are looked up at once: one for each bit of a word."""


class Candidate(NamedTuple):
    """A replica that a request could be sent to."""

    replica: str
    node: str


class Lineup:
    """It is built once for a list of candidates, and then takes in only what has changed in the mirror.

    Its nodes are those with a shard, and then one that stands for all without.
    """

    def __init__(self, candidates: Sequence[Candidate], mirror: Mirror, loads: LoadBook) -> None:
        self.candidates = list(candidates)
        self._mirror = mirror
        self._loads = loads
        self._holder_changes = mirror.holder_changes
        self._info_changes = mirror.info_changes
        names = [candidate.replica for candidate in candidates]
        self.replicas = np.array(names, np.object_)
        self.index_of = {name: index for index, name in enumerate(names)}
        owners = [mirror.owners.get(name) for name in names]
        self.is_heard_from = all(owners)
        """Whether all candidates are in the index."""
        self.load_columns = loads.columns(names, [candidate.node for candidate in candidates])

        shards = {owner.info.node: owner for owner in mirror.owners.values() if isinstance(owner.info, ShardInfo)}
        self._node_index = {node: index for index, node in enumerate(shards)}
        self.nodes = np.array([self._node_index.get(node, len(shards)) for _, node in candidates], np.intp)
        """The index of each candidate's node."""
        self.has_shard = self.nodes < len(shards)
        self.node_count = len(shards) + 1
        by_node = [*shards.values(), None]
        holders = np.array(_holders(owners, Tier.HBM) + _holders(by_node, Tier.DRAM) + _holders(by_node, Tier.DISK))
        self.holder_rows = holders // _BYTE_BITS
        self.holder_bits = (1 << holders % _BYTE_BITS).astype(np.uint8)[:, None].repeat(SAMPLE_COLUMNS, axis=1)
        """These two find, in `HolderBits`, each candidate's HBM, then each node's DRAM, and then each node's disk."""
        self.count_rows = np.array([self.nodes, self.nodes + self.node_count, np.full_like(self.nodes, -1)])
        """For each candidate, three rows of a table that has one for each DRAM, one for each node, and one for all."""
        self.s_per_byte = np.zeros((len(READ_SOURCES), self.node_count))
        """By source and node. It is 0 until the shard has measured it."""
        self.reads_shared_tier = np.zeros(self.node_count, np.bool_)
        """By node."""
        self.has_shared_tier = False

        self._prefills = [_UNMEASURED_PREFILL] * len(candidates)
        self._s_per_token = np.full(len(candidates), inf)
        self._load_s_per_byte = np.full(len(candidates), inf)
        self.prefill = _UNMEASURED_PREFILL
        self.load_s_per_byte = 0.0
        """From the arena into an engine. This and `prefill` are the candidates' medians.

        If each replica were judged by its own figures, one that once looked slow would never be measured again.
        """
        self._changes_until_medians = 0
        self._take_speeds([*shards.values(), *filter(None, owners)])

    def is_current(self, candidates: Sequence[Candidate]) -> bool:
        """False if replicas or shards have come or gone."""
        return self._holder_changes == self._mirror.holder_changes and self.candidates == list(candidates)

    def updated(self, candidates: Sequence[Candidate]) -> "Lineup":
        """This lineup with the latest speeds, or a new one if it is no longer current."""
        if not self.is_current(candidates):
            return Lineup(candidates, self._mirror, self._loads)
        if self._info_changes != self._mirror.info_changes:
            self._take_speeds(self._mirror.changed_since(self._info_changes))
            self._info_changes = self._mirror.info_changes
        return self

    def _take_speeds(self, owners: list[Owner]) -> None:
        for owner in owners:
            info = owner.info
            if isinstance(info, ShardInfo) and info.node in self._node_index:
                node = self._node_index[info.node]
                self.s_per_byte[:, node] = [1 / info.rates.get(source, inf) for source in READ_SOURCES]
                self.reads_shared_tier[node] = SHARED in info.rates
            elif isinstance(info, ReplicaInfo) and owner.name in self.index_of:
                index = self.index_of[owner.name]
                self._prefills[index] = info.prefill or _UNMEASURED_PREFILL
                self._s_per_token[index] = info.prefill.seconds_per_token if info.prefill else inf
                self._load_s_per_byte[index] = 1 / info.load_rate if info.load_rate else inf
                self._changes_until_medians -= 1
        self.has_shared_tier = bool(np.count_nonzero(self.reads_shared_tier))
        if self._changes_until_medians <= 0:
            self._take_medians()

    def _take_medians(self) -> None:
        self._changes_until_medians = 1 + len(self.candidates) // _CANDIDATES_PER_CHANGE
        median = _index_of_median(self._s_per_token)
        self.prefill = _UNMEASURED_PREFILL if median is None else self._prefills[median]
        median = _index_of_median(self._load_s_per_byte)
        self.load_s_per_byte = 0.0 if median is None else float(self._load_s_per_byte[median])


def _holders(owners: Sequence[Owner | None], tier: Tier) -> list[int]:
    return [owner.holders.get(tier, NO_HOLDER) if owner else NO_HOLDER for owner in owners]


def _index_of_median(times: Seconds) -> int | None:
    """Of the times that were measured, and so are finite. Of two middle values, the faster counts."""
    measured = np.count_nonzero(times < inf)
    if not measured:
        return None
    middle = (measured - 1) // 2
    return int(times.argpartition(middle)[middle])
