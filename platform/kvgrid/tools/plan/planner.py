"""Answers a question with the document that `kvgrid plan --json` prints."""

import asyncio
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

from kvgrid.tools.plan.advice import Advice, Demand, Speeds, advise, crossover_tokens
from kvgrid.tools.plan.kv_shape import KvShape, kv_shape, read_model_config
from kvgrid.tools.plan.measure import fit_prefill, measure_drive, measure_prefill
from kvgrid.tools.plan.question import Question
from kvgrid.tools.plan.simulated_pool import Cluster
from kvgrid.tools.plan.simulation import Simulation
from kvgrid.tools.plan.traffic import Traffic
from kvgrid.tools.traces.reuse import ReuseTracker
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.rates import PrefillCost

PLAN_FORMAT = 1
_CHUNK_TOKENS = 256
_CURVE_POINTS = 12
_ASSUMED_DISK_BYTES_PER_S, _ASSUMED_LOAD_BYTES_PER_S, _ASSUMED_PREFILL_TOKENS_PER_S = 5e9, 25e9, 40_000


class Planner:
    def __init__(self, question: Question, announce: Callable[[str], None]) -> None:
        """`announce` is told of each slow step."""
        self._question, self._announce = question, announce
        self._shape: KvShape | None = None
        if question.model:
            self._shape = kv_shape(read_model_config(question.model), question.kv_dtype, question.tensor_parallel)
        self._traffic, self._reuse = Traffic(question), ReuseTracker()
        self._chunk_tokens = (self._traffic.block_tokens if question.preset else question.chunk_tokens) or _CHUNK_TOKENS

    def plan(self) -> dict[str, Any]:
        question, reuse, shape = self._question, self._reuse, self._shape
        demand = self._read_traffic()
        working_set = reuse.distinct_blocks * demand.block_tokens
        capacities = question.capacity_tokens or _round_capacities(working_set)
        plan: dict[str, Any] = {
            "format": PLAN_FORMAT,
            "requests": reuse.requests,
            "prompt_tokens": reuse.prompt_tokens,
            "output_tokens": reuse.output_tokens,
            "longest_prompt_tokens": reuse.longest_prompt,
            "requests_per_s": self._traffic.requests_per_s,
            "block_tokens": demand.block_tokens,
            "working_set_tokens": working_set,
            "ideal_hit_rate": float(demand.hit_rates[-1]),
            "curve": [{"capacity_tokens": tokens, "hit_rate": demand.hit_rate(tokens)} for tokens in capacities],
        }
        if shape is None:
            return plan
        for point in plan["curve"]:
            point["capacity_bytes"] = round(point["capacity_tokens"] * demand.bytes_per_token)
        plan["model"] = {"bytes_per_token": shape.bytes_per_token, **shape._asdict()}
        plan["working_set_bytes"] = round(working_set * demand.bytes_per_token)
        speeds = self._speeds(shape, plan)
        if speeds.prefill and speeds.read_bytes_per_s:
            crossover = crossover_tokens(speeds, demand.bytes_per_token)
            plan["crossover_tokens"] = crossover and max(crossover, self._chunk_tokens)
        advice = self._advise(demand, speeds, min(question.nodes, default=1))
        if shape.bypassed and advice.offloading_pays:
            verdict = (
                f"kvgrid serves this model without its tiers unless `caching` is unproved. With them: {advice.verdict}"
            )
            advice = advice._replace(offloading_pays=False, verdict=verdict)
        plan["advice"] = advice._asdict()
        if question.nodes:
            plan["simulated"] = list(self._simulate(shape, demand, speeds))
        return plan

    def _advise(self, demand: Demand, speeds: Speeds, nodes: int) -> Advice:
        return advise(demand, self._question.hbm_tokens * self._question.replicas, speeds, nodes)

    def _read_traffic(self) -> Demand:
        """Sliding-window layers are kept only for the blocks within a window of a prompt's or a hit's end."""
        reuse, shape, windowed, hit, hit_squared = self._reuse, self._shape, set(), 0, 0
        self._announce("Reading the trace")
        for request in self._traffic.requests():
            reused = reuse.add(request)
            hit, hit_squared = hit + reused, hit_squared + reused**2
            if shape and shape.window_tokens:
                for end in (reused, request.prompt_tokens):
                    start = max(0, end - shape.window_tokens) // request.block_tokens
                    windowed.update(request.blocks[start : -(-end // request.block_tokens)].tolist())
        if not reuse.requests or self._traffic.block_tokens is None:
            raise SetupError(f"{self._question.trace} has no requests.")
        share = len(windowed) / max(1, reuse.distinct_blocks)
        rate = self._traffic.requests_per_s
        return Demand(
            reuse.hit_rates(),
            self._traffic.block_tokens,
            shape.full_bytes_per_token + share * shape.window_bytes_per_token if shape else 0,
            reuse.longest_prompt,
            hit_squared // max(1, hit),
            rate and rate * reuse.prompt_tokens / reuse.requests,
            rate and rate * reuse.output_tokens / reuse.requests,
        )

    def _speeds(self, shape: KvShape, plan: dict[str, Any]) -> Speeds:
        question = self._question
        speeds = Speeds(question.disk_rate)
        if question.prefill_tokens_per_s:
            speeds = speeds._replace(prefill=PrefillCost.of(1 / question.prefill_tokens_per_s, shape.hidden_size))
        if question.url:
            self._announce(f"Measuring prefill at {question.url}")
            times = measure_prefill(question.url, question.api_key, self._reuse.longest_prompt)
            plan["prefill"] = [{"tokens": tokens, "seconds": seconds} for tokens, seconds in times.items()]
            speeds = speeds._replace(prefill=fit_prefill(times))
        if question.cache_dir:
            self._announce(f"Measuring {question.cache_dir}")
            drive = measure_drive(Path(question.cache_dir).expanduser(), self._chunk_tokens * shape.bytes_per_token)
            plan["drive"] = drive._asdict()
            speeds = Speeds(drive.read_bytes_per_s, drive.p99_read_s, speeds.prefill, drive.write_bytes_per_s)
        return speeds

    def _simulate(self, shape: KvShape, demand: Demand, speeds: Speeds) -> Iterator[dict[str, Any]]:
        """A budget that the question leaves open is the advised one, shared out."""
        question = self._question
        staging = round(demand.staging_tokens * demand.bytes_per_token)
        for nodes, policy in product(question.nodes, question.routing):
            self._announce(f"Simulating {nodes} node(s) with {policy} routing")
            advice = self._advise(demand, speeds, nodes)
            cluster = Cluster(
                nodes,
                question.replicas,
                self._chunk_tokens,
                max(1, round(self._chunk_tokens * demand.bytes_per_token)),
                question.hbm_tokens,
                max(staging, advice.dram_bytes // nodes) if question.dram is None else question.dram,
                advice.disk_bytes // nodes if question.disk is None else question.disk,
                speeds.read_bytes_per_s or _ASSUMED_DISK_BYTES_PER_S,
                question.network_rate,
                _ASSUMED_LOAD_BYTES_PER_S * question.tensor_parallel,
                speeds.prefill or PrefillCost.of(1 / _ASSUMED_PREFILL_TOKENS_PER_S, shape.hidden_size),
            )
            result = asyncio.run(Simulation(cluster, policy).run(self._traffic.arrivals(self._chunk_tokens)))
            settings = cluster._asdict()
            settings["prefill_tokens_per_s"] = 1 / settings.pop("prefill").seconds_per_token
            yield {"routing": policy, **settings, **result}


def _round_capacities(working_set: int) -> list[int]:
    """1, 2, 5, 10 and so on, up to the first that holds everything."""
    steps = [factor * 10**power for power in range(2, 18) for factor in (1, 2, 5)]
    end = next(index for index, step in enumerate(steps) if step >= working_set) + 1
    return steps[max(0, end - _CURVE_POINTS) : end]
