"""Turns a hit curve and some speeds into tier sizes, or into the reason not to offload."""

from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvgrid.tools.plan.document import Advice
from kvgrid.units import number, percent, seconds, size
from kvgrid_cache.types.rates import PrefillCost

_MIN_GAIN = 0.05
"""Offloading pays only if a cache without limit adds this much to the hit rate of HBM."""
_SHARE_OF_GAIN = 0.98
"""The advised capacity gets this share of what a cache without limit would add."""
_STAGED_PROMPTS = 4
_ENDURANCE_WRITES_PER_DAY = 3
"""The drive writes per day that drives sold for mixed use are rated for."""
_MAX_DRIVE_UTILISATION = 0.5
_MAX_CROSSOVER_TOKENS = 1 << 24
_DAY_S = 86_400


class Demand(NamedTuple):
    """Sums up what some traffic asks of a cache."""

    hit_rates: NDArray[np.float64]
    """The hit rate at each capacity in blocks."""
    block_tokens: int
    bytes_per_token: float
    longest_prompt: int
    typical_hit_tokens: int
    """The length of the prefix that the average reused token is part of."""
    prompt_tokens_per_s: float | None
    output_tokens_per_s: float | None
    """Both rates are None if the traffic has no times."""

    @property
    def staging_tokens(self) -> int:
        """The DRAM that each node needs for restores to pass through."""
        return _STAGED_PROMPTS * self.longest_prompt

    @property
    def ideal_hit_rate(self) -> float:
        """The hit rate of a cache without limit."""
        return float(self.hit_rates[-1])

    def hit_rate(self, tokens: int) -> float:
        blocks = min(tokens // self.block_tokens, len(self.hit_rates) - 1)
        return float(self.hit_rates[blocks])

    def tokens_for(self, hit_rate: float) -> int:
        """The smallest capacity with this hit rate, or the whole working set if no capacity has it."""
        blocks = min(int(np.searchsorted(self.hit_rates, hit_rate)), len(self.hit_rates) - 1)
        return blocks * self.block_tokens

    def bytes_of(self, tokens: int) -> int:
        return ceil(tokens * self.bytes_per_token)


class Speeds(NamedTuple):
    """The speeds of one node's drives and of one replica's prefill. Each is None unless it was measured or given."""

    read_bytes_per_s: float | None = None
    read_latency_s: float = 0.0
    prefill: PrefillCost | None = None
    write_bytes_per_s: float | None = None

    @property
    def can_compare_restore_with_prefill(self) -> bool:
        return bool(self.prefill and self.read_bytes_per_s)


def crossover_tokens(speeds: Speeds, bytes_per_token: float) -> int | None:
    """The length from which a drive beats recomputing. None if it never does."""
    assert speeds.prefill and speeds.read_bytes_per_s
    # Recomputing n tokens takes `quadratic * n**2 + linear * n - read_latency_s` longer than reading them.
    quadratic = speeds.prefill.seconds_per_token / (2 * speeds.prefill.doubling_tokens)
    linear = speeds.prefill.seconds_per_token - bytes_per_token / speeds.read_bytes_per_s
    discriminant = linear**2 + 4 * quadratic * speeds.read_latency_s
    tokens = (-linear + discriminant**0.5) / (2 * quadratic)
    return max(1, ceil(tokens)) if tokens < _MAX_CROSSOVER_TOKENS else None


def advise(demand: Demand, node_hbm_tokens: int, speeds: Speeds, nodes: int) -> Advice:
    """Every chunk is written through all tiers, so they overlap, and the largest one alone sets the hit rate."""
    hbm_tokens = nodes * node_hbm_tokens
    hbm_hit_rate = demand.hit_rate(hbm_tokens)
    possible_gain = demand.ideal_hit_rate - hbm_hit_rate
    advice = Advice(
        offloading_pays=possible_gain >= _MIN_GAIN,
        verdict="",
        hbm_hit_rate=hbm_hit_rate,
        hit_rate=hbm_hit_rate,
        dram_bytes=0,
        disk_bytes=0,
        disk_read_bytes_per_s=None,
        written_bytes_per_day=None,
        drive_writes_per_day=None,
        warnings=[],
    )
    if not advice["offloading_pays"]:
        hbm_hits = f"the engines' own cache already hits {percent(hbm_hit_rate)}, and " if hbm_hit_rate else ""
        ceiling = percent(demand.ideal_hit_rate)
        advice["verdict"] = f"Offloading will not pay: {hbm_hits}no cache can hit more than {ceiling}."
        return advice

    staging_tokens = nodes * demand.staging_tokens
    capacity_tokens = demand.tokens_for(hbm_hit_rate + _SHARE_OF_GAIN * possible_gain)
    advice["hit_rate"] = demand.hit_rate(capacity_tokens)
    advice["dram_bytes"] = demand.bytes_of(staging_tokens)
    gain = f"raises the hit rate from {percent(hbm_hit_rate)} to {percent(advice['hit_rate'])}"
    if too_slow := _why_drive_is_too_slow(demand, speeds):
        advice["verdict"] = f"This drive will not pay: {too_slow}. DRAM alone {gain}, if it is as large as shown."
        advice["dram_bytes"] = demand.bytes_of(max(capacity_tokens, staging_tokens))
    elif capacity_tokens <= staging_tokens:
        advice["verdict"] = f"DRAM alone {gain}. A drive adds only hits after a restart."
    else:
        advice["verdict"] = f"Offloading pays: it {gain}."
        if not speeds.can_compare_restore_with_prefill:
            advice["verdict"] += " That holds if the drive beats recomputing: use --measure."
        advice["disk_bytes"] = demand.bytes_of(capacity_tokens)
        _add_drive_load(advice, demand, speeds, nodes=nodes, hbm_tokens=hbm_tokens)
    return advice


def _add_drive_load(advice: Advice, demand: Demand, speeds: Speeds, nodes: int, hbm_tokens: int) -> None:
    """Adds the drives' reads and writes, and grows DRAM to take the hits that the drives have no time for."""
    if demand.prompt_tokens_per_s is None or demand.output_tokens_per_s is None:
        return
    prompt_bytes_per_s = demand.prompt_tokens_per_s * demand.bytes_per_token
    output_bytes_per_s = demand.output_tokens_per_s * demand.bytes_per_token

    dram_tokens = nodes * demand.staging_tokens
    if speeds.read_bytes_per_s:
        max_disk_hit_rate = _MAX_DRIVE_UTILISATION * nodes * speeds.read_bytes_per_s / prompt_bytes_per_s
        min_memory_hit_rate = advice["hit_rate"] - max_disk_hit_rate
        if min_memory_hit_rate > advice["hbm_hit_rate"]:
            dram_tokens = max(dram_tokens, demand.tokens_for(min_memory_hit_rate))
    disk_hit_rate = advice["hit_rate"] - demand.hit_rate(max(dram_tokens, hbm_tokens))

    written_per_day = (prompt_bytes_per_s * (1 - advice["hit_rate"]) + output_bytes_per_s) * _DAY_S
    written_per_s = written_per_day / _DAY_S
    drive_writes_per_day = written_per_day / advice["disk_bytes"]
    warnings = []
    if speeds.write_bytes_per_s and written_per_s > nodes * speeds.write_bytes_per_s:
        warnings.append(f"That is {size(written_per_s)}/s, more than the drives take: stores would be dropped.")
    if drive_writes_per_day > _ENDURANCE_WRITES_PER_DAY:
        enough = size(written_per_day / _ENDURANCE_WRITES_PER_DAY)
        warnings.append(f"Drives rated for {_ENDURANCE_WRITES_PER_DAY} writes a day must add up to {enough} to last.")
    advice["dram_bytes"] = demand.bytes_of(dram_tokens)
    advice["disk_read_bytes_per_s"] = prompt_bytes_per_s * disk_hit_rate
    advice["written_bytes_per_day"] = written_per_day
    advice["drive_writes_per_day"] = drive_writes_per_day
    advice["warnings"] = warnings


def _why_drive_is_too_slow(demand: Demand, speeds: Speeds) -> str | None:
    """None if the drive beats recomputing a typical prefix, or if a speed is unknown."""
    if speeds.prefill is None or speeds.read_bytes_per_s is None:
        return None
    tokens = demand.typical_hit_tokens
    restore_s = speeds.read_latency_s + tokens * demand.bytes_per_token / speeds.read_bytes_per_s
    recompute_s = speeds.prefill.seconds(0, tokens)
    if restore_s < recompute_s:
        return None
    return (
        f"at {size(speeds.read_bytes_per_s)}/s it restores a typical prefix of {number(tokens)} tokens in "
        f"{seconds(restore_s)}, and recomputing takes {seconds(recompute_s)}"
    )
