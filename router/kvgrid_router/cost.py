"""Predicts each replica's time to first token for a prompt: queue, then restore, then the remaining prefill.

The mirror gives each pair of an owner and a tier one bit. A chunk's mask has the bits of all that hold the chunk.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat, takewhile
from math import inf
from typing import NamedTuple

from kvgrid_cache.index.feed import ReplicaInfo, ShardInfo
from kvgrid_cache.index.mirror import Mirror, bits_of
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.rates import PrefillCost

_UNMEASURED_PREFILL = PrefillCost(seconds_per_token=1e-4, doubling_tokens=32768)
"""It only orders the very first requests, for which any positive cost will do."""


class Candidate(NamedTuple):
    """A replica that a request could be sent to."""

    replica: str
    node: str


@dataclass(frozen=True, slots=True)
class Prompt:
    """What the router knows of a request. Of one that the gateway has not tokenised, `tokens` is only a guess."""

    tokens: int
    keys: Sequence[bytes] = ()
    """One chunk key for each depth."""
    chunk_tokens: int = 1
    chunk_bytes: int = 0
    """The bytes that a restore moves for each key."""
    block_hashes: Sequence[bytes] = ()
    """These are finer than the keys, so that a chat shorter than a chunk is still recognised."""
    session: str | None = None
    block_tokens: int = 16


class Estimate(NamedTuple):
    """What a prompt would cost on one replica, without the replica's queue."""

    replica: str
    hbm_chunks: int
    restore_s: float
    """To get from the end of the HBM hit to the end of the cached prefix, by the cheaper way."""
    prefill_s: float
    """To compute the tokens after the cached prefix."""


class Forecast(NamedTuple):
    """What a prompt would cost on each candidate."""

    cached_chunks: int
    """The longest prefix that is held anywhere, or is being computed."""
    estimates: list[Estimate]

    def estimate_for(self, replica: str) -> Estimate | None:
        for estimate in self.estimates:
            if estimate.replica == replica:
                return estimate
        return None


class _ModelRates(NamedTuple):
    """How fast a model's replicas are."""

    prefill: PrefillCost
    load_s_per_byte: float
    """From the arena into the engine. 0 until a replica has measured it."""


def forecast(
    prompt: Prompt, candidates: Sequence[Candidate], mirror: Mirror, computing: Mapping[bytes, str], always: bool
) -> Forecast:
    """`computing` names the replica that was just sent a chunk. With `always`, a restore is taken even if slower."""
    masks = mirror.leading_holders(prompt.keys)
    owners = [mirror.owners.get(candidate.replica) for candidate in candidates]
    infos = [owner.info for owner in owners if owner and isinstance(owner.info, ReplicaInfo)]
    prefill, load_s_per_byte = _median_rates(infos)
    hbm_bits = [owner.bits.get(Tier.HBM, 0) if owner else 0 for owner in owners]
    hbm_depths = _hbm_depths(masks, sum(hbm_bits))
    stored = _StoredPrefix(masks, mirror)

    # The indexed prefix is extended by the chunks that one replica is about to compute.
    cached_chunks = len(masks)
    computing_replica = computing.get(prompt.keys[cached_chunks]) if cached_chunks < len(prompt.keys) else None
    if computing_replica is not None:
        cached_chunks = _end_of_computing(prompt.keys, cached_chunks, computing, computing_replica)
    cached_tokens = cached_chunks * prompt.chunk_tokens

    unstored_s = prefill.seconds(stored.chunks * prompt.chunk_tokens, cached_tokens)
    prefill_s = prefill.seconds(cached_tokens, prompt.tokens)

    def restore_s(node: str, hbm_chunks: int) -> float:
        recompute_s = prefill.seconds(hbm_chunks * prompt.chunk_tokens, cached_tokens)
        if hbm_chunks >= stored.chunks or node not in stored.shards:
            return recompute_s
        s_per_byte = stored.fetch_s_per_byte(node, hbm_chunks) + (stored.chunks - hbm_chunks) * load_s_per_byte
        from_cache_s = s_per_byte * prompt.chunk_bytes + unstored_s
        return from_cache_s if always else min(from_cache_s, recompute_s)

    estimates = []
    restores_s: dict[tuple[str, int], float] = {}  # a node's replicas mostly have the same HBM hit
    for (replica, node), hbm_bit in zip(candidates, hbm_bits, strict=True):
        hbm_chunks = cached_chunks if replica == computing_replica else hbm_depths.get(hbm_bit, 0)
        start = (node, hbm_chunks)
        if start not in restores_s:
            restores_s[start] = restore_s(node, hbm_chunks)
        estimates.append(Estimate(replica, hbm_chunks, restores_s[start], prefill_s))
    return Forecast(cached_chunks, estimates)


def _median_rates(infos: Sequence[ReplicaInfo]) -> _ModelRates:
    """If each replica were judged by its own figures, one that once looked slow would never be measured again.

    Of two middle values, the faster counts.
    """
    costs = sorted((info.prefill for info in infos if info.prefill), key=lambda cost: cost.seconds_per_token)
    load_rates = sorted(info.load_rate for info in infos if info.load_rate)
    return _ModelRates(
        prefill=costs[(len(costs) - 1) // 2] if costs else _UNMEASURED_PREFILL,
        load_s_per_byte=1 / load_rates[len(load_rates) // 2] if load_rates else 0.0,
    )


def _hbm_depths(masks: Sequence[int], replica_bits: int) -> dict[int, int]:
    """For each of `replica_bits`, how many leading masks have it."""
    depths: dict[int, int] = {}
    for depth, mask in enumerate([*masks, 0]):
        ending_here = replica_bits & ~mask
        if ending_here:
            depths |= dict.fromkeys(bits_of(ending_here), depth)
            replica_bits &= mask
            if not replica_bits:
                break
    return depths


def _end_of_computing(keys: Sequence[bytes], start: int, computing: Mapping[bytes, str], replica: str) -> int:
    """The first depth, from `start` on, whose chunk `replica` is not about to compute."""
    end = start
    while end < len(keys) and computing.get(keys[end]) == replica:
        end += 1
    return end


class _StoredPrefix:
    """The leading chunks of a prefix that shards hold, and what it takes to bring them into a node's arena.

    A long prompt has hundreds of chunks, so no Python step is taken for each chunk. Instead the masks become the rows
    of a table of bytes, and each column becomes one large integer. One shift and one `and` then test a bit in all masks
    at once.
    """

    def __init__(self, masks: Sequence[int], mirror: Mirror) -> None:
        self.shards: dict[str, tuple[int, int, dict[str, float]]] = {}
        """By node: the bit of its DRAM, the bit of its disk, and its rates."""
        for owner in mirror.owners.values():
            if isinstance(owner.info, ShardInfo):
                self.shards[owner.info.node] = (owner.bits[Tier.DRAM], owner.bits[Tier.DISK], owner.info.rates)
        shard_bits = sum(dram_bit | disk_bit for dram_bit, disk_bit, _ in self.shards.values())
        shard_masks = map(shard_bits.__and__, masks)
        held_masks = list(takewhile(bool, shard_masks))
        self.chunks = len(held_masks)

        row_bytes = shard_bits.bit_length() // 8 + 1
        table = b"".join(map(int.to_bytes, held_masks, repeat(row_bytes)))
        self._columns = [int.from_bytes(table[column::row_bytes], "little") for column in reversed(range(row_bytes))]
        """Column `n` holds bits `8n` to `8n + 7` of every mask. Its lowest byte is that of the first chunk."""
        self._ones = int.from_bytes(b"\1" * self.chunks)

    def fetch_s_per_byte(self, node: str, start: int) -> float:
        """To bring one byte of each chunk from `start` on into a node's arena. Its disk and its peers work at once."""
        dram_bit, disk_bit, rates = self.shards[node]
        in_dram = self._held(dram_bit, start)
        local_chunks = (in_dram | self._held(disk_bit, start)).bit_count()
        disk_chunks = local_chunks - in_dram.bit_count()
        remote_chunks = self.chunks - start - local_chunks
        return max(disk_chunks / rates.get(Tier.DISK, inf), remote_chunks / rates.get(Tier.REMOTE, inf))

    def _held(self, bit: int, start: int) -> int:
        """An integer with a byte for each chunk from `start` on. The byte is 1 if the chunk's mask has `bit`."""
        place = bit.bit_length() - 1
        column = self._columns[place // 8]
        return (column >> (8 * start + place % 8)) & self._ones
