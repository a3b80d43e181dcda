"""Time to first token when the node that holds a prefix is throttled or frozen, beside a cold prefill. Needs root."""

import argparse
import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from huggingface_hub import snapshot_download

from benchmarks.timing import Timed, first_token
from kvgrid.config import DEFAULT_MODEL, CacheSettings
from tests.e2e.harness import tokens
from tests.e2e.ray_cluster import RayCluster
from tests.support import wait_for

_REQUESTS = 4
_THROTTLED_BITS_PER_S = 8 * 5_000_000


@contextmanager
def frozen(host: Any) -> Iterator[None]:
    """Stops the shard alone, so that Ray does not declare its node dead."""
    (shard,) = [process for process in host.processes() if process.name().startswith("ray::CacheShard")]
    shard.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        shard.send_signal(signal.SIGCONT)


def measure(cluster: Any, options: argparse.Namespace) -> None:
    holder = cluster.hosts["holder"]
    faults = {"healthy": nullcontext(), "frozen": frozen(holder), "5 MB/s": holder.sending_at(_THROTTLED_BITS_PER_S)}
    first_token(cluster, options.model, tokens(options.tokens))
    print(f"The deadline is {CacheSettings().restore_deadline_s:g} s")
    for name, fault in faults.items():
        prompts = [tokens(options.tokens) for _ in range(_REQUESTS)]
        cold: list[Timed] = [first_token(cluster, options.model, prompt) for prompt in prompts]
        while True:  # each fault strikes a link that is known to be fast
            cluster.clear("hbm", "dram")
            if not first_token(cluster, options.model, prompts[0]).answer["kvgrid"].get("shortfall"):
                break
        cluster.clear("hbm", "dram")
        with fault:
            runs = [first_token(cluster, options.model, prompt) for prompt in prompts]
        for run, reference in zip(runs, cold, strict=True):
            report = run.answer["kvgrid"]
            print(
                f"{name}: {run.seconds:.2f} s, cold {reference.seconds:.2f} s, {run.seconds / reference.seconds:.2f}x, "
                f"remote {report['cached']['remote']}, {report.get('shortfall')}, logprobs {run.gap_to(reference):.0e}"
            )
        wait_for(lambda: cluster.flush()["indexed"] and not cluster.busy(), 120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=1544)
    options = parser.parse_args()
    snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors"])  # the hosts have no way out
    cluster = RayCluster()
    try:
        cluster.add_node("engine", role="engine", **{"kvgrid/disk": "0"})
        model = {"model": options.model, "node_selector": {"role": "engine"}}
        cache = {"dirs": cluster.directory / "cache", "dram": "1GiB", "disk": "4GiB"}
        cluster.deploy(models=[model], cache=cache, redis_url=cluster.redis_url)
        cluster.ready().add_node("holder")  # now, so that the gateway is not placed behind the slow link
        wait_for(lambda: len(cluster.status()["shards"]) == 2 and not cluster.busy() and cluster.flush()["indexed"])
        measure(cluster, options)
    finally:
        cluster.close()


if __name__ == "__main__":
    main()
