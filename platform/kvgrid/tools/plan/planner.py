"""Makes the document that `kvgrid plan` prints."""

import asyncio
from collections.abc import Callable
from itertools import product
from pathlib import Path

from kvgrid.tools.plan.advice import Demand, Speeds, advise, crossover_tokens
from kvgrid.tools.plan.document import (
    PLAN_FORMAT,
    Advice,
    CurvePoint,
    GuessSection,
    ModelSection,
    Plan,
    PrefillPoint,
    SimulatedRun,
)
from kvgrid.tools.plan.kv_shape import KvShape
from kvgrid.tools.plan.measure_drive import measure_drive
from kvgrid.tools.plan.measure_prefill import fit_prefill, measure_prefill
from kvgrid.tools.plan.model_files import read_model_files
from kvgrid.tools.plan.options import PlanOptions
from kvgrid.tools.plan.simulated_pool import Cluster
from kvgrid.tools.plan.simulation import Simulation
from kvgrid.tools.plan.sizing import find_kv_shape
from kvgrid.tools.plan.stored_windows import StoredWindows
from kvgrid.tools.plan.traffic import Traffic
from kvgrid.tools.traces.reuse import ReuseTracker
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.rates import PrefillCost
from kvgrid_router.router import Policy

_DEFAULT_CHUNK_TOKENS = 256
_CURVE_POINTS = 12
_ROUND_CAPACITIES = [factor * 10**power for power in range(2, 18) for factor in (1, 2, 5)]

# A simulation uses these speeds where none was measured or given.
_ASSUMED_DISK_BYTES_PER_S = 5e9
_ASSUMED_LOAD_BYTES_PER_S = 25e9
"""From the arena into one GPU."""
_ASSUMED_PREFILL_TOKENS_PER_S = 40_000


class Planner:
    """Runs the steps that the options ask for: the hit curve, the measurements, the advice and the simulations."""

    def __init__(self, options: PlanOptions, announce: Callable[[str], None], tell: Callable[[str], None]) -> None:
        """`plan` calls both functions on its own thread, with text for the user.

        `announce` gets a description of each slow step before it starts. `tell` gets a line that must not be missed.
        """
        self._options = options
        self._announce = announce
        self._tell = tell
        self._model_files = read_model_files(options.model) if options.model else None
        self._traffic = Traffic(options)
        self._reuse = ReuseTracker()
        given_chunk_tokens = self._traffic.block_tokens if options.preset else options.chunk_tokens
        self._chunk_tokens = given_chunk_tokens or _DEFAULT_CHUNK_TOKENS

    def plan(self) -> Plan:
        for note in self._traffic.notes:
            self._tell(note)
        shape = self._size_model()
        demand = self._read_traffic(shape)
        working_set_tokens = self._reuse.distinct_blocks * demand.block_tokens
        capacities = self._options.capacity_tokens or _round_capacities(working_set_tokens)
        plan = Plan(
            format=PLAN_FORMAT,
            requests=self._reuse.requests,
            prompt_tokens=self._reuse.prompt_tokens,
            output_tokens=self._reuse.output_tokens,
            longest_prompt_tokens=self._reuse.longest_prompt,
            requests_per_s=self._traffic.requests_per_s,
            block_tokens=demand.block_tokens,
            working_set_tokens=working_set_tokens,
            ideal_hit_rate=demand.ideal_hit_rate,
            curve=[CurvePoint(capacity_tokens=tokens, hit_rate=demand.hit_rate(tokens)) for tokens in capacities],
        )
        if shape is not None:
            self._add_model_sections(plan, shape, demand)
        return plan

    def _size_model(self) -> KvShape | None:
        if self._model_files is None:
            return None
        if next(self._traffic.requests(), None) is None:  # a useless trace should fail before the wait for vLLM
            raise self._no_requests()
        self._announce("Sizing the model")
        return find_kv_shape(self._model_files, self._options, self._chunk_tokens, self._tell)

    def _read_traffic(self, shape: KvShape | None) -> Demand:
        self._announce("Reading the trace")
        reuse = self._reuse
        windows = shape.windows + shape.states if shape else []
        spans = {(window.tokens, window.chunk_tokens) for window in windows}
        stored = {span: StoredWindows(*span) for span in spans}
        hit_tokens = 0
        squared_hit_tokens = 0
        for request in self._traffic.requests():
            reused_tokens = reuse.add(request)
            hit_tokens += reused_tokens
            squared_hit_tokens += reused_tokens**2
            for stored_windows in stored.values():
                stored_windows.add(request, reused_tokens)
                stored_windows.add(request, request.prompt_tokens)
        block_tokens = self._traffic.block_tokens
        if not reuse.requests or block_tokens is None:
            raise self._no_requests()

        working_set_tokens = max(1, reuse.distinct_blocks) * block_tokens
        bytes_per_token: float = shape.full_bytes_per_token if shape else 0
        for window in windows:
            stored_tokens = stored[window.tokens, window.chunk_tokens].tokens(block_tokens)
            bytes_per_token += stored_tokens / working_set_tokens * window.bytes_per_token
        rate = self._traffic.requests_per_s
        return Demand(
            hit_rates=reuse.hit_rates(),
            block_tokens=block_tokens,
            bytes_per_token=bytes_per_token,
            longest_prompt=reuse.longest_prompt,
            typical_hit_tokens=squared_hit_tokens // max(1, hit_tokens),
            prompt_tokens_per_s=None if rate is None else rate * reuse.prompt_tokens / reuse.requests,
            output_tokens_per_s=None if rate is None else rate * reuse.output_tokens / reuse.requests,
        )

    def _no_requests(self) -> SetupError:
        return SetupError(f"{self._options.trace} has no requests.")

    def _add_model_sections(self, plan: Plan, shape: KvShape, demand: Demand) -> None:
        for point in plan["curve"]:
            point["capacity_bytes"] = round(point["capacity_tokens"] * demand.bytes_per_token)
        plan["model"] = _model_section(shape)
        plan["working_set_bytes"] = round(plan["working_set_tokens"] * demand.bytes_per_token)

        speeds = self._find_speeds(shape, plan)
        if speeds.can_compare_restore_with_prefill:
            crossover = crossover_tokens(speeds, demand.bytes_per_token)
            plan["crossover_tokens"] = None if crossover is None else max(crossover, self._chunk_tokens)

        advice = self._advise(demand, speeds, nodes=min(self._options.nodes, default=1))
        if shape.bypass and advice["offloading_pays"]:
            caveat = f"kvgrid serves this model without its tiers ({shape.bypass})."
            advice["offloading_pays"] = False
            advice["verdict"] = f"{caveat} With them: {advice['verdict']}"
        plan["advice"] = advice

        if self._options.nodes:
            plan["simulated"] = [
                self._simulate(self._cluster(nodes, shape, demand, speeds), policy)
                for nodes, policy in product(self._options.nodes, self._options.routing)
            ]

    def _find_speeds(self, shape: KvShape, plan: Plan) -> Speeds:
        """A measured speed replaces a given one. Each measurement is also added to `plan`."""
        options = self._options
        prefill = None
        if options.prefill_tokens_per_s:
            prefill = PrefillCost.of(1 / options.prefill_tokens_per_s, shape.hidden_size)
        if options.url:
            self._announce(f"Measuring prefill at {options.url}")
            times = measure_prefill(options.url, options.api_key, self._reuse.longest_prompt)
            plan["prefill"] = [PrefillPoint(tokens=tokens, seconds=seconds) for tokens, seconds in times.items()]
            prefill = fit_prefill(times)
        if not options.cache_dir:
            return Speeds(read_bytes_per_s=options.disk_rate, prefill=prefill)
        self._announce(f"Measuring {options.cache_dir}")
        drive = measure_drive(Path(options.cache_dir).expanduser(), self._chunk_tokens * shape.bytes_per_token)
        plan["drive"] = drive
        return Speeds(
            read_bytes_per_s=drive["read_bytes_per_s"],
            read_latency_s=drive["p99_read_s"],
            prefill=prefill,
            write_bytes_per_s=drive["write_bytes_per_s"],
        )

    def _advise(self, demand: Demand, speeds: Speeds, nodes: int) -> Advice:
        node_hbm_tokens = self._options.hbm_tokens * self._options.replicas
        return advise(demand, node_hbm_tokens, speeds, nodes)

    def _cluster(self, nodes: int, shape: KvShape, demand: Demand, speeds: Speeds) -> Cluster:
        """A budget that the options leave open is the advised one, divided among the nodes."""
        options = self._options
        advice = self._advise(demand, speeds, nodes)
        staging_bytes = round(demand.staging_tokens * demand.bytes_per_token)
        advised_dram = max(staging_bytes, advice["dram_bytes"] // nodes)
        advised_disk = advice["disk_bytes"] // nodes
        return Cluster(
            nodes=nodes,
            replicas_per_node=options.replicas,
            chunk_tokens=self._chunk_tokens,
            chunk_bytes=max(1, round(self._chunk_tokens * demand.bytes_per_token)),
            hbm_tokens=options.hbm_tokens,
            dram_bytes=advised_dram if options.dram is None else options.dram,
            disk_bytes=advised_disk if options.disk is None else options.disk,
            disk_bytes_per_s=speeds.read_bytes_per_s or _ASSUMED_DISK_BYTES_PER_S,
            network_bytes_per_s=options.network_rate,
            load_bytes_per_s=_ASSUMED_LOAD_BYTES_PER_S * options.tensor_parallel,
            prefill=speeds.prefill or PrefillCost.of(1 / _ASSUMED_PREFILL_TOKENS_PER_S, shape.hidden_size),
            shared_bytes=options.shared,
            shared_bytes_per_s=options.shared_rate,
            may_split=not (shape.windows or shape.states),
        )

    def _simulate(self, cluster: Cluster, policy: Policy) -> SimulatedRun:
        self._announce(f"Simulating {cluster.nodes} node(s) with {policy} routing")
        arrivals = self._traffic.arrivals(self._chunk_tokens)
        result = asyncio.run(Simulation(cluster, policy).run(arrivals))
        return {
            "routing": policy,
            "nodes": cluster.nodes,
            "replicas_per_node": cluster.replicas_per_node,
            "chunk_tokens": cluster.chunk_tokens,
            "chunk_bytes": cluster.chunk_bytes,
            "hbm_tokens": cluster.hbm_tokens,
            "dram_bytes": cluster.dram_bytes,
            "disk_bytes": cluster.disk_bytes,
            "disk_bytes_per_s": cluster.disk_bytes_per_s,
            "network_bytes_per_s": cluster.network_bytes_per_s,
            "shared_bytes": cluster.shared_bytes,
            "shared_bytes_per_s": cluster.shared_bytes_per_s,
            "load_bytes_per_s": cluster.load_bytes_per_s,
            "prefill_tokens_per_s": 1 / cluster.prefill.seconds_per_token,
            **result,
        }


def _model_section(shape: KvShape) -> ModelSection:
    guess = shape.guess
    return ModelSection(
        bytes_per_token=shape.bytes_per_token,
        attention=shape.attention,
        kv_dtype=shape.kv_dtype,
        hidden_size=shape.hidden_size,
        full_bytes_per_token=shape.full_bytes_per_token,
        window_bytes_per_token=shape.window_bytes_per_token,
        window_tokens=shape.window_tokens,
        state_bytes=shape.state_bytes,
        bypassed=shape.bypass is not None,
        bypass=shape.bypass,
        notes=shape.notes,
        guess=GuessSection(reason=guess.reason, unknown_keys=guess.unknown_keys) if guess else None,
    )


def _round_capacities(working_set_tokens: int) -> list[int]:
    """The last 12 of 100, 200, 500, 1,000 and so on, up to the first that holds the whole working set."""
    last = next(index for index, tokens in enumerate(_ROUND_CAPACITIES) if tokens >= working_set_tokens)
    return _ROUND_CAPACITIES[: last + 1][-_CURVE_POINTS:]
