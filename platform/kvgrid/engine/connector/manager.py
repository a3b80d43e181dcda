"""The scheduler's half of the connector. Every call is a memory operation; the shard is reached in the background."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

import msgspec
from vllm.v1.kv_offload import base

from kvgrid.engine.connector.hbm import HbmTracker
from kvgrid.engine.connector.options import PARAMS_FIELD, ConnectorOptions, SlotLayout
from kvgrid_cache.client.leases import LeaseTable
from kvgrid_cache.client.params import CacheParams, Places, Shape
from kvgrid_cache.client.request_state import Answer, RequestState
from kvgrid_cache.client.session import Session
from kvgrid_cache.client.write_slots import WriteSlotPool
from kvgrid_cache.types.groups import Groups
from kvgrid_cache.types.keys import chunk_key
from kvgrid_cache.types.rates import Meter

_RESULTS = {
    Answer.HIT: base.LookupResult.HIT,
    Answer.MISS: base.LookupResult.MISS,
    Answer.WAIT: base.LookupResult.RETRY,
}
_NULL_BLOCK = 0
_params_decoder = msgspec.msgpack.Decoder(CacheParams)


@dataclass
class ArenaPlaces(base.LoadStoreSpec):
    places: Places


@dataclass(slots=True)
class _Request:
    state: RequestState
    load_timer: ExitStack = field(default_factory=ExitStack)


class ArenaManager(base.OffloadingManager):
    def __init__(self, options: ConnectorOptions, layout: SlotLayout, groups: Groups) -> None:
        self.layout, self.groups = layout, groups
        self.session = Session(options.address, options.engine)
        self.leases = LeaseTable(
            self.session, Shape(layout.chunk_bytes, layout.chunk_tokens, groups), options.deadline_s
        )
        chunks_per_step = len(groups.needed(0, -(-options.tokens_per_step // layout.chunk_tokens)))
        self.write_slots = WriteSlotPool(self.session, layout.chunk_bytes, chunks_per_step)
        self.hbm = HbmTracker(groups)
        self.load_meter = Meter()
        self.after_next_step: list[Callable[[], None]] = []
        self.after_every_step: Callable[[], None] = lambda: None
        self.open_requests: dict[str, _Request] = {}

    @property
    def lock(self) -> AbstractContextManager[Any]:
        return self.session.lock

    def admit(self, request: Any) -> None:
        """Called ahead of `on_new_request`, which is not shown the request's hashes."""
        encoded = (request.kv_transfer_params or {}).get(PARAMS_FIELD)
        if not isinstance(encoded, bytes):
            return
        cache_params, stride, count = _params_decoder.decode(encoded), self.layout.blocks_per_chunk, self.groups.count
        keys: list[bytes] = []

        def engine_keys() -> list[bytes]:
            new = request.block_hashes[(len(keys) // count + 1) * stride - 1 :: stride]
            keys.extend(chunk_key(cache_params.namespace, last, group) for last in new for group in range(count))
            return keys

        with self.lock:
            state = RequestState(cache_params, engine_keys, self.leases, self.write_slots)
            self.open_requests[request.request_id] = _Request(state)

    def on_new_request(self, req_context: Any) -> Any:
        if request := self.open_requests.get(req_context.req_id):
            req_context.set_state(request)  # completions can arrive after the request has finished
        # Hits are offered for storing too, which shows what the engine holds and mends holes in the cache.
        return base.RequestOffloadingContext(base.OffloadPolicy.REQUEST_LEVEL)

    def lookup(self, key: bytes, req_context: Any) -> Any:
        request = req_context.get_state(_Request)
        if request is None:
            return base.LookupResult.MISS
        limit = self.groups.restorable(req_context.num_tokens, self.layout.chunk_tokens)
        return _RESULTS[request.state.lookup(self._position(key, req_context), limit)]

    def shared_tokens(self, request: Any) -> int:
        if self.groups.is_single or (known := self.open_requests.get(request.request_id)) is None:
            return 0
        limit = self.groups.restorable(request.num_prompt_tokens, self.layout.chunk_tokens)
        return min(known.state.shared_depth, limit) * self.layout.chunk_tokens

    def prepare_load(self, keys: Collection[bytes], req_context: Any) -> ArenaPlaces:
        request: _Request = req_context.get_state(_Request)
        request.load_timer.enter_context(self.load_meter.transfer(len(keys) * self.layout.chunk_bytes))
        return ArenaPlaces(request.state.begin_load([self._position(key, req_context) for key in keys]))

    def complete_load(self, keys: Collection[bytes], req_context: Any) -> None:
        request: _Request = req_context.get_state(_Request)
        request.load_timer.close()
        request.state.end_load()

    def prepare_store(self, keys: Collection[bytes], req_context: Any, *, trigger: Any) -> Any:
        request: _Request | None = req_context.get_state(_Request)
        if request is None:
            return base.PrepareStoreOutput([], base.LoadStoreSpec(), [])
        offered, own_keys = {self._position(key, req_context): key for key in keys}, request.state.keys()
        for position, key in offered.items():
            if position % self.groups.count == self.groups.full_attention_group:
                self.hbm.computed(key, own_keys[position])
        if trigger is base.StoreTrigger.ON_HANDOFF:
            plan = request.state.begin_last_store(list(offered))
        else:
            plan = request.state.begin_store([p for p in offered if self._is_whole(p, req_context)])
        places = Places(self.session.arena.id if self.session.arena else 0, plan.offsets)
        again = list(keys)[list(offered).index(plan.deferred[0]) :] if plan.deferred else []
        return base.PrepareStoreOutput([offered[p] for p in plan.positions], ArenaPlaces(places), [], again)

    def complete_store(self, keys: Collection[bytes], req_context: Any, *, trigger: Any, success: bool = True) -> None:
        own_keys = req_context.get_state(_Request).state.keys()
        self.write_slots.end([own_keys[self._position(key, req_context)] for key in keys], success)

    def on_running(self, request_id: str) -> None:
        with self.lock:
            if request := self.open_requests.get(request_id):
                request.state.running()

    def on_request_finished(self, req_context: Any) -> None:
        if request := self.open_requests.pop(req_context.req_id, None):
            request.state.close()

    def on_schedule_end(self, context: Any) -> None:
        for request_id in context.preempted_req_ids:
            if request := self.open_requests.get(request_id):
                request.state.preempted()
        self.write_slots.rebalance()
        while self.after_next_step:
            self.after_next_step.pop()()
        self.after_every_step()

    def has_pending_work(self) -> bool:
        return bool(self.after_next_step)

    def shutdown(self) -> None:
        self.session.close()

    def _position(self, key: bytes, req_context: Any) -> int:
        depth = req_context.get_offload_key_position(key) // self.layout.chunk_tokens - 1
        return int(depth * self.groups.count + base.get_offload_group_idx(key))

    def _is_whole(self, position: int, req_context: Any) -> bool:
        """vLLM offers a window's chunk with only the blocks that one hit needs. A shorter hit would load the rest."""
        depth, group = divmod(position, self.groups.count)
        if self.groups.windows[group] in (None, 1):  # a window within one chunk serves only the hit that ends with it
            return True
        blocks = req_context._scheduler._req_status[req_context.req_id].group_states[group].block_ids
        return _NULL_BLOCK not in blocks[depth * self.layout.blocks_per_chunk :][: self.layout.blocks_per_chunk]
