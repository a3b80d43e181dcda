"""The owners of a simulated cluster, and what they publish to a real feed."""

import asyncio
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from kvgrid_cache.index.backlog import BATCH_KEYS
from kvgrid_cache.index.feed import (
    OWNER_LIFETIME_S,
    SHARED,
    Changes,
    Feed,
    GatewayInfo,
    Info,
    Load,
    ReplicaInfo,
    ShardInfo,
    Update,
    shard_owner,
)
from kvgrid_cache.index.fingerprints import FINGERPRINT_BYTES, packed_fingerprints
from kvgrid_cache.index.publisher import FeedMark
from kvgrid_cache.policy.runs import STRIPE_NODES
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.keys import KEY_BYTES, split_keys
from kvgrid_cache.types.rates import PrefillCost
from kvgrid_router.cost import Candidate

PROMPT_CHUNKS = 500
BOOT = 1
_PREAMBLE_CHUNKS = 16
_SESSIONS = 200
_OTHER_GATEWAYS = 3
_HEARTBEATS_AT_ONCE = 8
_DRAM_SHARE = 60
_HBM_SHARE = 600
"""A node's drives hold so many times what its DRAM holds, and what one engine holds."""


class SimulatedCluster:
    """Its drives are full. Most chunks are only random fingerprints, and the sessions' chunks have keys too.

    Each session starts with a preamble that every engine and every arena holds. The rest lies on four nodes' drives, in
    two nodes' DRAM and in one engine.
    """

    def __init__(self, feed: Feed, chunks: int, nodes: int, replicas: int) -> None:
        self._feed = feed
        self._rng = np.random.default_rng(0)
        self.nodes = [f"node-{number}" for number in range(nodes)]
        self.candidates = [Candidate(f"replica-{number}", self.nodes[number % nodes]) for number in range(replicas)]
        self.gateways = [f"gateway-{number}" for number in range(_OTHER_GATEWAYS)]
        self._chunks_per_node = chunks // nodes
        self._versions: Counter[str] = Counter()
        self.publishing = asyncio.Lock()
        self._preamble = self.new_keys(_PREAMBLE_CHUNKS)
        session_count = max(1, min(_SESSIONS, chunks // PROMPT_CHUNKS // 10))
        self.sessions = [self._preamble + self.new_keys(PROMPT_CHUNKS - _PREAMBLE_CHUNKS) for _ in range(session_count)]

    @property
    def marks(self) -> list[FeedMark]:
        return [FeedMark(owner, BOOT, version) for owner, version in self._versions.items()]

    def new_keys(self, count: int) -> list[bytes]:
        return split_keys(self._rng.bytes(KEY_BYTES * count))

    async def fill(self) -> None:
        session_keys = self._place_sessions()
        for node in self.nodes:
            on_disk = self._rng.bytes(FINGERPRINT_BYTES * self._chunks_per_node)
            parts = [(shard_owner(node), Tier.DISK, 1), (shard_owner(node), Tier.DRAM, _DRAM_SHARE)]
            parts += [(replica, Tier.HBM, _HBM_SHARE) for replica, host in self.candidates if host == node]
            for owner, tier, share in parts:
                size = FINGERPRINT_BYTES * (self._chunks_per_node // share)
                start = FINGERPRINT_BYTES * self._rng.integers(self._chunks_per_node - size // FINGERPRINT_BYTES + 1)
                named = packed_fingerprints(session_keys[owner, tier])
                await self._publish_in_bulk(owner, tier, named + on_disk[start : start + size][len(named) :])
        await self.send_heartbeats()

    async def send_heartbeats(self) -> None:
        async with self.publishing:
            owners = list(self._versions)
            for start in range(0, len(owners), _HEARTBEATS_AT_ONCE):
                group = owners[start : start + _HEARTBEATS_AT_ONCE]
                await asyncio.gather(*(self._append(owner, Changes()) for owner in group))

    async def keep_alive(self) -> None:
        """Sends only as many heartbeats as the feed needs, so a mirror must have a clock that stands still."""
        while True:
            await asyncio.sleep(OWNER_LIFETIME_S / 4)
            await self.send_heartbeats()

    def next_update(self, owner: str, added: dict[Tier, bytes], removed: dict[Tier, bytes]) -> Update:
        """It has new speeds or new loads."""
        self._versions[owner] += 1
        return Update(owner, BOOT, self._versions[owner], self._info(owner), added, removed)

    def _info(self, owner: str) -> Info:
        noise = 1 + self._rng.random() / 10
        if owner in self.gateways:
            queues_s = self._rng.random(len(self.candidates)).tolist()
            loads = {
                replica: Load(queue_s, 1, queue_s)
                for (replica, _), queue_s in zip(self.candidates, queues_s, strict=True)
            }
            return GatewayInfo(loads, reads=dict.fromkeys(self.nodes, (noise - 1, noise - 1, 0.0)))
        node = owner.removeprefix(shard_owner(""))
        if node == owner:
            return ReplicaInfo(PrefillCost(3e-5 * noise, doubling_tokens=26624), load_rate=50e9 * noise)
        return ShardInfo(node, node, 1, {Tier.DISK: 5e9 * noise, Tier.REMOTE: 3e9 * noise, SHARED: 2e9 * noise})

    def _place_sessions(self) -> defaultdict[tuple[str, Tier], list[bytes]]:
        held: defaultdict[tuple[str, Tier], list[bytes]] = defaultdict(list)
        held[shard_owner(self.nodes[0]), Tier.DISK] += self._preamble
        for node in self.nodes:
            held[shard_owner(node), Tier.DRAM] += self._preamble
        for replica, _ in self.candidates:
            held[replica, Tier.HBM] += self._preamble
        for session in self.sessions:
            keys = session[_PREAMBLE_CHUNKS:]
            for key, node in zip(keys, self._some_nodes(STRIPE_NODES), strict=False):
                held[shard_owner(node), Tier.DISK].append(key)
            replica, node = self.candidates[self._rng.integers(len(self.candidates))]
            held[replica, Tier.HBM] += keys
            held[shard_owner(node), Tier.DRAM] += keys
            held[shard_owner(next(self._some_nodes(1))), Tier.DRAM] += keys[: len(keys) // 2]
        return held

    def _some_nodes(self, count: int) -> Iterator[str]:
        return itertools.cycle(self._rng.choice(self.nodes, count).tolist())

    async def _publish_in_bulk(self, owner: str, tier: Tier, packed: bytes) -> None:
        step = FINGERPRINT_BYTES * BATCH_KEYS
        for start in range(0, len(packed), step):
            async with self.publishing:
                await self._append(owner, Changes(added={tier: packed[start : start + step]}))

    async def _append(self, owner: str, changes: Changes) -> None:
        update = Update(owner, BOOT, self._versions[owner] + 1, self._info(owner), bulk=bool(changes.count))
        if not await self._feed.append(update, changes):
            raise RuntimeError(f"the feed has lost {owner}, because this machine is too busy to send its heartbeats")
        self._versions[owner] = update.version
