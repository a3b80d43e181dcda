"""Predicts each replica's time to first token for a prompt: queue, then restore, then the remaining prefill."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvgrid_cache.chunk import Tier
from kvgrid_cache.index.feed import ReplicaInfo, ShardInfo
from kvgrid_cache.index.mirror import Mirror
from kvgrid_cache.rates import PrefillCost

_UNMEASURED_PREFILL = PrefillCost(seconds_per_token=1e-4, doubling_tokens=32768)
"""Only orders the very first requests, for which any positive cost will do."""
_UNMEASURED = ReplicaInfo()


class Candidate(NamedTuple):
    replica: str
    node: str


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: int
    keys: Sequence[bytes] = ()
    chunk_tokens: int = 1
    chunk_bytes: int = 0
    block_hashes: Sequence[bytes] = ()
    """Finer than the keys, so that a chat shorter than a chunk is still recognised."""
    session: str | None = None


class Estimate(NamedTuple):
    replica: str
    hbm_chunks: int
    restore_s: float
    """To get from the end of the HBM hit to the end of the cached prefix, by the cheaper way."""
    prefill_s: float


class Forecast(NamedTuple):
    cached_chunks: int
    """The longest prefix that is held anywhere."""
    estimates: list[Estimate]


def forecast(
    prompt: Prompt, candidates: Sequence[Candidate], mirror: Mirror, computing: Mapping[bytes, str], always: bool
) -> Forecast:
    """`computing` names the replica that was just sent a chunk. With `always`, a restore is taken even if slower."""
    masks = mirror.leading_holders(prompt.keys)
    owners = [mirror.owners.get(candidate.replica) for candidate in candidates]
    infos = [owner.info if owner and isinstance(owner.info, ReplicaInfo) else _UNMEASURED for owner in owners]
    bits = [owner.bits.get(Tier.HBM, 0) if owner else 0 for owner in owners]
    depths = _hbm_depths(masks, sum(bits))
    shards = {owner.info.node: owner for owner in mirror.owners.values() if isinstance(owner.info, ShardInfo)}
    shard_bits = sum(bit for owner in shards.values() for bit in owner.bits.values())
    stored = [mask & shard_bits for mask in masks]
    stored_chunks = [*stored, 0].index(0)
    local = _LocalCounts(stored[:stored_chunks])
    cached, computer = _follow_computing(prompt.keys, len(masks), computing)
    typical = next((info.prefill for info in infos if info.prefill), _UNMEASURED_PREFILL)

    estimates = []
    for candidate, info, bit in zip(candidates, infos, bits, strict=True):
        prefill = info.prefill or typical
        hbm = cached if candidate.replica == computer else depths.get(bit, 0)
        shard = shards.get(candidate.node)
        reached, restore_s = hbm, 0.0
        if hbm < stored_chunks and shard is not None and isinstance(shard.info, ShardInfo):
            dram, disk = local.count(hbm, shard.bits[Tier.DRAM], shard.bits[Tier.DISK])
            chunks, rates = stored_chunks - hbm, shard.info.rates
            fetch_s = max(_seconds(disk, rates.get("disk")), _seconds(chunks - dram - disk, rates.get("remote")))
            took_s = (fetch_s + _seconds(chunks, info.load_rate)) * prompt.chunk_bytes
            if always or took_s < prefill.seconds(hbm * prompt.chunk_tokens, stored_chunks * prompt.chunk_tokens):
                reached, restore_s = stored_chunks, took_s
        restore_s += prefill.seconds(reached * prompt.chunk_tokens, cached * prompt.chunk_tokens)
        prefill_s = prefill.seconds(cached * prompt.chunk_tokens, prompt.tokens)
        estimates.append(Estimate(candidate.replica, hbm, restore_s, prefill_s))
    return Forecast(cached, estimates)


def _seconds(amount: int, rate: float | None) -> float:
    return amount / rate if rate else 0.0


def _hbm_depths(masks: Sequence[int], replica_bits: int) -> dict[int, int]:
    """How many leading chunks each replica's bit is set for."""
    depths = {}
    for depth, mask in enumerate([*masks, 0]):
        if dropped := replica_bits & ~mask:
            replica_bits &= mask
            while dropped:
                bit = dropped & -dropped
                depths[bit] = depth
                dropped ^= bit
            if not replica_bits:
                break
    return depths


def _follow_computing(keys: Sequence[bytes], start: int, computing: Mapping[bytes, str]) -> tuple[int, str | None]:
    """Extends the indexed prefix by the chunks that one replica is about to compute."""
    replica = computing.get(keys[start]) if start < len(keys) else None
    end = start
    while replica is not None and end < len(keys) and computing.get(keys[end]) == replica:
        end += 1
    return end, replica


class _LocalCounts:
    """Counts a shard's chunks from some depth on, in constant time per replica however the prefix is striped."""

    def __init__(self, masks: Sequence[int]) -> None:
        self._positions: dict[int, int] = {}
        by_mask: dict[int, int] = {}
        for depth, mask in enumerate(masks):
            by_mask[mask] = by_mask.get(mask, 0) | 1 << depth
        for mask, positions in by_mask.items():
            while mask:
                bit = mask & -mask
                self._positions[bit] = self._positions.get(bit, 0) | positions
                mask ^= bit

    def count(self, start: int, dram_bit: int, disk_bit: int) -> tuple[int, int]:
        """The chunks in that shard's DRAM, and those only on its disk."""
        dram, disk = self._positions.get(dram_bit, 0) >> start, self._positions.get(disk_bit, 0) >> start
        return dram.bit_count(), (disk & ~dram).bit_count()
