"""Time to first token when the node that holds a prefix is throttled or frozen, beside a cold prefill. Needs root."""

import argparse
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from statistics import median
from typing import Any

from benchmarks.holder import engine_and_holder
from benchmarks.timing import Timed, first_token
from kvgrid.config import DEFAULT_MODEL, CacheSettings
from tests.e2e.harness import tokens
from tests.support import wait_for

_REQUESTS = 6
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
    def waited_s() -> float:
        return float(cluster.status()["replicas"][0]["waited_for_shard_s"])

    def send(prompt: list[int]) -> Timed:
        return first_token(cluster, options.model, prompt)

    holder = cluster.hosts["holder"]
    faults = {"healthy": nullcontext(), "5 MB/s": holder.sending_at(_THROTTLED_BITS_PER_S), "frozen": frozen(holder)}
    prompts = [tokens(options.tokens) for _ in range(_REQUESTS)]
    expected = [send(prompt) for prompt in prompts]
    print(f"The deadline is {CacheSettings().restore_deadline_s:g} s")
    for name, fault in faults.items():
        wait_for(lambda: cluster.flush()["indexed"] and not cluster.busy(), 120)
        while True:  # each fault strikes a link that is known to be fast
            cluster.clear("hbm", "dram")
            if not send(prompts[0]).answer["kvgrid"].get("shortfall"):
                break
            time.sleep(3)
        cluster.clear("hbm", "dram")
        before = waited_s()
        with fault:
            pairs = [(send(prompt), send(tokens(options.tokens))) for prompt in prompts]
        for (run, cold), reference in zip(pairs, expected, strict=True):
            report = run.answer["kvgrid"]
            print(
                f"{name}: {run.seconds:.2f} s, cold {cold.seconds:.2f} s, remote {report['cached']['remote']}, "
                f"shortfall {report.get('shortfall')}, logprobs within {run.gap_to(reference):.0e}"
            )
        later, cold_s = median(run.seconds for run, _ in pairs[1:]), median(cold.seconds for _, cold in pairs)
        print(f"{name}: after the first, {later / cold_s:.2f}x cold; {waited_s() - before:.2f} s of waiting in all")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=1032)
    options = parser.parse_args()
    with engine_and_holder(options.model) as cluster:
        measure(cluster, options)


if __name__ == "__main__":
    main()
