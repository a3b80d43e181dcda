"""Hooks into the engine core, its block pool and its offloading scheduler. All run on the scheduler's thread."""

import copy
import logging
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler import OffloadingConnectorScheduler
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.store_triggers import on_compute
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_offload.base import ReqContext, StoreTrigger
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus


def add_utility_call(name: str, dispatch: Callable[[str, list[object]], object]) -> None:
    """vLLM looks utility calls up as methods of EngineCore, and has no hook for adding one."""

    def utility_call(core: EngineCore, method: str, arguments: list[object]) -> object:
        return dispatch(method, arguments)

    setattr(EngineCore, name, utility_call)


def watch_step_results(scheduler_class: Any) -> None:
    """Has the connector translate the workers' reports before the scheduler reads them, and annotate its outputs.

    vLLM shows a connector the reports only after it has acted on their failures, and lets it add to an output only at
    the request's end.
    """
    update_from_output = scheduler_class.update_from_output
    if hasattr(update_from_output, "shows_connector"):
        return

    def translate_and_update(scheduler: Any, step: SchedulerOutput, output: ModelRunnerOutput) -> object:
        connector = scheduler.get_kv_connector()
        if not hasattr(connector, "translate_reports"):
            return update_from_output(scheduler, step, output)
        if connector.holds_finished_requests and _loaded_request_lacks_blocks(scheduler):
            connector.want_blocks_soon()
        reports = connector.translate_reports(output.kv_connector_output)
        if reports is not output.kv_connector_output:
            output = copy.copy(output)  # all empty steps may share one
            output.kv_connector_output = reports
        outputs = update_from_output(scheduler, step, output)
        connector.annotate_outputs(outputs)
        return outputs

    vars(translate_and_update)["shows_connector"] = True
    scheduler_class.update_from_output = translate_and_update


def _loaded_request_lacks_blocks(scheduler: Any) -> bool:
    """vLLM looks a request up only before its load, so a connector cannot see that it waits for blocks afterwards."""
    manager = scheduler.kv_cache_manager
    free_blocks = manager.block_pool.get_num_free_blocks() - manager.watermark_blocks
    loaded = (each for each in scheduler.kv_holding_waiting if each.status != RequestStatus.WAITING_FOR_REMOTE_KVS)
    return any(scheduler._request_remaining_blocks(request) > free_blocks for request in loaded)


def count_as_loaded(request: Request, end_token: int) -> None:
    """When a load ends early, vLLM computes the rest but still counts the whole load as a hit."""
    stats = request.prefill_stats
    if stats is not None and not request.num_preemptions:
        in_hbm = stats.num_local_cached_tokens
        stats.set(stats.num_prompt_tokens, in_hbm, num_external_cached_tokens=end_token - in_hbm)


def watch_evictions(pool: BlockPool, on_evicted: Callable[[list[bytes]], None]) -> None:
    """Calls `on_evicted` with the hashes of evicted blocks, each with its KV group's number at its end.

    vLLM's public events would copy every token, and can be dropped.
    """
    emit_events = pool._emit_block_removed_events

    def emit_and_report(blocks: list[bytes]) -> None:
        emit_events(blocks)
        on_evicted(blocks)

    pool._emit_block_removed_events = emit_and_report


def block_ids(req_context: ReqContext, group: int) -> list[int]:
    """A request's blocks in one KV group. vLLM shows an offloading manager only keys, which hide a missing block."""
    request_state = req_context._scheduler._req_status[req_context.req_id]
    ids: list[int] = request_state.group_states[group].block_ids
    return ids


def store_windows_at_chunk_ends(scheduler: OffloadingConnectorScheduler, chunk_tokens: int) -> None:
    """Tells vLLM that hits end only at multiples of `chunk_tokens`. Call it before any request arrives.

    vLLM offers the windows that end where a chunk of its full-attention group does. If that group has smaller blocks
    than another, those are not the windows that a hit needs.
    """
    scheduler.config = scheduler.config._replace(alignment_tokens=chunk_tokens)
    for handler in scheduler._store_handlers.values():
        handler._config = scheduler.config


def look_for_stores_at_chunk_ends(
    scheduler: OffloadingConnectorScheduler,
    chunk_tokens: int,
    is_worth_an_offer: Callable[[str], bool],
    finished_and_due: Callable[[], Collection[str]],
) -> None:
    """Limits vLLM's search for chunks to store to the requests that have ended or have filled another chunk.

    vLLM searches every running request in every step, at about 10 µs a token. Draft tokens can make a request due
    early. vLLM then offers nothing, since they have no hashes, and the request stays due.

    The search also covers `finished_and_due`: requests that ended in an earlier step, and still hold their blocks.
    """
    handler = scheduler._store_handlers[StoreTrigger.ON_COMPUTE]
    build_store_jobs = handler.build_store_jobs
    tokens_by_group = [group.tokens_per_chunk for group in scheduler.config.kv_group_configs]
    late: list[str] = []

    def build_where_due(step: SchedulerOutput, states: Mapping[str, Any], sink: object) -> None:
        next_chunks = handler._next_stored_chunk_idxs  # by request, the next chunk to offer in each KV group
        late[:] = finished_and_due()
        if late:
            step = copy.copy(step)
            step.finished_req_ids = {*step.finished_req_ids, *late}
        due = {request_id: states.get(request_id) for request_id in step.finished_req_ids or ()}
        for request_id, new_tokens in step.num_scheduled_tokens.items():
            if request_id not in next_chunks:
                due[request_id] = states.get(request_id)
                continue
            state = states[request_id]
            full_chunks = (state.req.num_computed_tokens + new_tokens) // chunk_tokens
            offered_tokens = min(map(operator.mul, next_chunks[request_id], tokens_by_group))
            if full_chunks * chunk_tokens > offered_tokens and is_worth_an_offer(request_id):
                due[request_id] = state
        build_store_jobs(step, due, sink)

    def is_about_another_request(record: logging.LogRecord) -> bool:
        """vLLM warns that a finished request's deferred chunks are lost, but these are offered again."""
        return not any(record.args == (request_id,) for request_id in late)

    on_compute.logger.addFilter(is_about_another_request)
    handler.build_store_jobs = build_where_due
