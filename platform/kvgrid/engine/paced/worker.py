"""The worker of a paced engine. It runs no forward pass, and drives the KV connector as vLLM's GPU runner does."""

import logging
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, ModelRunnerOutput

from kvgrid.engine.paced.answers import Answers
from kvgrid.engine.paced.gpu import SimulatedGpu
from kvgrid.engine.portable_cpu.worker import PortableWorker
from kvgrid.paced.pace import read_pace
from kvgrid.paced.steps import open_step_files
from kvgrid_cache.policy.timeline import sleep_until

_LOG_INTERVAL_S = 10.0
logger = logging.getLogger("vllm.kvgrid")


class PacedWorker(PortableWorker):
    """Launches each step on a simulated GPU, and returns an output that is ready when the step has ended."""

    _step: SchedulerOutput
    """The last step that was launched."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        pace = read_pace(self.model_config.model)
        if pace is None:
            raise ValueError(f"{self.model_config.model} is not a paced model: write one with `kvgrid paced`")
        self._gpu = SimulatedGpu(pace)
        SimulatedGpu.current = self._gpu
        self._answers = Answers()
        self._contexts: dict[str, int] = {}
        """The tokens that each request had computed before the last step."""
        self._ends_at = 0.0
        self._logged_at = time.monotonic()
        self._step_files = open_step_files(self.model_config.model)
        logger.warning("This engine is simulated: it sleeps to the pace of %s, and its answers mean nothing", pace.name)

    def init_device(self) -> None:
        # The runner never holds a request here, and its tables for a GPU's 1,024 would take gigabytes.
        with patch.object(self.scheduler_config, "max_num_seqs", 1):
            super().init_device()

    def determine_available_memory(self) -> int:
        """What the real GPU would have left for KV, in the tiny model's bytes."""
        pace = self._gpu.pace
        usable = pace.memory_bytes * self.cache_config.resolved_gpu_memory_utilization
        real_bytes = self.cache_config.kv_cache_memory_bytes or max(0, usable - pace.reserved_bytes)
        return pace.shrink(real_bytes)

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        """Gives the runner the GPU's connector driver, which also collects the copies that end during a step."""
        from vllm.v1.worker.cpu import standalone_model_runner
        from vllm.v1.worker.gpu.kv_connector import get_kv_connector

        with patch.object(standalone_model_runner, "get_kv_connector", get_kv_connector):
            super().initialize_from_config(kv_cache_config)

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        step = scheduler_output
        connector = self.model_runner.kv_connector
        self._answers.update(step)
        if not step.total_num_scheduled_tokens:
            return connector.no_forward(step)
        connector.pre_forward(step)
        self._launch(step)
        connector.finish_forward()
        return None

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> "_StepOutput":
        connector = self.model_runner.kv_connector
        output = self._answers.output(self._step, self._contexts, grammar_output)
        take_transfer_results = connector.transfer_results_taker()
        output.kv_connector_output = connector.post_forward(self._step.finished_req_ids)
        return _StepOutput(output, self._ends_at, take_transfer_results)

    def shutdown(self) -> None:
        self._log()
        super().shutdown()

    def _launch(self, step: SchedulerOutput) -> None:
        pace = self._gpu.pace
        cached = step.scheduled_cached_reqs
        contexts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        contexts.update((request.req_id, request.num_computed_tokens) for request in step.scheduled_new_reqs)
        work_s = sum(pace.request_s(contexts[request], new) for request, new in step.num_scheduled_tokens.items())
        self._ends_at = self._gpu.run_step(pace.step_s + work_s, continues=bool(cached.req_ids))
        self._step = step
        self._contexts = contexts
        for step_file in self._step_files:
            step_file.write(self._gpu.counts)
        if time.monotonic() - self._logged_at > _LOG_INTERVAL_S:
            self._log()

    def _log(self) -> None:
        self._logged_at = time.monotonic()
        logger.info("Simulated %s: %s", self._gpu.pace.name, self._gpu.counts.describe())


class _StepOutput(AsyncModelRunnerOutput):
    """A step's output, which the engine gets once the simulated GPU has ended the step."""

    def __init__(
        self,
        output: ModelRunnerOutput,
        ready_at: float,
        take_transfer_results: Callable[[ModelRunnerOutput], None] | None,
    ) -> None:
        self._output = output
        self._ready_at = ready_at
        self._take_transfer_results = take_transfer_results

    def get_output(self) -> ModelRunnerOutput:
        sleep_until(self._ready_at)
        if self._take_transfer_results is not None:
            self._take_transfer_results(self._output)
        return self._output

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self._output.kv_connector_output
