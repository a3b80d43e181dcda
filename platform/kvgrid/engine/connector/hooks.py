"""The places where vLLM's own behaviour would make a stored chunk wrong or lost, or a request slow."""

import sys
from collections.abc import Callable
from typing import Any

from vllm.utils.hashing import sha256_cbor
from vllm.v1.core import kv_cache_utils
from vllm.v1.engine import core
from vllm.v1.kv_offload.base import StoreTrigger
from vllm.v1.token_buffer import token_slice

from kvgrid.engine.connector.options import ADAPTER_FIELD, CONTROL_METHOD
from kvgrid.engine.hashing import FEW_BLOCKS, plain_block_hashes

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


def add_control_call(dispatch: Callable[[str, list[object]], object]) -> None:
    """vLLM looks utility calls up as methods of EngineCore, and has no hook for adding one."""

    def control(engine_core: object, method: str, arguments: list[Any]) -> Any:
        return dispatch(method, arguments)

    setattr(core.EngineCore, CONTROL_METHOD, control)


def hash_adapters_by_salt() -> None:
    """Takes an adapter's name and path out of the block hashes of a request whose salt holds its content's digest."""
    by_name_and_path = kv_cache_utils._gen_lora_extra_hash_keys

    def adapter_keys(request: Any) -> Any:
        return [] if (request.kv_transfer_params or {}).get(ADAPTER_FIELD) is True else by_name_and_path(request)

    kv_cache_utils._gen_lora_extra_hash_keys = adapter_keys


def hash_text_quickly() -> None:
    """Call it in the scheduler's process, before vLLM makes its block hasher.

    Keys need `sha256_cbor`, since its hashes are the same in every process. vLLM's own code for it is
    slower than for its default, and every prompt pays that before its first token.
    """
    core.get_request_block_hasher = quick_block_hasher


def quick_block_hasher(block_tokens: int, hash_function: Any, num_hash_lookahead_tokens: int = 0) -> Any:
    """Gives the hashes that `get_request_block_hasher` gives. It leaves all but plain text to that."""
    by_vllm = kv_cache_utils.get_request_block_hasher(block_tokens, hash_function, num_hash_lookahead_tokens)
    if hash_function is not sha256_cbor or num_hash_lookahead_tokens:
        return by_vllm

    def extra_keys(request: Any, start: int) -> Any:
        return kv_cache_utils.generate_block_hash_extra_keys(request, start, start + block_tokens, 0)[0]

    def new_hashes(request: Any) -> Any:
        start = len(request.block_hashes) * block_tokens
        end = request.num_tokens // block_tokens * block_tokens
        if end <= start:
            return []
        if (
            end - start < FEW_BLOCKS * block_tokens
            or request.mm_features
            or extra_keys(request, end - block_tokens) is not None
        ):
            return by_vllm(request)
        tokens = token_slice(request._all_token_ids, start, end)
        if start:
            return plain_block_hashes(request.block_hashes[-1], tokens, block_tokens)
        first = kv_cache_utils.hash_block_tokens(hash_function, None, tokens[:block_tokens], extra_keys(request, 0))
        return [first, *plain_block_hashes(first, tokens[block_tokens:], block_tokens)]

    return new_hashes


def look_for_stores_at_chunk_ends(scheduler: Any) -> None:
    """vLLM searches every running request for chunks to store in every step, at about 10 µs a token.

    `scheduler` is the connector's. It is now shown only the requests that have ended or have filled another chunk.
    """
    handler = scheduler._store_handlers[StoreTrigger.ON_COMPUTE]
    build_store_jobs = handler.build_store_jobs
    chunk_tokens = min(group.tokens_per_chunk for group in scheduler.config.kv_group_configs)

    def build_where_due(step: Any, states: Any, sink: Any) -> None:
        offered = handler._next_stored_chunk_idxs
        due = {request_id: states.get(request_id) for request_id in step.finished_req_ids or ()}
        for request_id, new_tokens in step.num_scheduled_tokens.items():
            state = states.get(request_id)
            if request_id not in offered or (
                (state.req.num_computed_tokens + new_tokens) // chunk_tokens > min(offered[request_id])
            ):
                due[request_id] = state
        build_store_jobs(step, due, sink)

    handler.build_store_jobs = build_where_due
