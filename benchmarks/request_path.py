"""What the path from client to engine costs, beside plain `vllm serve` on the same cores. The engine is simulated.

The servers take turns, and the idle one is paused. The client is bare sockets, so that it needs little CPU itself.
"""

import argparse
import asyncio
import json
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil

from benchmarks.no_reuse import paused
from kvgrid.paced.catalogue import named_pace
from kvgrid.paced.folder import write_model
from kvgrid.paced.steps import STEPS_FOLDER, read_steps
from kvgrid.tools.up.processes import free_port
from tests.e2e.harness import START_TIMEOUT_S, Server, kvgrid_up, plain_vllm, tokens
from tests.support import wait_for

_SHORT_PROMPT_TOKENS = 64
_CATCH_UP_S = 4
"""After a pause, all the timers and health checks of a server are due at once."""
_PARTS = {
    ":Gateway": "gateway",
    ":Replica-": "replica",
    "EngineCore": "engine",
    "VLLM::Worker": "engine",
    "haproxy -": "HAProxy",
    "vllm-router": "vllm-router",
    "vllm serve": "vLLM's API server",
}
"""What a process is, by a piece of its command line."""


class Load(NamedTuple):
    """The size of one round."""

    streams: int = 128
    stream_tokens: int = 128
    short_clients: int = 32
    short_requests_each: int = 12
    long_prompt_tokens: int = 100_000
    hits: int = 7


class Round(NamedTuple):
    """One server's figures. CPU time is by part of the server."""

    one_stream_tokens_per_s: float
    many_streams_tokens_per_s: float
    short_requests_per_s: float
    cold_ttft_s: float
    hit_ttft_s: float
    cpu_s_per_token: dict[str, float]
    cpu_s_per_short_request: dict[str, float]


async def stream(server: Any, prompt: list[int], output_tokens: int) -> float:
    """Reads one whole streamed answer, and returns the seconds to its first event."""
    fields = {"prompt": prompt, "max_tokens": output_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    body = json.dumps(fields).encode()
    head = (
        f"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {server.key}\r\n"
        f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close\r\n\r\n"
    )
    began = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", server.http.base_url.port)
    writer.write(head.encode() + body)
    ttft_s = None
    tail = b""
    while piece := await reader.read(1 << 16):
        tail = tail[-1024:] + piece
        if ttft_s is None and b"data: " in tail:
            ttft_s = time.perf_counter() - began
    writer.close()
    if ttft_s is None or b"[DONE]" not in tail or b'"error"' in tail:
        raise RuntimeError(f"a request failed: {tail[-1024:]!r}")
    return ttft_s


async def requests_per_s(server: Any, clients: int, each: int, output_tokens: int) -> float:
    async def client() -> None:
        for _ in range(each):
            await stream(server, tokens(_SHORT_PROMPT_TOKENS), output_tokens)

    began = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    return clients * each / (time.perf_counter() - began)


def cpu_seconds(server: Any) -> dict[str, float]:
    spent: Counter[str] = Counter()
    for process in (psutil.Process(server.process.pid), *server.descendants()):
        with suppress(psutil.Error):
            command = " ".join(process.cmdline())
            part = next((name for piece, name in _PARTS.items() if piece in command), "all else")
            spent[part] += sum(process.cpu_times()[:2])  # type: ignore[assignment]
    return dict(spent)


def _cpu_since(before: dict[str, float], server: Any, count: int) -> dict[str, float]:
    return {part: (seconds - before.get(part, 0)) / count for part, seconds in cpu_seconds(server).items()}


async def measure(server: Any, load: Load) -> Round:
    await requests_per_s(server, 4, 2, 8)  # to warm up
    one_stream = 2 * load.stream_tokens * await requests_per_s(server, 1, 1, 2 * load.stream_tokens)

    before = cpu_seconds(server)
    many_streams = load.stream_tokens * await requests_per_s(server, load.streams, 1, load.stream_tokens)
    per_token = _cpu_since(before, server, load.streams * load.stream_tokens)

    before = cpu_seconds(server)
    short = await requests_per_s(server, load.short_clients, load.short_requests_each, 1)
    per_request = _cpu_since(before, server, load.short_clients * load.short_requests_each)

    prompt = tokens(load.long_prompt_tokens)
    cold_s = await stream(server, prompt, 1)
    hit_s = median([await stream(server, prompt + tokens(50), 1) for _ in range(load.hits)])
    return Round(one_stream, many_streams, short, cold_s, hit_s, per_token, per_request)


def report(rounds: dict[str, list[Round]]) -> str:
    """A Markdown table of medians. A ratio is to the first server's figure in the same round."""
    base = next(iter(rounds.values()))
    lines = [f"| Simulated | {' | '.join(rounds)} |", "|---" * (len(rounds) + 1) + "|"]
    titles = ("Tokens a second, 1 stream", "Tokens a second, many streams", "One-token requests a second")
    for column, title in enumerate((*titles, "Long prompt, cold: TTFT in ms", "Long prompt, HBM hit: TTFT in ms")):
        unit = 1 if title in titles else 1000
        cells = []
        for own in rounds.values():
            figures: list[Any] = [each[column] for each in own]
            ratio = median(figure / plain[column] for figure, plain in zip(figures, base, strict=True))
            cells.append(f"{median(figures) * unit:,.0f}" + ("" if own is base else f" ({ratio:.3f}x)"))
        lines.append(f"| {title} | {' | '.join(cells)} |")
    for field, title, unit in (
        ("cpu_s_per_token", "CPU per token of many streams, in µs", 10**6),
        ("cpu_s_per_short_request", "CPU per one-token request, in µs", 10**6),
    ):
        cells = []
        for own in rounds.values():
            spent = [getattr(each, field) for each in own]
            parts = (f"{part} {median(each[part] for each in spent) * unit:,.0f}" for part in sorted(spent[0]))
            cells.append(", ".join(parts))
        lines.append(f"| {title} | {' | '.join(cells)} |")
    return "\n".join(lines)


def _start_vllm_router(program: str, worker_url: str) -> Any:
    command = [
        program,
        "--host",
        "127.0.0.1",
        "--port",
        "{port}",
        "--worker-urls",
        worker_url,
        "--policy",
        "cache_aware",
    ]
    return Server(
        [*command, "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port(), "--log-level", "warning"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pace", default="h200:llama-8b")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--vllm-router", help="the path of that program, to measure it in front of plain vLLM")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, ExitStack() as running:
        models = {name: Path(folder, name) for name in ("kvgrid", "Plain vLLM")}
        for model in models.values():
            write_model(named_pace(options.pace), model)
            (model / STEPS_FOLDER).mkdir()
        grid = kvgrid_up(models["kvgrid"], Path(folder, "cache"), engine_flags=[])
        running.callback(grid.stop)
        plain = plain_vllm(models["Plain vLLM"], ["--disable-uvicorn-access-log"], 2)
        running.callback(plain.stop)
        wait_for(lambda: grid.process.poll() is not None or "kvgrid is serving" in grid.output, START_TIMEOUT_S)
        turns = {"Plain vLLM": (plain.ready(), grid), "kvgrid": (grid.ready(), plain)}
        if options.vllm_router:
            router = _start_vllm_router(options.vllm_router, plain.url)
            running.callback(router.stop)
            turns["vllm-router before plain vLLM"] = (router.ready(), grid)
        rounds: dict[str, list[Round]] = {name: [] for name in turns}
        for _ in range(options.rounds):
            for name, (server, idle) in turns.items():
                with paused(idle.process.pid):
                    time.sleep(_CATCH_UP_S)
                    rounds[name].append(asyncio.run(measure(server, Load())))
        print(report(rounds))
        for name, model in models.items():
            print(f"Simulated {options.pace}, {name}: {read_steps(model / STEPS_FOLDER).describe()}")


if __name__ == "__main__":
    main()
