"""One tenant's time to first token, alone and while another floods the same engine. The engine is simulated.

The tenants have equal priorities and no limits. The run fails if a flood raises the p95 by more than half.
"""

import argparse
import asyncio
import json
import random
import secrets
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.request_path import stream
from kvgrid.paced.catalogue import named_pace
from kvgrid.paced.folder import write_model
from kvgrid.paced.steps import STEPS_FOLDER, read_steps
from tests.e2e.harness import START_TIMEOUT_S, Client, kvgrid_up, tokens
from tests.support import wait_for

MAX_RATIO = 1.5
_ANSWER_TOKENS = 4
_IDLE_TIMEOUT_S = 30


class Flood(NamedTuple):
    """Each client sends its next request as soon as its last has ended. No two prompts share a token of KV."""

    clients: int
    prompt_tokens: int
    output_tokens: int
    warm_up_s: float


FLOODS = {
    "short requests": Flood(clients=128, prompt_tokens=200, output_tokens=4, warm_up_s=3),
    "long prompts": Flood(clients=16, prompt_tokens=32_000, output_tokens=4, warm_up_s=3),
    "long outputs": Flood(clients=96, prompt_tokens=2000, output_tokens=8000, warm_up_s=12),
}


class Probes(NamedTuple):
    """The other tenant's requests. They come at random moments, whether or not the last has ended."""

    requests: int = 60
    prompt_tokens: int = 4000
    gap_s: float = 0.45


class Phase(NamedTuple):
    """The probes' times to first token, and what the flood got meanwhile."""

    ttfts_s: list[float]
    flood_requests: int = 0
    flood_events: int = 0

    def percentile_s(self, percent: int) -> float:
        return float(np.percentile(self.ttfts_s, percent))


class _Flooder:
    """Sends a flood over bare sockets, so that it needs little CPU itself."""

    def __init__(self, tenant: Client, flood: Flood) -> None:
        fields = {"max_tokens": flood.output_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        self._body_end = json.dumps(fields | {"prompt": tokens(flood.prompt_tokens)}).encode().removeprefix(b"{")
        self._tenant = tenant
        self.requests = 0
        self.events = 0

    async def run_client(self) -> None:
        while True:
            body = b'{"cache_salt": "%s", %s' % (secrets.token_hex(8).encode(), self._body_end)
            head = (
                f"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {self._tenant.key}\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close\r\n\r\n"
            )
            reader, writer = await asyncio.open_connection("127.0.0.1", self._tenant.http.base_url.port)
            tail = b""
            try:
                writer.write(head.encode() + body)
                while piece := await reader.read(1 << 16):
                    self.events += piece.count(b"data: ")
                    tail = tail[-1024:] + piece
            finally:
                writer.close()
            if b"[DONE]" not in tail or b'"error"' in tail:
                raise RuntimeError(f"a request of the flood failed: {tail[-1024:]!r}")
            self.requests += 1


def prompts_for(probes: Probes) -> list[list[int]]:
    """Make them before a flood begins, since they keep this process busy."""
    return [tokens(probes.prompt_tokens) for _ in range(probes.requests)]


async def probe(tenant: Client, prompts: list[list[int]], gap_s: float) -> list[float]:
    chance = random.Random(0)

    async def send(delay_s: float, prompt: list[int]) -> float:
        await asyncio.sleep(delay_s)
        return await stream(tenant, prompt, _ANSWER_TOKENS)

    delays_s = [(number + chance.random() / 2) * gap_s for number in range(len(prompts))]
    return await asyncio.gather(*map(send, delays_s, prompts))


async def probe_under_flood(tenant: Client, probes: Probes, flooding_tenant: Client, flood: Flood) -> Phase:
    prompts = prompts_for(probes)
    flooder = _Flooder(flooding_tenant, flood)
    async with asyncio.TaskGroup() as tasks:
        clients = [tasks.create_task(flooder.run_client()) for _ in range(flood.clients)]
        await asyncio.sleep(flood.warm_up_s)
        requests_before = flooder.requests
        events_before = flooder.events
        ttfts_s = await probe(tenant, prompts, probes.gap_s)
        for client in clients:
            client.cancel()
    return Phase(ttfts_s, flooder.requests - requests_before, flooder.events - events_before)


def measure(
    admin: Any, tenant: Client, flooding_tenant: Client, probes: Probes, floods: Mapping[str, Flood]
) -> dict[str, Phase]:
    """The first phase has no flood."""
    asyncio.run(probe(tenant, prompts_for(probes)[:4], probes.gap_s))  # to warm up
    phases = {"none": Phase(asyncio.run(probe(tenant, prompts_for(probes), probes.gap_s)))}
    for name, flood in floods.items():
        phases[name] = asyncio.run(probe_under_flood(tenant, probes, flooding_tenant, flood))
        wait_for(lambda: not admin.busy(), _IDLE_TIMEOUT_S)
    return phases


def ratios(phases: Mapping[str, Phase]) -> dict[str, float]:
    """Each phase's p95, against that of the first."""
    alone_s = phases["none"].percentile_s(95)
    return {name: phase.percentile_s(95) / alone_s for name, phase in phases.items()}


def report(phases: Mapping[str, Phase]) -> str:
    lines = [
        "| Flood, simulated | Median TTFT in ms | p95 TTFT in ms | p95 against alone | Flood's answers; events |",
        "|---|---|---|---|---|",
    ]
    for (name, phase), ratio in zip(phases.items(), ratios(phases).values(), strict=True):
        times = f"{phase.percentile_s(50) * 1000:,.0f} | {phase.percentile_s(95) * 1000:,.0f}"
        lines.append(f"| {name} | {times} | {ratio:.2f}x | {phase.flood_requests:,}; {phase.flood_events:,} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pace", default="h200:llama-8b")
    parser.add_argument("--prompt-tokens", type=int, default=Probes().prompt_tokens, help="of the other tenant")
    parser.add_argument("--flood", choices=FLOODS, action="append", help="run only this flood")
    options = parser.parse_args()
    if options.prompt_tokens < 1:
        parser.error("--prompt-tokens must be at least 1")
    probes = Probes(prompt_tokens=options.prompt_tokens)
    floods = {name: FLOODS[name] for name in options.flood or FLOODS}
    keys = {name: secrets.token_hex() for name in ("admin", "light", "flood")}
    began = time.monotonic()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        model = Path(folder, "model")
        write_model(named_pace(options.pace), model)
        (model / STEPS_FOLDER).mkdir()
        config = Path(folder, "config.yaml")
        tenants = {name: {"api_keys": keys[name]} for name in ("light", "flood")}
        config.write_text(json.dumps({"admin_key": keys["admin"], "tenants": tenants}))
        grid = kvgrid_up(model, Path(folder, "cache"), config, key=keys["admin"], engine_flags=[])
        try:
            wait_for(lambda: grid.process.poll() is not None or "kvgrid is serving" in grid.output, START_TIMEOUT_S)
            grid.ready()
            phases = measure(grid, Client(grid.url, keys["light"]), Client(grid.url, keys["flood"]), probes, floods)
        finally:
            grid.stop()
        print(report(phases))
        took_s = time.monotonic() - began
        print(f"{probes.requests} prompts of {probes.prompt_tokens:,} tokens in each row; {took_s:.0f} s in all")
        print(f"Simulated {options.pace}: {read_steps(model / STEPS_FOLDER).describe()}")
    if missed := [name for name, ratio in ratios(phases).items() if ratio > MAX_RATIO]:
        sys.exit(f"Above {MAX_RATIO}x: {', '.join(missed)}")


if __name__ == "__main__":
    main()
