"""Turns a hit curve and some speeds into sizes, or into the reason not to offload."""

from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvgrid.units import number, percent, seconds, size
from kvgrid_cache.types.rates import PrefillCost

_WORTHWHILE_GAIN = 0.05
_SHARE_OF_GAIN = 0.98
_STAGED_PROMPTS = 4
_ENDURANCE_WRITES_PER_DAY = 3
"""What drives sold for mixed use are rated for."""
_DRIVE_UTILISATION = 0.5
_DAY_S = 86_400


class Demand(NamedTuple):
    hit_rates: NDArray[np.float64]
    """At each capacity in blocks."""
    block_tokens: int
    bytes_per_token: float
    longest_prompt: int
    typical_hit_tokens: int
    """The length of the prefix that the average reused token is part of."""
    prompt_tokens_per_s: float | None
    output_tokens_per_s: float | None

    @property
    def staging_tokens(self) -> int:
        """The DRAM that each node needs for restores to pass through."""
        return _STAGED_PROMPTS * self.longest_prompt

    def hit_rate(self, tokens: int) -> float:
        return float(self.hit_rates[min(tokens // self.block_tokens, len(self.hit_rates) - 1)])

    def tokens_for(self, hit_rate: float) -> int:
        return min(int(np.searchsorted(self.hit_rates, hit_rate)), len(self.hit_rates) - 1) * self.block_tokens


class Speeds(NamedTuple):
    """None where nothing was measured or given."""

    read_bytes_per_s: float | None = None
    read_latency_s: float = 0.0
    prefill: PrefillCost | None = None
    write_bytes_per_s: float | None = None


class Advice(NamedTuple):
    offloading_pays: bool
    verdict: str
    hbm_hit_rate: float
    hit_rate: float
    dram_bytes: int = 0
    disk_bytes: int = 0
    disk_read_bytes_per_s: float | None = None
    written_bytes_per_day: float | None = None
    drive_writes_per_day: float | None = None
    warnings: tuple[str, ...] = ()


def crossover_tokens(speeds: Speeds, bytes_per_token: float) -> int | None:
    """The length from which a drive beats recomputing. None if it never does."""
    assert speeds.prefill and speeds.read_bytes_per_s
    square = speeds.prefill.seconds_per_token / (2 * speeds.prefill.doubling_tokens)
    linear = speeds.prefill.seconds_per_token - bytes_per_token / speeds.read_bytes_per_s
    tokens = (-linear + (linear**2 + 4 * square * speeds.read_latency_s) ** 0.5) / (2 * square)
    return max(1, ceil(tokens)) if tokens < 1 << 24 else None


def advise(demand: Demand, hbm_tokens: int, speeds: Speeds, nodes: int) -> Advice:
    """The tiers overlap, as every chunk is written through, so the largest one alone sets the hit rate.

    `hbm_tokens` and `speeds` are each node's.
    """
    hbm_tokens *= nodes
    ceiling, in_hbm = float(demand.hit_rates[-1]), demand.hit_rate(hbm_tokens)
    if ceiling - in_hbm < _WORTHWHILE_GAIN:
        why = f"the engines' own cache already hits {percent(in_hbm)}, and " if in_hbm else ""
        return Advice(
            False, f"Offloading will not pay: {why}no cache can hit more than {percent(ceiling)}.", in_hbm, in_hbm
        )
    staging = nodes * demand.staging_tokens
    tokens = demand.tokens_for(in_hbm + _SHARE_OF_GAIN * (ceiling - in_hbm))
    hit_rate = demand.hit_rate(tokens)

    def bytes_of(count: float) -> int:
        return ceil(count * demand.bytes_per_token)

    gain = f"raises the hit rate from {percent(in_hbm)} to {percent(hit_rate)}"
    if slow := _why_too_slow(demand, speeds):
        verdict = f"This drive will not pay: {slow}. DRAM alone {gain}, if it is as large as shown."
        return Advice(True, verdict, in_hbm, hit_rate, bytes_of(max(tokens, staging)))
    if tokens <= staging:
        return Advice(
            True, f"DRAM alone {gain}. A drive adds only hits after a restart.", in_hbm, hit_rate, bytes_of(staging)
        )
    unchecked = (
        ""
        if speeds.prefill and speeds.read_bytes_per_s
        else " That holds if the drive beats recomputing: use --measure."
    )
    advice = Advice(
        True, f"Offloading pays: it {gain}.{unchecked}", in_hbm, hit_rate, bytes_of(staging), bytes_of(tokens)
    )
    if demand.prompt_tokens_per_s is None or demand.output_tokens_per_s is None:
        return advice
    prompt_bytes_per_s, dram = demand.prompt_tokens_per_s * demand.bytes_per_token, staging
    if speeds.read_bytes_per_s:  # DRAM must take the hits that the drive has no time for
        above_drive = hit_rate - _DRIVE_UTILISATION * nodes * speeds.read_bytes_per_s / prompt_bytes_per_s
        dram = max(staging, demand.tokens_for(above_drive) if above_drive > in_hbm else 0)
    written = (prompt_bytes_per_s * (1 - hit_rate) + demand.output_tokens_per_s * demand.bytes_per_token) * _DAY_S
    warnings = []
    if speeds.write_bytes_per_s and written / _DAY_S > nodes * speeds.write_bytes_per_s:
        warnings.append(f"That is {size(written / _DAY_S)}/s, more than the drives take: stores would be dropped.")
    if written / advice.disk_bytes > _ENDURANCE_WRITES_PER_DAY:
        enough = size(written / _ENDURANCE_WRITES_PER_DAY)
        warnings.append(f"Drives rated for {_ENDURANCE_WRITES_PER_DAY} writes a day must add up to {enough} to last.")
    return advice._replace(
        warnings=tuple(warnings),
        dram_bytes=bytes_of(dram),
        disk_read_bytes_per_s=prompt_bytes_per_s * (hit_rate - demand.hit_rate(max(dram, hbm_tokens))),
        written_bytes_per_day=written,
        drive_writes_per_day=written / advice.disk_bytes,
    )


def _why_too_slow(demand: Demand, speeds: Speeds) -> str | None:
    if speeds.prefill is None or speeds.read_bytes_per_s is None:
        return None
    tokens = demand.typical_hit_tokens
    restore_s = speeds.read_latency_s + tokens * demand.bytes_per_token / speeds.read_bytes_per_s
    if restore_s < (recompute_s := speeds.prefill.seconds(0, tokens)):
        return None
    return (
        f"at {size(speeds.read_bytes_per_s)}/s it restores a typical prefix of {number(tokens)} tokens in "
        f"{seconds(restore_s)}, and recomputing takes {seconds(recompute_s)}"
    )
