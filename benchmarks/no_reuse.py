"""What kvgrid costs when nothing can be reused, beside plain `vllm serve` on a CPU, in alternating rounds."""

import argparse
import asyncio
import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from kvgrid.bench.client import Client, Target
from kvgrid.config import DEFAULT_MODEL
from tests.e2e.harness import kvgrid_up, plain_vllm, tokens

_FLAGS = ["--max-model-len=2048"]


@contextmanager
def paused(server: Any) -> Iterator[None]:
    """Or the idle arm's own upkeep would count against the other."""
    processes = [psutil.Process(server.process.pid), *server.descendants()]
    try:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


async def one_round(url: str, options: argparse.Namespace) -> tuple[float, list[float]]:
    """Requests per second, and then the times to the first token of short prompts, one at a time."""
    async with Client.open(Target("", [url], 0), 300) as client:

        async def send(prompt: int, output: int) -> float:
            body = {"prompt": tokens(prompt), "max_tokens": output, "ignore_eos": True, "temperature": 0}
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            answer = await client.send("/v1/completions", body)
            if answer.ttft_s is None or answer.error or any((answer.cached or {}).values()):
                raise RuntimeError(f"a request failed or hit: {answer}")
            return answer.ttft_s

        await send(16, 2)
        began = time.perf_counter()
        await asyncio.gather(*(send(options.prompt_tokens, options.output_tokens) for _ in range(options.concurrency)))
        return options.concurrency / (time.perf_counter() - began), [await send(16, 2) for _ in range(8)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="of each engine")
    for name, default in (("rounds", 10), ("concurrency", 4), ("prompt-tokens", 320), ("output-tokens", 16)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, ExitStack() as servers:
        config = Path(folder, "config.json")
        config.write_text(json.dumps({"models": [{"model": options.model, "threads": options.threads}]}))
        servers.callback((grid := kvgrid_up(options.model, folder, config, engine_flags=_FLAGS)).stop)
        flags = [*_FLAGS, "--disable-uvicorn-access-log"]
        servers.callback((plain := plain_vllm(options.model, flags, options.threads)).stop)
        results: dict[Any, list[tuple[float, list[float]]]] = {grid.ready(): [], plain.ready(): []}
        for number in range(options.rounds + 1):
            for server, other in [(grid, plain), (plain, grid)][:: 1 if number % 2 else -1]:
                with paused(other):
                    time.sleep(1)  # to catch up on its own pause
                    results[server].append(asyncio.run(one_round(server.url, options)))
    ours, theirs = results[grid][1:], results[plain][1:]
    ratios = sorted(own / base for (own, _), (base, _) in zip(ours, theirs, strict=True))
    print(
        f"throughput: {median(ratios):.1%} of plain vLLM's; the rounds range from {ratios[0]:.0%} to {ratios[-1]:.0%}"
    )
    own_s, base_s = (median(seconds for _, times in rounds for seconds in times) for rounds in (ours, theirs))
    print(f"median TTFT: {own_s * 1000:.0f} ms against {base_s * 1000:.0f} ms, {(own_s - base_s) * 1000:.0f} ms added")


if __name__ == "__main__":
    main()
