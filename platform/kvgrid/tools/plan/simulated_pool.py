"""A cluster's tiers and its index, for the simulation."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.index.feed import SHARED, Info, ReplicaInfo, ShardInfo, Update, shard_owner
from kvgrid_cache.index.mirror import Mirror
from kvgrid_cache.policy.eviction import rank_of
from kvgrid_cache.policy.homes import Home
from kvgrid_cache.policy.runs import Runs, Stripes, Whereabouts
from kvgrid_cache.policy.slots import SlotTable
from kvgrid_cache.types.chunk import Chunk, Tier
from kvgrid_cache.types.keys import NO_PARENT
from kvgrid_cache.types.rates import PrefillCost
from kvgrid_router.cost import Candidate

_CHUNK_SIZE = 1
"""A simulated tier counts its capacity in chunks, and not in bytes."""
_NO_TENANT = b""
_NO_MODEL = b""
_EPOCH = 0
_DISK_COPIES = 1
_BOOT = 1
"""No simulated owner ever restarts."""

_Changes = dict[tuple[Tier, bytes], bool]
"""By tier and key: True if an owner has added the chunk, and False if it has removed it."""


class Cluster(NamedTuple):
    """The size and the speeds of a simulated cluster."""

    nodes: int
    replicas_per_node: int
    chunk_tokens: int
    chunk_bytes: int
    hbm_tokens: int
    """Of each replica."""
    dram_bytes: int
    """Of each node, as are the next three."""
    disk_bytes: int
    disk_bytes_per_s: float
    network_bytes_per_s: float
    load_bytes_per_s: float
    """From the arena into one replica's engine."""
    prefill: PrefillCost
    shared_bytes: int = 0
    """Of the shared tier, which all nodes use."""
    shared_bytes_per_s: float = 0.0
    """From there into one node."""
    may_split: bool = True
    """False for a model whose prefixes are of use only as a whole."""

    @property
    def read_rates(self) -> dict[str, float]:
        """Bytes per second into a node's arena, by source."""
        rates = {Tier.DISK.value: self.disk_bytes_per_s, Tier.REMOTE.value: self.network_bytes_per_s}
        return rates | {SHARED: self.shared_bytes_per_s} if self.shared_bytes else rates


class SimulatedPool:
    """Tracks which tier holds which key, and stores no KV. Eviction, placement and the mirror are the real code."""

    def __init__(self, cluster: Cluster) -> None:
        nodes = [f"node-{number}" for number in range(cluster.nodes)]
        self.replicas = [
            Candidate(f"{node}/{number}", node) for node in nodes for number in range(cluster.replicas_per_node)
        ]
        self.mirror = Mirror(EmbeddedFeed())
        self.written_chunks = 0

        hbm_chunks = cluster.hbm_tokens // cluster.chunk_tokens
        dram_chunks = cluster.dram_bytes // cluster.chunk_bytes
        disk_chunks = cluster.disk_bytes // cluster.chunk_bytes
        rates = cluster.read_rates
        self._info_by_owner: dict[str, Info] = {}
        self._hbm: dict[str, SlotTable] = {}
        self._dram: dict[str, SlotTable] = {}
        self._disk: dict[str, SlotTable] = {}
        for node in nodes:
            owner = shard_owner(node)
            self._info_by_owner[owner] = ShardInfo(node=node, shard=node, disk_bytes=cluster.disk_bytes, rates=rates)
            self._dram[node] = SlotTable(0, dram_chunks, partial(self._on_dram_change, node))
            self._disk[node] = SlotTable(0, disk_chunks, partial(self._on_disk_change, node))
        for candidate in self.replicas:
            self._info_by_owner[candidate.replica] = ReplicaInfo(cluster.prefill, cluster.load_bytes_per_s)
            self._hbm[candidate.replica] = SlotTable(0, hbm_chunks, partial(self._on_hbm_change, candidate.replica))
        self._shared = SlotTable(0, cluster.shared_bytes // cluster.chunk_bytes, lambda _key, _held: None)
        self._stripes = Stripes(Home(node=node, shard=node, weight=disk_chunks) for node in nodes)
        self._runs = {node: Runs(partial(self._whereabouts, node)) for node in nodes}
        self._writes_to_disk = dram_chunks > 0 and disk_chunks > 0
        """Chunks pass through DRAM on their way to a disk."""
        self.disk_node: dict[bytes, str] = {}
        self.dram_nodes: dict[bytes, list[str]] = {}
        """This and `disk_node` say where each key is."""

        # Each owner starts with an entry, so that the first `publish` introduces all of them to the mirror.
        self._unpublished: defaultdict[str, _Changes] = defaultdict(dict, {owner: {} for owner in self._info_by_owner})

    async def publish(self) -> None:
        """Brings the mirror up to date. The real index lags by some milliseconds, and this one does not."""
        await self.mirror.apply(*(self._update_of(owner, changes) for owner, changes in self._unpublished.items()))
        self._unpublished.clear()

    def hbm_chunks(self, replica: str, keys: Sequence[bytes]) -> int:
        """The number of leading keys that the replica's HBM holds."""
        held = self._hbm[replica].published
        missing_depths = (depth for depth, key in enumerate(keys) if key not in held)
        return next(missing_depths, len(keys))

    def locate(self, node: str, keys: Sequence[bytes]) -> list[str]:
        """The source of each leading key that the node could restore: a tier, or `SHARED`."""
        dram = self._dram[node]
        sources: list[str] = []
        for key in keys if dram.capacity else ():
            if key in dram.published:
                sources.append(Tier.DRAM)
            elif self.disk_node.get(key) == node:
                sources.append(Tier.DISK)
            elif key in self.disk_node or key in self.dram_nodes:
                sources.append(Tier.REMOTE)
            elif key in self._shared.published:
                sources.append(SHARED)
            else:
                break
        return sources

    def use(self, replica: Candidate, keys: Sequence[bytes], hbm_hit_chunks: int, used_at: int) -> None:
        """Changes the tiers as a request with these keys would. Chunks that hit in HBM do not come back to DRAM."""
        hbm = self._hbm[replica.replica]
        for depth in _touch_all(hbm, keys, used_at):
            keep(hbm, keys[depth], depth, used_at)
        dram = self._dram[replica.node]
        for depth in _touch_all(dram, keys, used_at):
            if depth >= hbm_hit_chunks:
                keep(dram, keys[depth], depth, used_at)
        if self._writes_to_disk:
            self._use_disks(replica.node, keys, used_at)
        if dram.capacity and self._shared.capacity:
            for depth in _touch_all(self._shared, keys, used_at):
                keep(self._shared, keys[depth], depth, used_at)

    def _use_disks(self, writer: str, keys: Sequence[bytes], used_at: int) -> None:
        missing_depths = []
        for depth, key in enumerate(keys):
            node = self.disk_node.get(key)
            if node is None or not self._disk[node].touch(key, used_at):
                missing_depths.append(depth)
        for depth in missing_depths:
            key = keys[depth]
            parent = keys[depth - 1] if depth else NO_PARENT
            (node,) = self._runs[writer].place(self._stripes, key, parent, used_at, _DISK_COPIES, lambda _: True)
            self.written_chunks += keep(self._disk[node], key, depth, used_at)

    def _whereabouts(self, asking_node: str, key: bytes) -> Whereabouts:
        disk_nodes = [self.disk_node[key]] if key in self.disk_node else []
        return Whereabouts(disk_nodes, sum(node != asking_node for node in self.dram_nodes.get(key, ())))

    def _on_hbm_change(self, replica: str, key: bytes, held: bool) -> None:
        self._unpublished[replica][Tier.HBM, key] = held

    def _on_dram_change(self, node: str, key: bytes, held: bool) -> None:
        self._unpublished[shard_owner(node)][Tier.DRAM, key] = held
        if held:
            self.dram_nodes.setdefault(key, []).append(node)
        elif len(self.dram_nodes[key]) > 1:
            self.dram_nodes[key].remove(node)
        else:
            del self.dram_nodes[key]

    def _on_disk_change(self, node: str, key: bytes, held: bool) -> None:
        self._unpublished[shard_owner(node)][Tier.DISK, key] = held
        if held:
            self.disk_node[key] = node
        else:
            del self.disk_node[key]

    def _update_of(self, owner: str, changes: _Changes) -> Update:
        added: defaultdict[Tier, list[bytes]] = defaultdict(list)
        removed: defaultdict[Tier, list[bytes]] = defaultdict(list)
        for (tier, key), held in changes.items():
            if held:
                added[tier].append(key)
            else:
                removed[tier].append(key)
        known = self.mirror.owners.get(owner)
        return Update(
            owner=owner,
            boot=_BOOT,
            version=known.version + 1 if known else 1,
            info=self._info_by_owner[owner],
            added={tier: b"".join(keys) for tier, keys in added.items()},
            removed={tier: b"".join(keys) for tier, keys in removed.items()},
        )


def _touch_all(table: SlotTable, keys: Sequence[bytes], used_at: int) -> list[int]:
    """Marks the keys that the table holds as used, and returns the depths of the others.

    It comes before any store, so that a request does not evict its own chunks.
    """
    return [depth for depth, key in enumerate(keys) if not table.touch(key, used_at)]


def keep(table: SlotTable, key: bytes, depth: int, used_at: int) -> bool:
    """Stores a key in a simulated tier. Returns False if the tier has nothing of lower priority to evict for it."""
    slot = table.allocate(_CHUNK_SIZE, rank_of(used_at, depth))
    if slot is None:
        return False
    # This runs for every chunk, and keyword arguments would make it slower.
    table.publish(slot, Chunk(key, NO_PARENT, depth, _CHUNK_SIZE, _NO_TENANT, _NO_MODEL, _EPOCH), used_at)
    table.release(slot)
    return True
