"""A cluster's tiers and its index, holding keys and no bytes. Eviction, placement and the mirror are the real code."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.index.feed import Info, ReplicaInfo, ShardInfo, Update, shard_owner
from kvgrid_cache.index.mirror import Mirror
from kvgrid_cache.policy.eviction import rank_of
from kvgrid_cache.policy.homes import Home, choose_homes
from kvgrid_cache.policy.slots import SlotTable
from kvgrid_cache.types.chunk import Chunk, Tier
from kvgrid_cache.types.keys import NO_PARENT
from kvgrid_cache.types.rates import PrefillCost
from kvgrid_router.cost import Candidate


class Cluster(NamedTuple):
    """Budgets and rates are each replica's or each node's."""

    nodes: int
    replicas_per_node: int
    chunk_tokens: int
    chunk_bytes: int
    hbm_tokens: int
    dram_bytes: int
    disk_bytes: int
    disk_bytes_per_s: float
    network_bytes_per_s: float
    load_bytes_per_s: float
    prefill: PrefillCost


class SimulatedPool:
    def __init__(self, cluster: Cluster) -> None:
        nodes = [f"node-{node}" for node in range(cluster.nodes)]
        self.replicas = [Candidate(f"{node}/{n}", node) for node in nodes for n in range(cluster.replicas_per_node)]
        self.mirror = Mirror(EmbeddedFeed())
        self.written_chunks = 0
        rates = {"disk": cluster.disk_bytes_per_s, "remote": cluster.network_bytes_per_s}
        self._infos: dict[str, Info] = {shard_owner(n): ShardInfo(n, n, cluster.disk_bytes, rates) for n in nodes}
        self._infos |= {replica: ReplicaInfo(cluster.prefill, cluster.load_bytes_per_s) for replica, _ in self.replicas}
        self._news: defaultdict[str, dict[tuple[Tier, bytes], bool]] = defaultdict(dict, {o: {} for o in self._infos})
        self._homes = [Home(node, node, cluster.disk_bytes // cluster.chunk_bytes) for node in nodes]
        self._held_by: dict[bytes, SlotTable] = {}

        def table(chunks: int, owner: str, tier: Tier) -> SlotTable:
            return SlotTable(0, chunks, partial(self._note, owner, tier))

        self._hbm = {r: table(cluster.hbm_tokens // cluster.chunk_tokens, r, Tier.HBM) for r, _ in self.replicas}
        self._dram = {n: table(cluster.dram_bytes // cluster.chunk_bytes, shard_owner(n), Tier.DRAM) for n in nodes}
        self._disk = {home.node: table(home.weight, shard_owner(home.node), Tier.DISK) for home in self._homes}
        self._shard_bits = 0

    async def publish(self) -> None:
        """Brings the mirror up to date. The real index lags by some milliseconds, and this one does not."""
        for name, news in self._news.items():
            changes: dict[bool, defaultdict[Tier, list[bytes]]] = {True: defaultdict(list), False: defaultdict(list)}
            for (tier, key), held in news.items():
                changes[held][tier].append(key)
            added, removed = ({tier: b"".join(keys) for tier, keys in changes[held].items()} for held in (True, False))
            version = owner.version + 1 if (owner := self.mirror.owners.get(name)) else 1
            await self.mirror.apply(Update(name, 1, version, self._infos[name], added, removed))
        self._news.clear()
        self._shard_bits = self._shard_bits or sum(b for b, (_, t) in self.mirror.by_bit.items() if t is not Tier.HBM)

    def hbm_chunks(self, replica: str, keys: Sequence[bytes]) -> int:
        held = self._hbm[replica].published
        return next((depth for depth, key in enumerate(keys) if key not in held), len(keys))

    def locate(self, node: str, keys: Sequence[bytes]) -> list[Tier]:
        """Where the leading keys lie, as a node sees it, as far as its DRAM could stage them."""
        tiers, dram, disk = [], self._dram[node], self._disk[node]
        for key in keys[: dram.capacity]:
            if key in dram.published:
                tiers.append(Tier.DRAM)
            elif key in disk.published:
                tiers.append(Tier.DISK)
            elif self.mirror.holders(key) & self._shard_bits:
                tiers.append(Tier.REMOTE)
            else:
                break
        return tiers

    def use(self, replica: Candidate, keys: Sequence[bytes], in_hbm: int, used_at: int) -> None:
        """Leaves the tiers as a request with these keys does. What hit in HBM is not brought back to DRAM."""
        hbm, dram = self._hbm[replica.replica], self._dram[replica.node]
        for depth in [depth for depth, key in enumerate(keys) if not hbm.touch(key, used_at)]:
            keep(hbm, keys[depth], depth, used_at)
        absent = [depth for depth, key in enumerate(keys) if not dram.touch(key, used_at)]
        for depth in (depth for depth in absent if depth >= in_hbm):
            keep(dram, keys[depth], depth, used_at)
        if not (dram.capacity and self._homes[0].weight):
            return
        unkept = [
            d for d, key in enumerate(keys) if not ((disk := self._held_by.get(key)) and disk.touch(key, used_at))
        ]
        for depth in unkept:
            disk = self._disk[choose_homes(keys[depth], self._homes, 1)[0]]
            if keep(disk, keys[depth], depth, used_at):
                self._held_by[keys[depth]] = disk
                self.written_chunks += 1

    def _note(self, owner: str, tier: Tier, key: bytes, held: bool) -> None:
        self._news[owner][tier, key] = held
        if tier is Tier.DISK and not held:
            del self._held_by[key]


def keep(table: SlotTable, key: bytes, depth: int, used_at: int) -> bool:
    slot = table.allocate(1, rank_of(used_at, depth))
    if slot is not None:
        table.publish(slot, Chunk(key, NO_PARENT, depth, 1, b"", b"", 0), used_at)
        table.release(slot)
    return slot is not None
