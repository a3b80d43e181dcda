"""Time to first token by recomputing, by restoring and by kvgrid's choice, over lengths and tier speeds. Needs root."""

import argparse
from statistics import median
from typing import Any, NamedTuple

from benchmarks.holder import RemoteTier, engine_and_holder
from benchmarks.timing import Timed
from kvgrid.config.settings import DEFAULT_MODEL
from tests.e2e.harness import tokens

_NEW_TOKENS = 8
_GOODPUT = 0.956
"""Of TCP over Ethernet frames, which are what the link's limit counts."""


class Round(NamedTuple):
    """Prompts of one length, each served in another way."""

    recomputed: Timed
    restored: Timed
    chosen: Timed
    logprob_gap: float
    """Between `chosen` and the run that computed its prefix."""


def measure(tier: RemoteTier, length: int, speeds: list[float], repeats: int) -> dict[float, list[Round]]:
    """Prints and returns the rounds of each speed. At a speed of 1, restoring takes as long as recomputing."""

    def send(prompt: list[int], **fields: Any) -> Timed:
        tier.cluster.clear("hbm", "dram")
        return tier.send(prompt, **fields)

    def one_round() -> Round:
        recomputed = send(tokens(len(prompt)))
        restored = send(prompt, restore="always")
        if sum(restored.answer["kvgrid"]["cached"].values()) < length:
            raise RuntimeError(f"a prefix was not restored: {restored.answer['kvgrid']}")
        chosen = send(prompt, restore="auto")
        return Round(recomputed, restored, chosen, chosen.gap_to(cold))

    replica = tier.replica_status()
    prompt = tokens(length + _NEW_TOKENS)
    cold = send(prompt)
    equal_bytes_per_s = length // replica["chunk_tokens"] * replica["chunk_bytes"] / cold.seconds
    results = {}
    for speed in speeds:
        with tier.sending_at(round(8 * speed * equal_bytes_per_s / _GOODPUT)):
            results[speed] = [one_round() for _ in range(repeats)]
        report(length, speed * equal_bytes_per_s, results[speed])
    return results


def report(length: int, bytes_per_s: float, rounds: list[Round]) -> None:
    recompute_s = median(each.recomputed.seconds for each in rounds)
    restore_s = median(each.restored.seconds for each in rounds)
    chosen_s = median(each.chosen.seconds for each in rounds)
    print(
        f"{length} tokens at {bytes_per_s / 1e6:.0f} MB/s: recompute {recompute_s:.2f} s, "
        f"restore {restore_s:.2f} s, kvgrid {chosen_s:.2f} s, "
        f"{min(recompute_s, restore_s) / chosen_s:.2f}x sooner; "
        f"restored {[each.chosen.answer['kvgrid']['cached']['remote'] for each in rounds]}, "
        f"logprobs within {max(each.logprob_gap for each in rounds):.0e}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--lengths", type=int, nargs="+", default=[512, 1536, 3072])
    parser.add_argument("--speeds", type=float, nargs="+", default=[4, 1, 0.4], help="as multiples of recomputing's")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with engine_and_holder(options.model, restore_deadline_s=120) as tier:
        tier.send(tokens(512))
        for length in options.lengths:
            measure(tier, length, options.speeds, options.rounds)


if __name__ == "__main__":
    main()
