"""Time to first token by recomputing, by restoring and by kvgrid's choice, over lengths and tier speeds. Needs root."""

import argparse
from statistics import median
from typing import Any

from benchmarks.holder import engine_and_holder
from benchmarks.timing import Timed, first_token
from kvgrid.config import DEFAULT_MODEL
from tests.e2e.harness import tokens

_NEW_TOKENS = 8
_GOODPUT = 0.956
"""Of TCP over Ethernet frames, which are what the link's limit counts."""


def measure(cluster: Any, options: argparse.Namespace, length: int) -> None:
    def send(prompt: list[int], **fields: Any) -> Timed:
        cluster.clear("hbm", "dram")
        return first_token(cluster, options.model, prompt, **fields)

    replica, prompt = cluster.status()["replicas"][0], tokens(length + _NEW_TOKENS)
    cold = send(prompt)
    equal_bytes_per_s = length // replica["chunk_tokens"] * replica["chunk_bytes"] / cold.seconds
    for speed in options.speeds:
        with cluster.hosts["holder"].sending_at(round(8 * speed * equal_bytes_per_s / _GOODPUT)):
            rounds = [
                (send(tokens(len(prompt))), send(prompt, restore="always"), send(prompt)) for _ in range(options.rounds)
            ]
        if any(sum(restored.answer["kvgrid"]["cached"].values()) < length for _, restored, _ in rounds):
            raise RuntimeError("a prefix was not restored")
        recompute_s, restore_s, chosen_s = (median(run.seconds for run in runs) for runs in zip(*rounds, strict=True))
        chosen = [run for _, _, run in rounds]
        print(
            f"{length} tokens at {speed * equal_bytes_per_s / 1e6:.0f} MB/s: recompute {recompute_s:.2f} s, "
            f"restore {restore_s:.2f} s, kvgrid {chosen_s:.2f} s, "
            f"{min(recompute_s, restore_s) / chosen_s:.2f}x sooner; "
            f"restored {[run.answer['kvgrid']['cached']['remote'] for run in chosen]}, "
            f"logprobs within {max(run.gap_to(cold) for run in chosen):.0e}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--lengths", type=int, nargs="+", default=[512, 1536, 3072])
    parser.add_argument("--speeds", type=float, nargs="+", default=[4, 1, 0.4], help="as multiples of recomputing's")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with engine_and_holder(options.model, restore_deadline_s=120) as cluster:
        first_token(cluster, options.model, tokens(512))
        for length in options.lengths:
            measure(cluster, options, length)


if __name__ == "__main__":
    main()
