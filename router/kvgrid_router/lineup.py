"""A request's candidates and their nodes as arrays: their numbers in the index, their speeds and their loads."""

from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from math import inf
from typing import NamedTuple

import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from kvgrid_cache.index.feed import READ_SOURCES, SHARED, GatewayInfo, Load, ReadTimes, ReplicaInfo, ShardInfo
from kvgrid_cache.index.mirror import Mirror, Owner
from kvgrid_cache.index.rows import NO_HOLDER
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.rates import PrefillCost
from kvgrid_router.loads import NO_READS, LoadBook

Seconds = NDArray[np.floating]
Counts = NDArray[np.intp]

_UNMEASURED_PREFILL = PrefillCost(seconds_per_token=1e-4, doubling_tokens=32768)
"""It only orders the very first requests, for which any positive cost will do."""
_IDLE = Load()


class Candidate(NamedTuple):
    """A replica that a request could be sent to."""

    replica: str
    node: str


class Loads(NamedTuple):
    """The work that all gateways have sent to each candidate. `Load` explains the first three members."""

    queued_s: Seconds
    active: NDArray[np.float64]
    recent: NDArray[np.float64]
    reads_s: Seconds
    """A row for each of `READ_SOURCES`: the restores that wait on the candidate's node."""


class _Reported(NamedTuple):
    """What one gateway has sent."""

    by_replica: NDArray[np.float64]
    by_node: Seconds


class Lineup:
    """It is built once for a list of candidates, and then takes in only what has changed in the mirror.

    Its nodes are those with a shard, and then one that stands for all without.
    """

    def __init__(self, candidates: Sequence[Candidate], mirror: Mirror) -> None:
        self.candidates = list(candidates)
        self._mirror = mirror
        self._holder_changes = mirror.holder_changes
        self._info_changes = mirror.info_changes
        self._names = [candidate.replica for candidate in candidates]
        self.replicas = np.array(self._names, np.object_)
        self.index_of = {name: index for index, name in enumerate(self._names)}
        owners = [mirror.owners.get(name) for name in self._names]
        self.hbm_holders = _holders(owners, Tier.HBM)

        shards = {owner.info.node: owner for owner in mirror.owners.values() if isinstance(owner.info, ShardInfo)}
        self._node_index = {node: index for index, node in enumerate(shards)}
        self.nodes = np.array([self._node_index.get(node, len(shards)) for _, node in candidates], np.intp)
        """The index of each candidate's node."""
        self.has_shard = self.nodes < len(shards)
        self.dram_holders = _holders([*shards.values(), None], Tier.DRAM)
        self.disk_holders = _holders([*shards.values(), None], Tier.DISK)
        self.s_per_byte = np.zeros((len(READ_SOURCES), len(shards) + 1))
        """By source and node. It is 0 until the shard has measured it."""
        self.reads_shared_tier = np.zeros(len(shards) + 1, np.bool_)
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
        self._reported: dict[str, tuple[GatewayInfo, _Reported]] = {}
        self._take_speeds([*shards.values(), *filter(None, owners)])

    def updated(self, candidates: Sequence[Candidate]) -> "Lineup":
        """This lineup with the latest speeds, or a new one if replicas or shards have come or gone."""
        if self._holder_changes != self._mirror.holder_changes or self.candidates != list(candidates):
            return Lineup(candidates, self._mirror)
        if self._info_changes != self._mirror.info_changes:
            self._take_speeds(self._mirror.changed_since(self._info_changes))
            self._info_changes = self._mirror.info_changes
        return self

    def loads(self, own: LoadBook) -> Loads:
        """The sum of this gateway's loads and those that the others have reported."""
        by_replica, by_node = self._as_arrays(own.own(), own.reads)
        known = self._reported
        self._reported = {}
        for name, gateway in self._mirror.gateways.items():
            info = gateway.info
            assert isinstance(info, GatewayInfo)
            is_known = name in known and known[name][0] is info
            reported = known[name][1] if is_known else self._as_arrays(info.loads, info.reads)
            self._reported[name] = (info, reported)
            by_replica += reported.by_replica
            by_node += reported.by_node
        queued_s, active, recent = by_replica.T
        return Loads(queued_s, active, recent, reads_s=by_node.T.take(self.nodes, axis=1))

    def _as_arrays(self, loads: Mapping[str, Load], reads: Mapping[str, ReadTimes]) -> _Reported:
        members = len(Load.__struct_fields__)
        in_order = map(loads.get, self._names, repeat(_IDLE))
        by_replica = np.fromiter(chain.from_iterable(map(astuple, in_order)), np.float64, members * len(self._names))
        reads_in_order = chain(map(reads.get, self._node_index, repeat(NO_READS)), [NO_READS])
        by_node = np.fromiter(chain.from_iterable(reads_in_order), np.float64, self.s_per_byte.size)
        return _Reported(by_replica.reshape(-1, members), by_node.reshape(-1, len(READ_SOURCES)))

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
        self.has_shared_tier = bool(self.reads_shared_tier.any())
        median = _index_of_median(self._s_per_token)
        self.prefill = _UNMEASURED_PREFILL if median is None else self._prefills[median]
        median = _index_of_median(self._load_s_per_byte)
        self.load_s_per_byte = 0.0 if median is None else float(self._load_s_per_byte[median])


def _holders(owners: Sequence[Owner | None], tier: Tier) -> Counts:
    return np.array([owner.holders.get(tier, NO_HOLDER) if owner else NO_HOLDER for owner in owners], np.intp)


def _index_of_median(times: Seconds) -> int | None:
    """Of the times that were measured, and so are finite. Of two middle values, the faster counts."""
    measured = np.count_nonzero(times < inf)
    if not measured:
        return None
    middle = (measured - 1) // 2
    return int(times.argpartition(middle)[middle])
