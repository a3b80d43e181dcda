"""What kvgrid costs when nothing can be reused, beside plain `vllm serve`, in alternating rounds."""

import argparse
import asyncio
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.server import Server, random_tokens
from kvgrid.config.settings import DEFAULT_MODEL
from kvgrid.engine.environment import prepare_process
from kvgrid.tools.bench.client import Answer, Client, Target
from kvgrid.tools.up.processes import Processes, free_port
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

_START_TIMEOUT_S = 600.0
_STOP_TIMEOUT_S = 45.0
_STALL_S = 120.0
_CATCH_UP_S = 1.0
_WAKE_TIMEOUT_S = 30.0
_SHORT_PROMPT_TOKENS = 16
_SHORT_PROMPTS = 4
_MIN_ROUNDS = 2


class Load(NamedTuple):
    """Each round sends `concurrency` requests at once. The rounds end after `rounds` or `seconds`."""

    concurrency: int
    prompt_tokens: int
    output_tokens: int
    rounds: int
    seconds: float


class Contender(NamedTuple):
    """One of the two servers."""

    server: Server
    pid: int | None = None
    """If given, this process and its descendants are paused during the other server's turns."""


class Turn(NamedTuple):
    """What one server did in one round."""

    latency_s: float
    requests_per_s: float
    short_ttft_s: list[float]


class Overhead(NamedTuple):
    """Medians over the rounds. A ratio is kvgrid's figure over plain vLLM's in the same round."""

    rounds: int
    latency_ratio: float
    latency_interval: tuple[float, float]
    """The 90% bootstrap interval of `latency_ratio`."""
    throughput_ratio: float
    latency_s: float
    plain_latency_s: float
    ttft_s: float
    plain_ttft_s: float


@contextmanager
def both_servers(
    model: JsonObject, cache: JsonObject, on_gpu: bool, folder: Path
) -> Iterator[tuple[Contender, Contender]]:
    """kvgrid with this `model` and `cache` section, and plain vLLM with the same flags. `folder` gets their logs."""
    config = folder / "config.json"
    config.write_text(json.dumps({"models": [model], "cache": cache}))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KVGRID_")}
    environment["PYTHONUNBUFFERED"] = "1"
    if not on_gpu:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    plain_environment = {"NCCL_SOCKET_IFNAME": "lo"} | environment
    prepare_process(on_gpu, model.get("threads"), plain_environment)
    up = ["kvgrid", "up", str(config), "--no-dashboard"]
    serve = ["vllm.entrypoints.cli.main", "serve", model["model"], *model["engine_args"], "--host=127.0.0.1"]
    serve += ["--enable-prompt-tokens-details", "--disable-uvicorn-access-log"]
    processes = Processes(folder)

    def start(name: str, command: list[str], environment: Mapping[str, str]) -> Contender:
        port = free_port()
        process = processes.start(name, [sys.executable, "-m", *command, f"--port={port}"], environment)
        # Beside a GPU, the idle server's upkeep runs on cores that the other does not need.
        return Contender(Server(f"http://127.0.0.1:{port}"), None if on_gpu else process.pid)

    print("Starting kvgrid and plain vLLM", flush=True)
    try:
        ours = start("kvgrid", up, environment)
        plain = start("vllm", serve, plain_environment)
        processes.wait_until("vllm", plain.server.is_healthy, _START_TIMEOUT_S)
        processes.wait_until("kvgrid", lambda: "kvgrid is serving" in processes.output("kvgrid"), _START_TIMEOUT_S)
        yield ours, plain
    finally:
        processes.ask_to_stop(_STOP_TIMEOUT_S)
        processes.stop()


def measure(ours: Contender, plain: Contender, load: Load) -> Overhead:
    """Both get the same new prompts in each round, and take turns to go first, so that the machine's drift cancels."""
    ours.server.wait_until_caching()
    deadline = time.monotonic() + load.seconds
    turns: dict[Contender, list[Turn]] = {ours: [], plain: []}
    order = [ours, plain]
    for number in range(1 + load.rounds):  # round 0 warms up
        prompts = [random_tokens(load.prompt_tokens) for _ in range(load.concurrency)]
        for active, idle in (order, order[::-1]):
            with paused(idle.pid):
                if active.pid is not None:
                    _wait_until_awake(active.server)
                turns[active].append(asyncio.run(_take_turn(active.server, prompts, load.output_tokens)))
        order.reverse()
        latencies = f"{turns[ours][-1].latency_s:.3f} s against {turns[plain][-1].latency_s:.3f}"
        print(f"round {number}: {latencies}" if number else f"warm-up: {latencies}", flush=True)
        if number >= _MIN_ROUNDS and number % 2 == 0 and time.monotonic() > deadline:  # each has gone first as often
            break
    return summarise(turns[ours][1:], turns[plain][1:])


def summarise(ours: Sequence[Turn], plain: Sequence[Turn]) -> Overhead:
    rounds = list(zip(ours, plain, strict=True))
    ratios = [own.latency_s / base.latency_s for own, base in rounds]
    resampled = np.random.default_rng(0).choice(ratios, (2000, len(ratios)))
    low, high = np.percentile(np.median(resampled, axis=1), [5, 95])
    return Overhead(
        rounds=len(rounds),
        latency_ratio=median(ratios),
        latency_interval=(float(low), float(high)),
        throughput_ratio=median(own.requests_per_s / base.requests_per_s for own, base in rounds),
        latency_s=median(turn.latency_s for turn in ours),
        plain_latency_s=median(turn.latency_s for turn in plain),
        ttft_s=median(seconds for turn in ours for seconds in turn.short_ttft_s),
        plain_ttft_s=median(seconds for turn in plain for seconds in turn.short_ttft_s),
    )


@contextmanager
def paused(pid: int | None) -> Iterator[None]:
    """On shared cores, the idle server's upkeep would otherwise count against the other."""
    processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)] if pid else []
    try:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def _wait_until_awake(server: Server) -> None:
    """After a pause, all of a server's timers and health checks are due at once."""
    deadline = time.monotonic() + _WAKE_TIMEOUT_S
    time.sleep(_CATCH_UP_S)
    while not server.is_healthy():
        if time.monotonic() > deadline:
            raise SetupError(f"{server.url} was not healthy again within {_WAKE_TIMEOUT_S:g} s of its pause.")
        time.sleep(_CATCH_UP_S)


async def _take_turn(server: Server, prompts: list[list[int]], output_tokens: int) -> Turn:
    """Streams the prompts all at once, and then a few short ones, one at a time."""
    async with Client.open(Target("", [server.url], 0, server.key), _STALL_S) as client:

        async def send(prompt: list[int], max_tokens: int) -> Answer:
            body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "temperature": 0}
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            answer = await client.send("/v1/completions", body)
            if answer.error or answer.shortfall or any((answer.cached or {}).values()):
                raise SetupError(f"A request to {server.url} failed, hit, or found the cache down: {answer}")
            return answer

        await send(random_tokens(_SHORT_PROMPT_TOKENS), 1)  # opens the connections
        began = time.perf_counter()
        answers = await asyncio.gather(*(send(prompt, output_tokens) for prompt in prompts))
        requests_per_s = len(prompts) / (time.perf_counter() - began)
        short = [await send(random_tokens(_SHORT_PROMPT_TOKENS), 1) for _ in range(_SHORT_PROMPTS)]
    latency_s = fmean(answer.total_s for answer in answers)
    return Turn(latency_s, requests_per_s, [answer.ttft_s or answer.total_s for answer in short])


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} It runs on the CPU; `make gpu-check` runs it on a GPU.")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="of each engine")
    parser.add_argument("--concurrency", type=int, default=2)
    parser.add_argument("--prompt-tokens", type=int, default=320)
    parser.add_argument("--output-tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=40, help="at most [default: %(default)s]")
    parser.add_argument("--seconds", type=int, default=200, help="of rounds, at most [default: %(default)s]")
    options = parser.parse_args()
    load = Load(options.concurrency, options.prompt_tokens, options.output_tokens, options.rounds, options.seconds)
    if min(*load, options.threads) < 1:
        parser.error("every number must be at least 1")
    length = max(2048, load.prompt_tokens + load.output_tokens)
    model = {"model": options.model, "threads": options.threads, "engine_args": [f"--max-model-len={length}"]}
    try:
        with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
            cache = {"dirs": f"{folder}/cache", "dram": "2GiB", "disk": "20GiB"}
            with both_servers(model, cache, False, Path(folder)) as (ours, plain):
                found = measure(ours, plain, load)
    except SetupError as error:
        sys.exit(f"no_reuse: {error}")
    low, high = found.latency_interval
    print(f"latency: {found.latency_ratio:.3f} times plain vLLM's over {found.rounds} rounds", end="; ")
    print(f"90% interval {low:.3f} to {high:.3f}; medians {found.latency_s:.2f} s and {found.plain_latency_s:.2f} s")
    print(f"throughput: {found.throughput_ratio:.1%} of plain vLLM's")
    print(f"median TTFT of a short prompt: {found.ttft_s * 1000:.0f} ms against {found.plain_ttft_s * 1000:.0f} ms")


if __name__ == "__main__":
    main()
