"""The scheduler's half of the connector. Every call is a memory operation; the shard is reached in the background."""

import math
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass

import msgspec
from vllm.v1.kv_offload import base
from vllm.v1.request import Request

from kvgrid.engine.connector.hbm import HbmTracker
from kvgrid.engine.connector.late_stores import LateStores
from kvgrid.engine.connector.load_feeder import ArenaPlaces, PlannedLoad
from kvgrid.engine.connector.node_parts import NodeParts, shard_parts
from kvgrid.engine.connector.options import PARAMS_FIELD, ConnectorOptions
from kvgrid.engine.connector.subgroups import Subgroups
from kvgrid.engine.patches.scheduler import block_ids
from kvgrid_cache.client.leases import LeaseTable
from kvgrid_cache.client.params import CacheParams, Places, RestoreOutcome, Shape
from kvgrid_cache.client.request_state import Answer, RequestState
from kvgrid_cache.client.restore_queue import RestoreQueue
from kvgrid_cache.client.session import Session
from kvgrid_cache.client.write_slots import WriteSlotPool
from kvgrid_cache.types.rates import Meter

_LOOKUP_RESULTS = {
    Answer.HIT: base.LookupResult.HIT,
    Answer.MISS: base.LookupResult.MISS,
    Answer.WAIT: base.LookupResult.RETRY,
}
_NULL_BLOCK = 0
_NO_ARENA = 0
_params_decoder = msgspec.msgpack.Decoder(CacheParams)


@dataclass(slots=True)
class _OpenRequest:
    """One of the scheduler's requests that uses the cache. Each parallel sample of a prompt is one."""

    state: RequestState
    request: Request
    has_computed: bool = False


class ArenaManager(base.OffloadingManager):
    """Answers vLLM's offloading scheduler from the shard's plans, and the write slots that this engine holds.

    Only the scheduler's thread calls it. vLLM holds `lock` around the methods that it defines, since the shard link's
    thread changes the same state. `admit`, `on_running` and `holds_blocks_of` take the lock themselves.

    A `key` in this class is vLLM's offload key: a block hash and a KV group. `RequestState` names a chunk by its
    position, and derives kvgrid's own keys. The replica ends a request's first restore, through `Control`.
    """

    def __init__(self, options: ConnectorOptions, node_parts: NodeParts, subgroups: Subgroups) -> None:
        self.node_parts = node_parts
        layout = node_parts.layout
        self.layout = layout
        self.subgroups = subgroups
        groups = subgroups.groups
        self.groups = groups
        parts = shard_parts([options.address, *options.bridges], layout.chunk_bytes, node_parts.sizes)
        self.session = Session(parts, options.engine)
        shape = Shape(layout.chunk_bytes, layout.chunk_tokens, groups)
        self.leases = LeaseTable(self.session, shape, options.deadline_s)
        self.restores = RestoreQueue()
        depths_per_step = math.ceil(options.tokens_per_step / layout.chunk_tokens)
        chunks_per_step = len(groups.needed(0, depths_per_step))
        self.write_slots = WriteSlotPool(self.session, layout.chunk_bytes, chunks_per_step)
        self.late_stores = LateStores()
        self.hbm = HbmTracker(subgroups.kv_groups)
        self.load_meter = Meter()
        self.loads_paused_until = 0.0
        self._after_last_offers: list[tuple[set[str], Callable[[], None]]] = []
        self.after_every_step: Callable[[], None] = lambda: None
        self.open_requests: dict[str, _OpenRequest] = {}
        self.unreported_outcomes: dict[str, RestoreOutcome] = {}
        """By request, until its first token."""

    @property
    def lock(self) -> AbstractContextManager[object]:
        return self.session.lock

    def admit(self, request: Request) -> None:
        """The connector calls it ahead of `on_new_request`, which is not shown the request's hashes."""
        encoded = (request.kv_transfer_params or {}).get(PARAMS_FIELD)
        # vLLM may replace the hashes of a request whose input comes as a stream, and its keys would then be stale.
        if not isinstance(encoded, bytes) or request.resumable:
            return
        cache_params = _params_decoder.decode(encoded)
        hashes_per_depth = self.layout.chunk_tokens // self.layout.block_tokens
        groups = self.groups
        keys: list[bytes] = []

        def engine_keys() -> list[bytes]:
            next_last_block = (groups.depths_in(keys) + 1) * hashes_per_depth - 1
            new_last_blocks = request.block_hashes[next_last_block::hashes_per_depth]
            if new_last_blocks:
                keys.extend(groups.chunk_keys(cache_params.namespace, new_last_blocks))
            return keys

        with self.lock:
            state = RequestState(cache_params, engine_keys, self.leases, self.restores, self.write_slots)
            self.open_requests[request.request_id] = _OpenRequest(state, request)

    def on_new_request(self, req_context: base.ReqContext) -> base.RequestOffloadingContext:
        if request := self.open_requests.get(req_context.req_id):
            req_context.set_state(request)  # completions can arrive after the request has finished
        # Hits are offered for storing too, which shows what the engine holds and fills holes in the cache.
        return base.RequestOffloadingContext(base.OffloadPolicy.REQUEST_LEVEL)

    def lookup(self, key: bytes, req_context: base.ReqContext) -> base.LookupResult:
        request: _OpenRequest | None = req_context.get_state(_OpenRequest)
        if request is None:
            return base.LookupResult.MISS
        position = self._position(key, req_context)
        if position is None or position >= len(request.state.keys()):
            return base.LookupResult.MISS
        limit = self.groups.restorable(req_context.num_tokens, self.layout.chunk_tokens)
        return _LOOKUP_RESULTS[request.state.lookup(position, limit)]

    def shared_tokens(self, request: Request) -> int:
        """How many leading tokens this prompt shares with earlier ones. Always 0 for a model with one plain group."""
        open_request = self.open_requests.get(request.request_id)
        if open_request is None or self.groups.is_single:
            return 0
        limit = self.groups.restorable(request.num_prompt_tokens, self.layout.chunk_tokens)
        return min(open_request.state.shared_depth, limit) * self.layout.chunk_tokens

    def prepare_load(self, keys: Collection[bytes], req_context: base.ReqContext) -> PlannedLoad:
        request: _OpenRequest = req_context.get_state(_OpenRequest)
        positions = list(self._by_position(keys, req_context))
        restore = request.state.begin_load(positions)
        if restore is not None and len(positions) < len(keys):  # vLLM loads only hits, and a hit has a position
            restore.close()
            restore = None
        return PlannedLoad(request.request, positions, restore)

    def complete_load(self, keys: Collection[bytes], req_context: base.ReqContext) -> None:
        request: _OpenRequest = req_context.get_state(_OpenRequest)
        request.state.end_load()

    def prepare_store(
        self, keys: Collection[bytes], req_context: base.ReqContext, *, trigger: base.StoreTrigger
    ) -> base.PrepareStoreOutput:
        request: _OpenRequest | None = req_context.get_state(_OpenRequest)
        if request is None:
            return base.PrepareStoreOutput(keys_to_store=[], store_spec=base.LoadStoreSpec(), evicted_keys=[])
        chunk_keys = request.state.keys()
        # A KV group with small blocks is offered before its depth is full, and so before that depth has keys.
        keyed_tokens = self.groups.depths_in(chunk_keys) * self.layout.chunk_tokens
        early_keys = {key for key in keys if req_context.get_offload_key_position(key) > keyed_tokens}
        offered = self._by_position([key for key in keys if key not in early_keys], req_context)
        self._note_in_hbm(offered, chunk_keys, req_context)

        if trigger is base.StoreTrigger.ON_HANDOFF:
            plan = request.state.stores.begin_last_store(list(offered))
        else:
            whole_chunks = [position for position, key in offered.items() if self._is_whole(key, req_context)]
            plan = request.state.stores.begin_store(whole_chunks)

        keys_to_retry = set() if request.request.is_finished() else early_keys
        if plan.deferred:  # vLLM wants every key from the first deferred one on, even those that need no store
            first_deferred = list(keys).index(offered[plan.deferred[0]])
            keys_to_retry.update(list(keys)[first_deferred:])
        arena = self.session.arena
        return base.PrepareStoreOutput(
            keys_to_store=[offered[position] for position in plan.positions],
            store_spec=ArenaPlaces(Places(arena.id if arena else _NO_ARENA, plan.offsets)),
            evicted_keys=[],
            keys_to_retry=[key for key in keys if key in keys_to_retry],
        )

    def complete_store(
        self, keys: Collection[bytes], req_context: base.ReqContext, *, trigger: base.StoreTrigger, success: bool = True
    ) -> None:
        request: _OpenRequest = req_context.get_state(_OpenRequest)
        chunk_keys = request.state.keys()
        self.write_slots.end([chunk_keys[position] for position in self._by_position(keys, req_context)], success)

    def on_running(self, request_id: str) -> None:
        """The connector calls it when a request gets its blocks and has nothing more to load."""
        with self.lock:
            request = self.open_requests.get(request_id)
            if request is None:
                return
            outcome = request.state.running()
            if outcome is not None and not request.has_computed:  # vLLM counts no hits after a preemption
                self.unreported_outcomes[request_id] = outcome
            request.has_computed = True

    def is_worth_an_offer(self, request_id: str) -> bool:
        request = self.open_requests.get(request_id)
        return request is None or request.state.stores.is_worth_an_offer

    def holds_blocks_of(self, finished: Request) -> bool:
        """Whether a request that has just finished keeps its blocks, until `late_stores` frees them."""
        with self.lock:
            request = self.open_requests.get(finished.request_id)
            has_blocks = request is not None and request.state.is_computing and finished.num_computed_tokens > 0
            if request is None or not has_blocks or not request.state.stores.needs_more_offers:
                return False
            self.late_stores.hold(finished.request_id, request.state.stores)
            return True

    def is_restaging(self, request_id: str) -> bool:
        request = self.open_requests.get(request_id)
        return request is not None and request.state.is_restaging

    def after_last_offers(self, callback: Callable[[], None]) -> None:
        """Calls back, with the lock held, once the requests that have finished by now have no more to offer."""
        self._after_last_offers.append((self.late_stores.request_ids, callback))

    def on_request_finished(self, req_context: base.ReqContext) -> None:
        self.unreported_outcomes.pop(req_context.req_id, None)
        if request := self.open_requests.pop(req_context.req_id, None):
            request.state.close()

    def on_schedule_end(self, context: base.ScheduleEndContext) -> None:
        for request_id in context.preempted_req_ids:
            if request := self.open_requests.get(request_id):
                request.state.preempted()
        self.restores.end_step()
        self.write_slots.rebalance()
        for waiting in list(self._after_last_offers):
            request_ids, callback = waiting
            if request_ids.isdisjoint(self.late_stores.request_ids):
                self._after_last_offers.remove(waiting)
                callback()
        self.after_every_step()

    def has_pending_work(self) -> bool:
        return bool(self._after_last_offers)

    def shutdown(self) -> None:
        self.session.close()

    def _position(self, key: bytes, req_context: base.ReqContext) -> int | None:
        return self.subgroups.position(base.get_offload_group_idx(key), req_context.get_offload_key_position(key))

    def _by_position(self, keys: Collection[bytes], req_context: base.ReqContext) -> dict[int, bytes]:
        """Keeps the order of the keys, and leaves out those that no hit needs."""
        by_position = {}
        for key in keys:
            position = self._position(key, req_context)
            if position is not None:
                by_position[position] = key
        return by_position

    def _note_in_hbm(self, offered: dict[int, bytes], chunk_keys: list[bytes], req_context: base.ReqContext) -> None:
        """The index needs only the group whose keys stand for the prefix in routing."""
        routing_group = self.groups.full_attention_group
        if routing_group is None:
            return
        for position, key in offered.items():
            ends_its_depth = req_context.get_offload_key_position(key) % self.layout.chunk_tokens == 0
            if ends_its_depth and base.get_offload_group_idx(key) == self.subgroups.full_attention_kv_group:
                routing_position = self.groups.position(self.groups.depth_of(position), routing_group)
                self.hbm.computed(key, chunk_keys[routing_position])

    def _is_whole(self, key: bytes, req_context: base.ReqContext) -> bool:
        """vLLM offers a window's chunk with only the blocks that one hit needs. A shorter hit would load the rest."""
        kv_group = base.get_offload_group_idx(key)
        window = self.subgroups.window(kv_group)
        if window is None or window == 1:  # a window within one chunk serves only the hit that ends with it
            return True
        blocks = block_ids(req_context, kv_group)
        chunk_index = self.subgroups.chunk_index(kv_group, req_context.get_offload_key_position(key))
        first_block = chunk_index * self.layout.blocks_per_chunk
        return _NULL_BLOCK not in blocks[first_block : first_block + self.layout.blocks_per_chunk]
