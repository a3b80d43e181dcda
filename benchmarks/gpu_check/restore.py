"""The `restore` stage: `benchmarks.gpu_restore`, held to its limits."""

from pathlib import Path

from benchmarks.gpu_check import models
from benchmarks.gpu_check.options import Options
from benchmarks.gpu_check.results import Outcome, at_least, at_most
from benchmarks.gpu_restore import DEFAULT_TOKENS, Restores, measure_pcie, restore_study, time_kvgrid, time_vllm_tier
from benchmarks.server import running_arm

_MAX_TIMES_THE_FLOOR = 1.3
_MIN_TIMES_SOONER_THAN_FS = 1.8
_TIER_GIB = 26
"""The prefix takes 12 GiB."""


def run(options: Options, scratch: Path) -> Outcome:
    model = models.timed_model(options, scratch / "model")
    rounds = 5 if options.on_gpu else 2
    study = restore_study(["nvme", "vllm-fs"], DEFAULT_TOKENS, _TIER_GIB, options.cache_dir, **model.study_keys())
    pcie_bytes_per_s = measure_pcie() if options.on_gpu else models.PACE.pcie_bytes_per_s
    print(f"PCIe: {pcie_bytes_per_s / 1e9:.1f} GB/s", flush=True)
    with running_arm(study, "nvme", scratch) as server:
        ours = time_kvgrid(server, DEFAULT_TOKENS, rounds)
    fs_s = time_vllm_tier(study, "vllm-fs", DEFAULT_TOKENS, rounds, scratch)
    if model.paced:
        ours = ours._replace(prefix_bytes=round(ours.prefix_bytes * models.PACE.scale))
    setup = f"{model.description} Time to the first token of {DEFAULT_TOKENS:,} tokens, median of {rounds} rounds."
    return outcome_of(setup, ours, fs_s, pcie_bytes_per_s)


def outcome_of(setup: str, ours: Restores, fs_s: float, pcie_bytes_per_s: float) -> Outcome:
    floor_s = ours.floor_s(pcie_bytes_per_s)
    checks = [
        at_most(
            "DRAM, in times the PCIe floor plus an HBM hit", ours.dram_s / floor_s, _MAX_TIMES_THE_FLOOR, needs_gpu=True
        ),
        at_least(
            "Disk, in times sooner than vLLM's fs tier", fs_s / ours.disk_s, _MIN_TIMES_SOONER_THAN_FS, needs_gpu=True
        ),
    ]
    figures = {
        "Recomputed, s": ours.cold_s,
        "From HBM, s": ours.hbm_s,
        "PCIe, GB/s": pcie_bytes_per_s / 1e9,
        "PCIe floor plus an HBM hit, s": floor_s,
        "From DRAM, s": ours.dram_s,
        "From disk, s": ours.disk_s,
        "Share computed while the disk read the rest": ours.split_share,
        "From vLLM's fs tier, s": fs_s,
        "The drive as vLLM's fs tier reads it, GB/s": ours.prefix_bytes / fs_s / 1e9,
    }
    return Outcome(setup, checks, figures)
