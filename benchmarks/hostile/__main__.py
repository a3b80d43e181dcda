"""What hostile requests cost a gateway, a replica and another client. The engines are simulated.

The run fails if a refusal takes over 1 s or 200 MiB, or doubles the other client's latency. It also fails if a burst
holds up /health for 5 s, or if a chat of a million tokens costs twice as much per token as one of 250,000.
"""

import argparse
import asyncio
import json
import resource
import secrets
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from benchmarks.hostile.bodies import ADMIN_ROUTES, HOSTILE, MIB, MODEL_ROUTES, Hostile
from benchmarks.hostile.target import Target
from benchmarks.hostile.trials import Burst, Chat, Trial, Trials
from kvgrid.paced.catalogue import FITTED_PACE, named_pace
from kvgrid.paced.folder import write_model
from tests.e2e.harness import START_TIMEOUT_S, kvgrid_up
from tests.support import wait_for

_MEMORY_CAP = 1024 * MIB
_LONG_CONTEXT_TOKENS = 1 << 20
_MAX_HEALTH_S = 5.0
"""HAProxy gives a gateway's health check this long."""
_MAX_COST_PER_TOKEN = 2.0
_MEMORY_NOISE = 64 * MIB
"""A shorter chat may fit in memory that a process has kept from earlier requests."""


class Load(NamedTuple):
    """Each hostile body and each set of stalled uploads is also sent at ten times its size."""

    model: str = "usual"
    long_model: str = "long"
    probe_tokens: int = 1000
    probe_answer_tokens: int = 32
    """The other client's prompt and answer."""
    bodies: Mapping[str, Hostile] = HOSTILE
    routes: Sequence[str] = (*MODEL_ROUTES, *ADMIN_ROUTES)
    stalls: Sequence[tuple[int, int]] = ((1024, 100), (16, 50 * MIB))
    """How many uploads stall, and after how many bytes."""
    burst_clients: int = 400
    burst_messages: int = 200
    chat_tokens: Sequence[int] = (250_000, 500_000, 1_000_000)


class Results(NamedTuple):
    """`trials` has a row for each kind and size, with a trial for each route."""

    alone_s: float
    trials: dict[str, list[Trial]]
    burst: Burst
    chats: list[Chat]
    has_lost_a_process: bool


async def measure(target: Target, load: Load) -> Results:
    trials = Trials(target, load.model, load.probe_tokens, load.probe_answer_tokens)
    await trials.begin()
    rows: dict[str, list[Trial]] = {}

    def note(name: str, row: list[Trial]) -> None:
        rows[name] = row
        print(_row(name, row), file=sys.stderr, flush=True)

    with target.memory_cap(_MEMORY_CAP):
        for name, hostile in load.bodies.items():
            for label, size in ((name, hostile.size), (f"10 x {name}", 10 * hostile.size)):
                note(label, [await trials.refuse(hostile._replace(size=size), route) for route in load.routes])
        for uploads, sent_bytes in load.stalls:
            for count in (uploads, 10 * uploads):
                target.set_baseline()
                note(f"{count:,} uploads stalled at {sent_bytes:,} bytes", [await trials.stall(count, sent_bytes)])
        chats = await trials.long_chats(load.long_model, load.chat_tokens)
        print(*chats, sep="\n", file=sys.stderr, flush=True)  # a burst that fails ends the run with no report
        burst = await trials.burst(load.burst_clients, load.burst_messages)
    return Results(trials.alone_s, rows, burst, chats, target.find_processes() != target.pids)


def misses(results: Results) -> list[str]:
    found = []
    for name, trials in results.trials.items():
        found += [f"{name}: {trial}"[:400] for trial in trials if trial.excess > 1 or not trial.is_refused]
    if results.burst.slowest_health_s > _MAX_HEALTH_S or not set(results.burst.statuses) <= {200, 429, 503}:
        found.append("the burst held up /health, or got answers other than 200, 429 and 503")
    if results.has_lost_a_process:
        found.append("a gateway or a replica was replaced")
    first, last = results.chats[0], results.chats[-1]
    allowed = _MAX_COST_PER_TOKEN * last.tokens / first.tokens
    if last.seconds > allowed * first.seconds:
        found.append("a chat's time grows faster than its length")
    first_growth = first.gateway_growth + first.replica_growth
    if last.gateway_growth + last.replica_growth > allowed * max(first_growth, _MEMORY_NOISE):
        found.append("a chat's memory grows faster than its length")
    return found


def _row(name: str, trials: list[Trial]) -> str:
    times = [trial.answer.seconds for trial in trials if trial.answer]
    refusal = f"{max(times) * 1000:,.0f}" if times else ""
    gateway = max(trial.gateway_growth for trial in trials) // MIB
    replica = max(trial.replica_growth for trial in trials) // MIB
    slowdown = max(trial.slowdown for trial in trials)
    return f"| {name} | {refusal} | {gateway} | {replica} | {slowdown:.2f}x |"


def report(results: Results) -> str:
    lines = [
        "| Worst of all routes | Refused in ms | Gateway's growth in MiB | Replica's | Other client's latency |",
        "|---|---|---|---|---|",
    ]
    lines += [_row(name, trials) for name, trials in results.trials.items()]
    lines += ["", "| A valid chat's tokens | Seconds | Gateway's growth in MiB | Replica's |", "|---|---|---|---|"]
    for chat in results.chats:
        growths = f"{chat.gateway_growth // MIB} | {chat.replica_growth // MIB}"
        lines.append(f"| {chat.tokens:,} | {chat.seconds:.2f} | {growths} |")
    statuses = dict(Counter(results.burst.statuses))
    lines += [
        "",
        f"Alone, the other client's request takes {results.alone_s * 1000:.0f} ms.",
        f"A burst of chats got the statuses {statuses}. /health took at most {results.burst.slowest_health_s:.2f} s.",
    ]
    return "\n".join(lines)


def _write_config(folder: Path, load: Load) -> Path:
    """Prompts take no time to compute, so that a long chat shows only the server's work. Answers keep the pace."""
    usual = named_pace(FITTED_PACE)
    pace = replace(usual, token_s=0, pair_s=0, context_token_s=0)
    pace = replace(pace, context_tokens=_LONG_CONTEXT_TOKENS, memory_bytes=2 * usual.memory_bytes)
    models = []
    for name, context_tokens in ((load.model, usual.context_tokens), (load.long_model, _LONG_CONTEXT_TOKENS)):
        write_model(pace, folder / name)
        engine_args = {"served_model_name": name, "max_model_len": context_tokens}
        models.append({"model": str(folder / name), "engine_args": engine_args})
    config = folder / "config.yaml"
    config.write_text(json.dumps({"models": models}))
    return config


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each stalled upload takes a socket
    load = Load()
    key = secrets.token_hex()
    began = time.monotonic()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        config = _write_config(Path(folder), load)
        grid = kvgrid_up(None, Path(folder, "cache"), config, "--admin-key", key, key=key, engine_flags=[])
        try:
            wait_for(lambda: grid.process.poll() is not None or "kvgrid is serving" in grid.output, START_TIMEOUT_S)
            grid.ready()
            results = asyncio.run(measure(Target(grid), load))
        finally:
            grid.stop()
    print(report(results))
    print(f"Simulated {FITTED_PACE}; {time.monotonic() - began:.0f} s in all")
    if missed := misses(results):
        sys.exit("\n".join(["Missed:", *missed]))


if __name__ == "__main__":
    main()
