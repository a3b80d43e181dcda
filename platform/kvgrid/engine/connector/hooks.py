"""The two places where vLLM's own behaviour would make a stored chunk wrong or lost."""

import sys
from collections.abc import Callable
from typing import Any

from vllm.v1.core import kv_cache_utils

from kvgrid.engine.connector.options import ADAPTER_FIELD

_RUNNERS = {
    "vllm.v1.worker.gpu.model_runner": "GPUModelRunner",
    "vllm.v1.worker.cpu.standalone_model_runner": "StandaloneCPUModelRunner",
}


def fence_block_reuse(finish_stores: Callable[[Any], None]) -> bool:
    """vLLM zeroes a reallocated block before it waits for the stores that still read it. This waits first.

    Call it in a worker. False if that runs a model runner which is not known here.
    """

    def fence(runner: Any) -> None:
        update_requests = runner.update_requests

        def fenced(self: Any, step: Any) -> None:
            if step.kv_connector_metadata is not None:
                finish_stores(step.kv_connector_metadata)
            update_requests(self, step)

        runner.update_requests = fenced

    runners = [getattr(sys.modules[module], name) for module, name in _RUNNERS.items() if module in sys.modules]
    for runner in runners:
        fence(runner)
    return bool(runners)


def hash_adapters_by_salt() -> None:
    """Takes an adapter's name and path out of the block hashes of a request whose salt holds its content's digest."""
    by_name_and_path = kv_cache_utils._gen_lora_extra_hash_keys

    def adapter_keys(request: Any) -> Any:
        return [] if (request.kv_transfer_params or {}).get(ADAPTER_FIELD) is True else by_name_and_path(request)

    kv_cache_utils._gen_lora_extra_hash_keys = adapter_keys
