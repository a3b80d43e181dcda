"""Time to first token when the node that holds a prefix is throttled or frozen, beside a cold prefill. Needs root."""

import argparse
import time
from contextlib import AbstractContextManager, nullcontext
from statistics import median
from typing import NamedTuple

from benchmarks.holder import RemoteTier, engine_and_holder
from benchmarks.timing import Timed
from kvgrid.config.settings import DEFAULT_MODEL, CacheSettings
from tests.e2e.harness import tokens
from tests.support import wait_for

_THROTTLED_BITS_PER_S = 8 * 5_000_000


class Trial(NamedTuple):
    """A request for a prefix that the holder has, and a cold request beside it."""

    held: Timed
    cold: Timed
    logprob_gap: float
    """Between `held` and the run that computed its prefix."""


def restore_in_full(tier: RemoteTier, prompt: list[int]) -> None:
    """Repeats a request until the holder supplies all of it, after which the link is known to be fast."""
    cluster = tier.cluster
    wait_for(lambda: cluster.flush()["indexed"] and not cluster.busy(), 120)
    deadline = time.monotonic() + 300
    while True:
        cluster.clear("hbm", "dram")
        shortfall = tier.send(prompt).answer["kvgrid"].get("shortfall")
        if not shortfall:
            return
        if time.monotonic() > deadline:
            raise RuntimeError(f"the healthy holder does not supply a prefix: {shortfall}")
        time.sleep(3)


def measure(tier: RemoteTier, length: int, requests: int = 6) -> dict[str, list[Trial]]:
    """Prints and returns the trials of each state of the holder."""
    faults: dict[str, AbstractContextManager[None]] = {
        "healthy": nullcontext(),
        "5 MB/s": tier.sending_at(_THROTTLED_BITS_PER_S),
        "frozen": tier.frozen(),
    }
    prompts = [tokens(length) for _ in range(requests)]
    references = [tier.send(prompt) for prompt in prompts]
    results = {}
    for name, fault in faults.items():
        restore_in_full(tier, prompts[0])
        tier.cluster.clear("hbm", "dram")
        waited_before_s = tier.replica_status()["waited_for_shard_s"]
        trials = []
        with fault:
            for prompt, reference in zip(prompts, references, strict=True):
                held = tier.send(prompt)
                trials.append(Trial(held, tier.send(tokens(length)), held.gap_to(reference)))
        report(name, trials, tier.replica_status()["waited_for_shard_s"] - waited_before_s)
        results[name] = trials
    restore_in_full(tier, prompts[0])
    return results


def report(name: str, trials: list[Trial], waited_s: float) -> None:
    for held, cold, logprob_gap in trials:
        counts = held.answer["kvgrid"]
        print(
            f"{name}: {held.seconds:.2f} s, cold {cold.seconds:.2f} s, remote {counts['cached']['remote']}, "
            f"shortfall {counts.get('shortfall')}, logprobs within {logprob_gap:.0e}"
        )
    later_s = median(trial.held.seconds for trial in trials[1:])
    cold_s = median(trial.cold.seconds for trial in trials)
    print(f"{name}: after the first, {later_s / cold_s:.2f}x cold; {waited_s:.2f} s of waiting in all")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=1032)
    options = parser.parse_args()
    print(f"The deadline is {CacheSettings().restore_deadline_s:g} s")
    with engine_and_holder(options.model) as tier:
        measure(tier, options.tokens)


if __name__ == "__main__":
    main()
