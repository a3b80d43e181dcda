"""Predicts each replica's time to first token for a prompt: queue, then restore, then the remaining prefill."""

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
"""Only orders the very first requests, for which any positive cost will do."""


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
    block_tokens: int = 16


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
    prefill, load_rate = _model_rates([owner.info for owner in owners if owner and isinstance(owner.info, ReplicaInfo)])
    bits = [owner.bits.get(Tier.HBM, 0) if owner else 0 for owner in owners]
    depths = _hbm_depths(masks, sum(bits))
    stored = _Stored(masks, mirror)
    cached, computer = _follow_computing(prompt.keys, len(masks), computing)

    load_s_per_byte = 1 / load_rate if load_rate else 0.0
    unstored_s = prefill.seconds(stored.chunks * prompt.chunk_tokens, cached * prompt.chunk_tokens)
    prefill_s = prefill.seconds(cached * prompt.chunk_tokens, prompt.tokens)

    def restore_s(node: str, hbm: int) -> float:
        recompute_s = prefill.seconds(hbm * prompt.chunk_tokens, cached * prompt.chunk_tokens)
        if hbm >= stored.chunks or node not in stored.shards:
            return recompute_s
        seconds_per_byte = stored.fetch_s_per_byte(node, hbm) + (stored.chunks - hbm) * load_s_per_byte
        took_s = seconds_per_byte * prompt.chunk_bytes + unstored_s
        return took_s if always else min(took_s, recompute_s)

    starts = [
        (node, cached if replica == computer else depths.get(bit, 0))
        for (replica, node), bit in zip(candidates, bits, strict=True)
    ]
    restores = {start: restore_s(*start) for start in set(starts)}  # a node's replicas mostly share one
    estimates = [
        Estimate(candidate.replica, start[1], restores[start], prefill_s)
        for candidate, start in zip(candidates, starts, strict=True)
    ]
    return Forecast(cached, estimates)


def _model_rates(infos: Sequence[ReplicaInfo]) -> tuple[PrefillCost, float | None]:
    """The replicas' medians. By its own figures, a replica that once looked slow would never be measured again."""
    costs = sorted((info.prefill for info in infos if info.prefill), key=lambda cost: cost.seconds_per_token)
    rates = sorted(info.load_rate for info in infos if info.load_rate)
    return costs[(len(costs) - 1) // 2] if costs else _UNMEASURED_PREFILL, rates[len(rates) // 2] if rates else None


def _hbm_depths(masks: Sequence[int], replica_bits: int) -> dict[int, int]:
    """How many leading chunks each replica's bit is set for."""
    depths: dict[int, int] = {}
    for depth, mask in enumerate([*masks, 0]):
        if dropped := replica_bits & ~mask:
            replica_bits &= mask
            depths |= dict.fromkeys(bits_of(dropped), depth)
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


class _Stored:
    """The part of a prefix that shards hold. It takes no Python step per chunk, as a long prompt has hundreds."""

    def __init__(self, masks: Sequence[int], mirror: Mirror) -> None:
        self.shards = {
            owner.info.node: (owner.bits[Tier.DRAM], owner.bits[Tier.DISK], owner.info.rates)
            for owner in mirror.owners.values()
            if isinstance(owner.info, ShardInfo)
        }
        shard_bits = sum(dram | disk for dram, disk, _ in self.shards.values())
        held = list(takewhile(bool, map(shard_bits.__and__, masks)))
        self.chunks, width = len(held), shard_bits.bit_length() // 8 + 1
        rows = b"".join(map(int.to_bytes, held, repeat(width)))
        self._columns = [int.from_bytes(rows[byte::width], "little") for byte in reversed(range(width))]
        self._ones = int.from_bytes(b"\1" * self.chunks)

    def fetch_s_per_byte(self, node: str, start: int) -> float:
        """To bring one byte of each chunk from `start` on into a node's arena. Its disk and its peers work at once."""
        dram_bit, disk_bit, rates = self.shards[node]
        dram = self._held(dram_bit, start)
        local = (dram | self._held(disk_bit, start)).bit_count()
        disk_s = (local - dram.bit_count()) / rates.get("disk", inf)
        return max(disk_s, (self.chunks - start - local) / rates.get("remote", inf))

    def _held(self, bit: int, start: int) -> int:
        """A byte for each chunk from `start` on, which is 1 if the chunk's mask has `bit`."""
        place = bit.bit_length() - 1
        return self._columns[place >> 3] >> (8 * start + (place & 7)) & self._ones
