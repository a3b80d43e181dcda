"""A long prefix from each tier, over HTTP, beside the PCIe floor and vLLM's own tiers. Needs a GPU."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import vllm_reset
from benchmarks.server import Server, random_tokens, running_arm
from benchmarks.timing import Timed, first_token
from kvgrid.cluster.gpus import visible_gpus
from kvgrid.tools.bench.study import ArmName, Study
from kvgrid_cache.types.errors import SetupError

DEFAULT_TOKENS = 98_304
_SPARE_TOKENS = 512
_MIN_SHARE = 0.95
"""A timing counts only if at least this share of the prefix came from the tier that it is meant to time."""
_RESET_TRIES = 100
_PCIE_RATE = """
import timeit, torch
host = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
device = host.cuda()
print((1 << 30) / min(timeit.repeat(lambda: (device.copy_(host), torch.cuda.synchronize()), number=1)))
"""


class Restores(NamedTuple):
    """kvgrid's median times to the first token of one prefix."""

    cold_s: float
    hbm_s: float
    dram_s: float
    disk_s: float
    split_share: float
    """The share of the prefix that a restore from disk computed while it read the rest."""
    logprob_gap: float
    prefix_bytes: int

    def floor_s(self, pcie_bytes_per_s: float) -> float:
        """The least that a restore from DRAM can take: the copy over PCIe, and then an HBM hit."""
        return self.prefix_bytes / pcie_bytes_per_s + self.hbm_s


def measure_pcie() -> float:
    """Bytes a second from pinned host memory to the first GPU, in a process that gives the GPU back."""
    return float(subprocess.check_output([sys.executable, "-c", _PCIE_RATE]).split()[-1])


def restore_study(arms: list[ArmName], tokens: int, gib: int, folder: str, **model: object) -> Study:
    """DRAM should hold two prompts, or a slow drive makes the shard drop writes.

    HBM is left to vLLM: `hbm_tokens` would also force blocks of 16 tokens, and so more and smaller copies.
    """
    budgets = {"context_tokens": tokens + _SPARE_TOKENS, "dram": gib << 30, "disk": gib << 30}
    return Study.parse({"workload": "unique", "arms": arms, "cache_dirs": folder, **budgets, **model})


def time_kvgrid(server: Server, tokens: int, rounds: int) -> Restores:
    """Leaves the choice between restoring, recomputing and splitting to the server."""
    server.wait_until_caching()
    replica = server.status()["replicas"][0]
    headers = {"x-kvgrid-replica": replica["id"]}
    prompt = random_tokens(tokens + 1)
    server.complete(random_tokens(tokens // 3), headers)  # warms up the kernels for large batches
    server.clear("hbm", "dram", "disk")
    cold = first_token(server, server.model, prompt, headers=headers)
    print(f"cold: {cold.seconds:.3f} s", flush=True)

    runs: dict[str, list[Timed]] = {}
    for tier, cleared in (("hbm", ()), ("dram", ("hbm",)), ("disk", ("hbm", "dram"))):
        timings = []
        for _ in range(1 + rounds):  # in the first round the shard measures this tier's speed
            if cleared:
                server.clear(*cleared)
            timings.append(first_token(server, server.model, prompt, headers=headers))
            account = timings[-1].answer["kvgrid"]
            print(
                f"{tier}: {timings[-1].seconds:.3f} s, hit {account['cached']}, missed {account['missed']}", flush=True
            )
        runs[tier] = timings[1:]
        for run in runs[tier]:
            _require_tier(run, tier, tokens)
    seconds = {tier: median(run.seconds for run in timings) for tier, timings in runs.items()}
    return Restores(
        cold_s=cold.seconds,
        hbm_s=seconds["hbm"],
        dram_s=seconds["dram"],
        disk_s=seconds["disk"],
        split_share=median(_split_tokens(run) for run in runs["disk"]) / tokens,
        logprob_gap=max(run.gap_to(cold) for timings in runs.values() for run in timings),
        prefix_bytes=tokens // replica["chunk_tokens"] * replica["chunk_bytes"],
    )


def _split_tokens(run: Timed) -> int:
    return int(run.answer["kvgrid"]["missed"].get("split", 0))


def _require_tier(run: Timed, tier: str, tokens: int) -> None:
    restored = run.answer["kvgrid"]["cached"][tier]
    if not restored or restored + _split_tokens(run) < _MIN_SHARE * tokens:
        raise SetupError(f"The prefix did not come from {tier}: {run.answer['kvgrid']}")


def time_vllm_tier(study: Study, arm: ArmName, tokens: int, rounds: int, logs: Path) -> float:
    """The median time to the first token from vLLM's own DRAM tier, or from its `fs` tier."""
    study = study.model_copy(update={"engine_args": [*study.engine_args, vllm_reset.FLAG]})
    source = "disk" if arm == "vllm-fs" else "host"
    route = vllm_reset.RESET_HBM_AND_DRAM if arm == "vllm-fs" else vllm_reset.RESET_HBM
    prompt = random_tokens(tokens + 1)
    seconds = []
    with running_arm(study, arm, logs) as server:
        first_token(server, server.model, prompt)
        for _ in range(1 + rounds):
            _reset_vllm(server, route)
            before = _tokens_from(server, source)
            seconds.append(first_token(server, server.model, prompt).seconds)
            restored = _tokens_from(server, source) - before
            print(f"{arm}: {seconds[-1]:.3f} s, {restored:.0f} tokens from {source}", flush=True)
            if restored < _MIN_SHARE * tokens:
                raise SetupError(f"The {arm} arm restored only {restored:.0f} of {tokens} tokens from {source}.")
    return median(seconds[1:])


def _reset_vllm(server: Server, route: str) -> None:
    """A reset waits for the `fs` tier's writes, and keeps its files. It is refused while a copy holds a block."""
    for _ in range(_RESET_TRIES):
        server.complete(random_tokens(8))  # an engine collects finished copies only when it steps
        if server.post(route)["success"]:
            server.complete(random_tokens(8))  # until it has stepped again, it reads nothing from `fs`
            return
        time.sleep(0.1)
    raise SetupError("vLLM kept refusing to reset its prefix cache.")


def _tokens_from(server: Server, source: str) -> float:
    pattern = rf'^vllm:prompt_tokens_cached_by_source_total{{.*source="{source}".*}} (\S+)$'
    return sum(map(float, re.findall(pattern, server.get("/metrics").text, re.MULTILINE)))


def compare(options: argparse.Namespace, flags: list[str]) -> None:
    if not visible_gpus():
        raise SetupError("There is no GPU. `make gpu-check STAGES=restore` rehearses this on the paced engine.")
    arms: list[ArmName] = ["nvme", "vllm-dram", "vllm-fs"]
    study = restore_study(arms, options.tokens, options.gib, options.dir, model=options.model, engine_args=flags)
    pcie_bytes_per_s = measure_pcie()
    logs = Path(tempfile.mkdtemp(prefix="gpu-restore-"))
    print(f"The servers' logs are in {logs}")
    with running_arm(study, "nvme", logs) as server:
        ours = time_kvgrid(server, options.tokens, options.rounds)
    dram_s = time_vllm_tier(study, "vllm-dram", options.tokens, options.rounds, logs)
    fs_s = time_vllm_tier(study, "vllm-fs", options.tokens, options.rounds, logs)
    floor_s = ours.floor_s(pcie_bytes_per_s)
    print(f"kvgrid: cold {ours.cold_s:.3f} s, HBM {ours.hbm_s:.3f}, DRAM {ours.dram_s:.3f}, disk {ours.disk_s:.3f}")
    print(f"The top logprobs are within {ours.logprob_gap:.0e} of the cold run's")
    print(f"PCIe floor plus an HBM hit: {floor_s:.3f} s; DRAM takes {ours.dram_s / floor_s:.2f} times that")
    print(f"vLLM's DRAM tier: {dram_s:.3f} s; kvgrid's takes {ours.dram_s / dram_s:.2f} times that")
    print(f"vLLM's fs tier: {fs_s:.3f} s; kvgrid's disk is {fs_s / ours.disk_s:.2f} times sooner")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to vLLM, such as --load-format dummy.")
    parser.add_argument("--model", required=True)
    parser.add_argument("--tokens", type=int, default=DEFAULT_TOKENS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--gib", type=int, default=32, help="the size of each tier: room for two prompts")
    parser.add_argument("--dir", default="/var/tmp", help="on the drive to measure")
    options, flags = parser.parse_known_args()
    if options.rounds < 1 or options.tokens < 256:
        parser.error("--rounds must be at least 1, and --tokens at least one chunk of 256")
    try:
        compare(options, flags)
    except SetupError as error:
        sys.exit(f"gpu_restore: {error}")


if __name__ == "__main__":
    main()
