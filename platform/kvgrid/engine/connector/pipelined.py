"""vLLM's offloading connector, made to move a prefix through the arena in pieces."""

import copy
import time
from typing import Any

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from kvgrid.engine.connector.load_feeder import LoadFeeder
from kvgrid.engine.connector.manager import ArenaManager
from kvgrid.engine.connector.options import PARAMS_FIELD
from kvgrid.engine.patches.scheduler import look_for_stores_at_chunk_ends, watch_step_results

_LOOKUP_PAUSE_S = 0.1


class PipelinedConnector(OffloadingConnector):
    """Lets a load last many steps, and a store outlast its request. All of this runs in the scheduler's process."""

    def start_pipeline(self, scheduler_class: type) -> None:
        """Call it once, before any request arrives."""
        manager = self._manager
        workers = self.scheduler.config.num_workers
        self._feeder = LoadFeeder(manager.leases.shape, manager.layout.blocks_per_chunk, workers, manager.load_meter)
        self._lacks_blocks = False
        """Whether the request that was last looked up in this step has not been given its blocks."""
        self._behind_a_load: set[str] = set()
        """vLLM defers a request whose hit another is loading, but only after it has looked up every chunk again."""
        self._look_again_at = 0.0
        watch_step_results(scheduler_class)
        look_for_stores_at_chunk_ends(
            self.scheduler, manager.layout.chunk_tokens, manager.is_worth_an_offer, manager.late_stores.take_due
        )

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        if request.request_id in self._behind_a_load:
            return None, False
        loadable, is_async = super().get_num_new_matched_tokens(request, num_computed_tokens)
        if loadable and time.monotonic() < self._manager.loads_paused_until:
            return None, False
        if loadable is None and self._feeder and not self._manager.is_restaging(request.request_id):
            if not self._behind_a_load:
                self._look_again_at = time.monotonic() + _LOOKUP_PAUSE_S
            self._behind_a_load.add(request.request_id)
        self._lacks_blocks = loadable is not None
        return loadable, is_async

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        self._lacks_blocks = False
        if not num_external_tokens:
            self._manager.on_running(request.request_id)

    def has_pending_block_frees(self) -> bool:
        """vLLM asks before it preempts a request."""
        late_stores = self._manager.late_stores
        late_stores.want_blocks(at_once=True)
        return bool(late_stores)

    @property
    def holds_finished_requests(self) -> bool:
        return bool(self._manager.late_stores)

    def want_blocks_soon(self) -> None:
        """For a waiting request that lacks blocks."""
        self._manager.late_stores.want_blocks(at_once=False)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        _, transfer_params = super().request_finished_all_groups(request, block_ids)
        return self._manager.holds_blocks_of(request), transfer_params

    def build_connector_meta(self, step: SchedulerOutput) -> KVConnectorMetadata:
        late_stores = self._manager.late_stores
        with self._manager.lock:
            if late_stores:
                if self._lacks_blocks:
                    self.want_blocks_soon()
                step = copy.copy(step)
                step.finished_req_ids = late_stores.begin_step(step.finished_req_ids)
            self._lacks_blocks = False
            transfers = super().build_connector_meta(step)
            transfers.load_jobs = self._feeder.feed(transfers.load_jobs)
        return transfers

    def translate_reports(self, reports: KVConnectorOutput | None) -> KVConnectorOutput | None:
        """Turns what the workers say of a step's transfers into what the scheduler is to hear."""
        late_stores = self._manager.late_stores
        if not self._feeder and not late_stores:
            return reports
        reports = KVConnectorOutput() if reports is None else copy.copy(reports)
        with self._manager.lock:
            self._feeder.translate(reports)
            reports.finished_sending = late_stores.take_freed()
        if reports.finished_recving or time.monotonic() > self._look_again_at:
            self._behind_a_load.clear()
        return reports

    def annotate_outputs(self, by_client: dict[int, EngineCoreOutputs]) -> None:
        """Adds to each first token what became of its request's restore. `PrefillWatcher` takes that out again."""
        outcomes = self._manager.unreported_outcomes
        if not outcomes:
            return
        for outputs in by_client.values():
            for output in outputs.outputs:
                if output.prefill_stats is not None and output.request_id in outcomes:
                    outcome = outcomes.pop(output.request_id)
                    output.kv_transfer_params = {PARAMS_FIELD: msgspec.msgpack.encode(outcome)}

    @property
    def _manager(self) -> ArenaManager:
        manager: ArenaManager = self.scheduler.manager
        return manager
