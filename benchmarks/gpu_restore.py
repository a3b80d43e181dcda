"""A restore from DRAM beside vLLM's own CPU tier, both over HTTP, and the logprobs of every tier. Needs a GPU."""

import argparse
import os
import tempfile
from collections.abc import Callable
from statistics import median
from typing import Any

from benchmarks.timing import Timed, first_token
from tests.e2e.harness import BIN, Server, kvgrid_up, tokens

_ROUNDS = 7


def restores(server: Any, prompt: list[int], empty: Callable[[], object]) -> list[Timed]:
    runs = []
    for _ in range(_ROUNDS):
        empty()
        runs.append(first_token(server, "model", prompt))
        if runs[-1].answer["usage"]["prompt_tokens_details"]["cached_tokens"] < len(prompt) - 256:
            raise RuntimeError(f"the prefix was not restored: {runs[-1].answer['usage']}")
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to vLLM, such as --load-format dummy.")
    parser.add_argument("--model", required=True)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--gib", type=int, default=16, help="the size of each tier")
    options, flags = parser.parse_known_args()
    flags += ["--served-model-name=model", f"--max-model-len={options.tokens + 16}"]
    prompt, budgets = tokens(options.tokens + 1, seed=0), [f"--dram={options.gib}GiB", f"--disk={options.gib}GiB"]
    gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}

    with tempfile.TemporaryDirectory(dir="/var/tmp") as cache:
        grid = kvgrid_up(options.model, cache, *budgets, "--restore=always", environment=gpu, engine_flags=flags)
        try:
            cold = first_token(grid.ready(), "model", prompt)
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

    command = [BIN / "vllm", "serve", options.model, "--host=127.0.0.1", "--port={port}", *flags]
    command += [f"--kv-offloading-size={options.gib}", "--enable-prompt-tokens-details"]
    private = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    plain = Server(command, environment=gpu | private)
    try:
        for _ in range(2):  # the second request gives the first one's stores time to end
            first_token(plain.ready(), "model", prompt)
        runs = restores(plain, prompt, lambda: plain.http.post("/reset_prefix_cache").raise_for_status())
    finally:
        plain.stop()
    theirs = median(run.seconds for run in runs)
    print(f"vLLM's CPU tier: {theirs:.3f} s; kvgrid's DRAM takes {seconds['dram'] / theirs:.2f} times that")


if __name__ == "__main__":
    main()
