"""Restores through a small DRAM tier, on the paced engine with a drive as fast as PCIe. Every figure is simulated."""

import argparse
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from msgspec.structs import replace

from benchmarks.gpu_check.results import Check, at_least, at_most
from benchmarks.server import Server, random_tokens, running_arm
from kvgrid.paced.catalogue import named_pace
from kvgrid.paced.folder import write_model
from kvgrid.paced.settings import DEFAULT_DRIVE_RATE
from kvgrid.tools.bench.study import Study
from kvgrid_cache.types.errors import SetupError

PACE = replace(named_pace("h200:llama-8b"), pcie_bytes_per_s=DEFAULT_DRIVE_RATE)
_DRAM_BYTES = 4 << 30
_DISK_BYTES = 128 << 30
_SPARE_TOKENS = 4096
"""Of HBM beside the long prompt: too few for a queued prompt."""
_MIN_QUEUE_SHARE = 0.99
_MAX_TIMES_EITHER = 1.2
_POLL_S = 0.1
_TIERS = ("hbm", "dram", "disk")


class Load(NamedTuple):
    """The prompts to send. The long one also fills the engine, while the queued ones wait."""

    long_tokens: int = 4 * _DRAM_BYTES // PACE.kv_bytes_per_token
    answer_tokens: int = 300
    queued_prompts: int = 12
    queued_tokens: int = 16_000
    queued_restore: str = "auto"
    """The shard is free to recompute what it thinks is faster."""
    timed_tokens: int = _DRAM_BYTES // 2 // PACE.kv_bytes_per_token
    """A prefix that fits in DRAM, so that the copy can be timed alone."""
    rounds: int = 5


class Findings(NamedTuple):
    """Shares are of the tokens in whole chunks, and times are medians to the first token."""

    long_bytes: int
    long_share: float
    long_from_disk_s: float
    long_from_hbm_s: float
    queue_share: float
    queued_in_time: float
    """The share of the queued prompts that the replica had before the engine had room for them."""
    timed_from_dram_s: float
    timed_from_disk_s: float


class _Client:
    """Sends all prompts to one replica."""

    def __init__(self, server: Server) -> None:
        self.server = server
        replica = server.status()["replicas"][0]
        self.chunk_tokens: int = replica["chunk_tokens"]
        self.chunk_bytes: int = replica["chunk_bytes"]
        self._replica = replica["id"]

    def send(self, prompt: list[int], restore: str = "always", **fields: Any) -> dict[str, int]:
        """Returns the hits by tier."""
        headers = {"x-kvgrid-replica": self._replica, "x-kvgrid-restore": restore}
        account = self.server.complete(prompt, headers, **fields)["kvgrid"]
        if "shortfall" in account:
            print(f"Of {len(prompt):,} tokens, these were computed: {account['missed']}", flush=True)
        return dict(account["cached"])

    def status(self, name: str) -> int:
        (replica,) = [replica for replica in self.server.status()["replicas"] if replica["id"] == self._replica]
        return int(replica[name])

    def cached_tokens(self, prompt: list[int]) -> int:
        return (len(prompt) - 1) // self.chunk_tokens * self.chunk_tokens

    def restore(self, prompt: list[int], tier: str, rounds: int) -> tuple[float, float]:
        """The least share of the prompt that came from the tier, and the median time."""
        shares = []
        seconds = []
        for _ in range(rounds):
            if nearer := _TIERS[: _TIERS.index(tier)]:
                self.server.clear(*nearer)
            began = time.monotonic()
            shares.append(self.send(prompt)[tier] / self.cached_tokens(prompt))
            seconds.append(time.monotonic() - began)
        return min(shares), median(seconds)


def measure(server: Server, load: Load) -> Findings:
    client = _Client(server)
    long_prompt = random_tokens(load.long_tokens + 1)
    client.send(long_prompt)
    _, long_from_hbm_s = client.restore(long_prompt, "hbm", load.rounds)
    long_share, long_from_disk_s = client.restore(long_prompt, "disk", load.rounds)

    timed_prompt = random_tokens(load.timed_tokens + 1)
    client.send(timed_prompt)
    dram_share, from_dram_s = client.restore(timed_prompt, "dram", load.rounds)
    disk_share, from_disk_s = client.restore(timed_prompt, "disk", load.rounds)
    if min(dram_share, disk_share) < 1:
        raise SetupError(f"Of the timed prefix, {dram_share:.0%} came from DRAM and {disk_share:.0%} from disk.")

    queue_share, queued_in_time = _restore_a_queue(client, long_prompt, load)
    long_bytes = load.long_tokens // client.chunk_tokens * client.chunk_bytes
    return Findings(
        long_bytes, long_share, long_from_disk_s, long_from_hbm_s, queue_share, queued_in_time, from_dram_s, from_disk_s
    )


def _restore_a_queue(client: _Client, long_prompt: list[int], load: Load) -> tuple[float, float]:
    prompts = [random_tokens(load.queued_tokens + 1) for _ in range(load.queued_prompts)]
    for prompt in prompts:
        client.send(prompt)
    client.server.clear("hbm", "dram")
    with ThreadPoolExecutor(1 + len(prompts)) as pool:
        filling = pool.submit(client.send, long_prompt, max_tokens=load.answer_tokens, ignore_eos=True)
        while not (filling.done() or client.status("blocks_in_use")):
            time.sleep(_POLL_S)
        answers = [pool.submit(client.send, prompt, load.queued_restore) for prompt in prompts]
        waiting = 0
        while not filling.done() and waiting < len(prompts):
            waiting = max(waiting, client.status("open_requests") - 1)
            time.sleep(_POLL_S)
        filling.result()
        restored = sum(sum(answer.result().values()) for answer in answers)
    return restored / sum(map(client.cached_tokens, prompts)), waiting / len(prompts)


def judge(found: Findings, dram_bytes: float, bytes_per_s: float) -> list[Check]:
    """Both arguments count the bytes that the server really moves."""
    times_the_floor = found.long_from_disk_s / (found.long_bytes / bytes_per_s + found.long_from_hbm_s)
    return [
        at_least("Queue: share of the prompts that waited behind a full engine", found.queued_in_time, 1),
        at_least("Queue: share of the cached tokens restored", found.queue_share, _MIN_QUEUE_SHARE),
        at_least("Long prefix: times the DRAM tier", found.long_bytes / dram_bytes, 4),
        at_least("Long prefix: share stored and restored", found.long_share, 1),
        at_most("Long prefix: times the drive alone plus an HBM hit", times_the_floor, _MAX_TIMES_EITHER),
        at_most("From disk: times from DRAM", found.timed_from_disk_s / found.timed_from_dram_s, _MAX_TIMES_EITHER),
    ]


def run(load: Load, folder: Path) -> list[Check]:
    write_model(PACE, folder / "model")
    tokens = load.long_tokens + _SPARE_TOKENS
    budgets = {"dram": _DRAM_BYTES, "disk": _DISK_BYTES, "hbm_tokens": tokens, "context_tokens": tokens}
    places = {"model": str(folder / "model"), "cache_dirs": str(folder / "cache")}
    study = Study.parse({"workload": "unique", "arms": ["nvme"], **budgets, **places})
    with running_arm(study, "nvme", folder) as server:
        server.wait_until_caching()
        found = measure(server, load)
    print(f"Simulated {PACE.name}, with a drive and PCIe of {PACE.pcie_bytes_per_s / 1e9:g} GB/s each")
    print(f"{load.long_tokens:,} tokens from HBM: {found.long_from_hbm_s:.3f} s")
    print(f"{load.long_tokens:,} tokens from disk: {found.long_from_disk_s:.3f} s")
    print(f"{load.timed_tokens:,} tokens from DRAM: {found.timed_from_dram_s:.3f} s")
    print(f"{load.timed_tokens:,} tokens from disk: {found.timed_from_disk_s:.3f} s")
    return judge(found, PACE.shrink(_DRAM_BYTES), PACE.shrink(PACE.pcie_bytes_per_s))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=Load().rounds)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    folder = Path(tempfile.mkdtemp(prefix="pipeline-"))
    print(f"The server's logs are in {folder}")
    try:
        checks = run(Load(rounds=options.rounds), folder)
    except SetupError as error:
        sys.exit(f"pipeline: {error}")
    for check in checks:
        print(f"{'met' if check.met else 'MISSED':6} {check.name}: {check.value:.3f} ({check.limit})")
    sys.exit(0 if all(check.met for check in checks) else 1)


if __name__ == "__main__":
    main()
