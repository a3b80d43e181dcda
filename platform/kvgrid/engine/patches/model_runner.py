"""Keeps a worker's model runner from zeroing a block that a store still reads."""

import sys
from collections.abc import Callable

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata
from vllm.v1.core.sched.output import SchedulerOutput

RUNNERS = {
    "vllm.v1.worker.gpu.model_runner": "GPUModelRunner",
    "vllm.v1.worker.cpu.standalone_model_runner": "StandaloneCPUModelRunner",
}
"""The known model runners, by module. A worker has imported its own already, and must not import the other."""


def fence_block_reuse(finish_stores: Callable[[KVConnectorMetadata], None]) -> bool:
    """vLLM zeroes a reallocated block before it waits for the stores that still read it. This waits first.

    Call it in a worker. Returns False if the worker's model runner is not one of `RUNNERS`.
    """
    runners = [getattr(sys.modules[module], name) for module, name in RUNNERS.items() if module in sys.modules]
    for runner in runners:
        runner.update_requests = _fenced(runner.update_requests, finish_stores)
    return bool(runners)


def _fenced(
    update_requests: Callable[[object, SchedulerOutput], None], finish_stores: Callable[[KVConnectorMetadata], None]
) -> Callable[[object, SchedulerOutput], None]:
    def finish_stores_and_update(runner: object, step: SchedulerOutput) -> None:
        if step.kv_connector_metadata is not None:
            finish_stores(step.kv_connector_metadata)
        update_requests(runner, step)

    return finish_stores_and_update
