"""A long prefix from each tier, over HTTP, beside the PCIe floor and vLLM's own tiers. Needs a GPU."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.timing import Timed, first_token
from kvgrid.bench.arms import Arms
from kvgrid.bench.study import ArmName, Study
from tests.e2e.harness import Client, kvgrid_up, tokens

_ROUNDS = 5
_PCIE_RATE = """
import timeit, torch
host = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
device = host.cuda()
print((1 << 30) / min(timeit.repeat(lambda: (device.copy_(host), torch.cuda.synchronize()), number=1)))
"""


def restores(server: Any, prompt: list[int], empty: Callable[[], object]) -> list[Timed]:
    runs = []
    for _ in range(_ROUNDS):
        empty()
        runs.append(first_token(server, "model", prompt))
    return runs


def own_tier(arm: ArmName, dram: int, options: argparse.Namespace, flags: list[str], folder: str) -> float:
    """Another prompt pushes this one out of HBM, and out of a DRAM tier that holds only one."""
    budgets = {"hbm_tokens": options.tokens + 512, "dram": dram, "cache_dirs": [folder]}
    study = Study.parse({"workload": "unique", "model": options.model, "engine_args": flags, **budgets})
    prompt, other = (tokens(options.tokens + 1) for _ in range(2))
    with Arms(study).running(arm, Path(folder)) as target:
        server = Client(target.urls[0])
        runs = restores(server, prompt, lambda: first_token(server, "model", other))[2:]
    if any(run.answer["usage"]["prompt_tokens_details"]["cached_tokens"] < 0.95 * options.tokens for run in runs):
        raise RuntimeError(f"{arm} did not restore the prefix")
    return median(run.seconds for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to vLLM, such as --load-format dummy.")
    parser.add_argument("--model", required=True)
    parser.add_argument("--tokens", type=int, default=98304)
    parser.add_argument("--gib", type=int, default=32, help="the size of each tier: room for two prompts")
    parser.add_argument("--dir", default="/var/tmp", help="on the drive to measure")
    options, flags = parser.parse_known_args()
    flags += ["--served-model-name=model", f"--max-model-len={options.tokens + 16}"]
    prompt, budgets = tokens(options.tokens + 1, seed=0), [f"--dram={options.gib}GiB", f"--disk={options.gib}GiB"]
    gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}
    pcie_bytes_per_s = float(subprocess.check_output([sys.executable, "-c", _PCIE_RATE]))

    with tempfile.TemporaryDirectory(dir=options.dir) as cache:
        grid = kvgrid_up(options.model, cache, *budgets, environment=gpu, engine_flags=flags)
        try:
            replica = grid.ready().status()["replicas"][0]
            cold = first_token(grid, "model", prompt)
            grid.flush()
            tiers = {
                "hbm": restores(grid, prompt, lambda: None),
                "dram": restores(grid, prompt, lambda: grid.clear("hbm")),
                "disk": restores(grid, prompt, lambda: grid.clear("hbm", "dram")),
            }
        finally:
            grid.stop()
    print(f"cold: {cold.seconds:.3f} s")
    seconds = {tier: median(run.seconds for run in runs) for tier, runs in tiers.items()}
    for tier, runs in tiers.items():
        gap, cached = max(run.gap_to(cold) for run in runs), runs[-1].answer["kvgrid"]["cached"]
        print(f"{tier}: {seconds[tier]:.3f} s, cached {cached}, logprobs within {gap:.0e} of the cold run's")
    prefix_bytes = options.tokens // replica["chunk_tokens"] * replica["chunk_bytes"]
    floor_s = prefix_bytes / pcie_bytes_per_s + seconds["hbm"]
    print(f"PCIe floor plus an HBM hit: {floor_s:.3f} s; DRAM takes {seconds['dram'] / floor_s:.2f} times that")

    with tempfile.TemporaryDirectory(dir=options.dir) as folder:
        dram_s = own_tier("vllm-dram", options.gib << 30, options, flags, folder)
        print(f"vLLM's DRAM tier: {dram_s:.3f} s; kvgrid's takes {seconds['dram'] / dram_s:.2f} times that")
        fs_s = own_tier("vllm-fs", prefix_bytes * 51 // 50, options, flags, folder)
        print(f"vLLM's fs tier: {fs_s:.3f} s; kvgrid's disk is {fs_s / seconds['disk']:.2f} times sooner")


if __name__ == "__main__":
    main()
