"""Preempts one tenant's running requests for another's waiting ones. vLLM preempts only for a running request."""

import time
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.request_queue import SchedulingPolicy
from vllm.v1.request import Request, RequestStatus

from kvgrid.engine.fair.accounts import Account, Accounts
from kvgrid.engine.fair.holdings import Holding, choose_to_preempt, standing

_MAX_CLAIMS = 16
"""Room is made for at most so many requests in one step."""
_MAX_YIELD_S = 1.0


class Preemption:
    """Acts on a `FairScheduler` just before each step that tenants share."""

    def __init__(self, scheduler: Any, accounts: Accounts, account_of: Mapping[Request, Account]) -> None:
        self._scheduler = scheduler
        self._accounts = accounts
        self._account_of = account_of
        self._pool = scheduler.kv_cache_manager.block_pool
        block_sizes = [group.block_size for group in scheduler.kv_cache_config.kv_cache_groups]
        self._blocks_per_token = sum(1 / size for size in block_sizes)
        tokens = int(self._pool.num_gpu_blocks / self._blocks_per_token) if block_sizes else 1 << 62
        self._capacity = Holding(scheduler.max_num_active_reqs, max(1, tokens))
        self._follows_clients = scheduler.policy == SchedulingPolicy.PRIORITY
        self.is_in_order = False
        """The scheduler sets it to False when `order_running` may have something to change."""

    @staticmethod
    def leading(lane: Iterable[Request], ration: float) -> Iterator[Request]:
        """The first requests of a tenant's lane, as far as its ration reaches."""
        for request in list(islice(lane, _MAX_CLAIMS)):
            yield request
            ration -= request.num_tokens
            if ration <= 0:
                return

    def make_room(self, claims: Iterable[Request]) -> None:
        """Stops at the first request that has to wait, as vLLM does."""
        scheduler = self._scheduler
        if scheduler.pause_state != PauseState.UNPAUSED:
            return
        claimed: dict[Account, Holding] = {}
        blocks = 0
        for sequences, request in enumerate(filter(self._could_begin, islice(claims, _MAX_CLAIMS)), start=1):
            account = self._account_of[request]
            claimed[account] = claimed.get(account, Holding.of(account)).plus(request)
            if not request.num_computed_tokens:  # otherwise it has loaded, and its blocks are among the reserved
                blocks += scheduler._request_remaining_blocks(request)
            has_counted_hits = False
            while not (self._has_sequences(sequences) and self._has_blocks(blocks)):
                loser = choose_to_preempt(account, claimed[account], self._accounts.busy, self._capacity, self._loser)
                if loser is None:
                    return
                if not has_counted_hits:
                    has_counted_hits = True
                    blocks -= self._hits_in_use(request)
                elif self._has_sequences(sequences) and self._will_free_blocks():
                    return
                else:
                    self._preempt(loser, request)

    def order_running(self) -> None:
        """If this step may run out of blocks, puts last the requests that vLLM is then to preempt."""
        scheduler = self._scheduler
        most_new_blocks = len(scheduler.running) + scheduler.max_num_scheduled_tokens * self._blocks_per_token
        if self.is_in_order or self._pool.get_num_free_blocks() > most_new_blocks:
            return
        standings = {account: standing(account, self._capacity) for account in self._accounts.busy}
        scheduler.running.sort(key=lambda request: (standings[self._account_of[request]], self._lateness(request)))
        self.is_in_order = True

    def _could_begin(self, request: Request) -> bool:
        """Whatever the room, vLLM passes over a request whose grammar is compiling, or whose adapter has no place."""
        if request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR:
            outputs = request.structured_output_request
            if outputs is None or outputs.grammar is None:
                return False
        if request.lora_request is None:
            return True
        adapters = {each.lora_request.lora_int_id for each in self._scheduler.running if each.lora_request}
        return request.lora_request.lora_int_id in adapters or len(adapters) < self._scheduler.lora_config.max_loras

    def _has_sequences(self, count: int) -> bool:
        scheduler = self._scheduler
        taken: int = len(scheduler.running) + scheduler.num_waiting_for_streaming_input
        return taken + count <= self._capacity.requests

    def _has_blocks(self, count: int) -> bool:
        """Running requests grow first. Blocks that a step under way still reads are as good as free."""
        scheduler = self._scheduler
        if not self._blocks_per_token:
            return True
        growth = len(scheduler.running) * self._blocks_per_token
        reserved = scheduler._inflight_prefill_reserved_blocks() + scheduler.kv_cache_manager.watermark_blocks
        soon_free = sum(len(blocks) for _, blocks in scheduler.deferred_frees)
        return bool(self._pool.get_num_free_blocks() + soon_free >= count + growth + reserved)

    def _hits_in_use(self, request: Request) -> int:
        """The blocks that a request would share with running ones."""
        manager = self._scheduler.kv_cache_manager
        if request.num_computed_tokens or not manager.prefix_cache_lookup_enabled(request):
            return 0
        by_group, _, _ = manager.coordinator.find_longest_cache_hit(request.block_hashes, request.num_tokens - 1)
        return sum(block.ref_cnt > 0 and not block.is_null for blocks in by_group for block in blocks)

    def _will_free_blocks(self) -> bool:
        """Asking makes the connector give back the blocks of finished requests."""
        connector = self._scheduler.connector
        return connector is not None and bool(connector.has_pending_block_frees())

    def _lateness(self, request: Request) -> tuple[int, float]:
        return request.priority if self._follows_clients else 0, request.arrival_time

    def _loser(self, account: Account) -> Request | None:
        """The request that vLLM would preempt, leaving out those that are about to end."""
        candidates = [request for request in account.running if not self._is_ending(request)]
        return max(candidates, key=self._lateness, default=None)

    def _is_ending(self, request: Request) -> bool:
        is_pooled = request.pooling_params is not None and not request.is_prefill_chunk
        return is_pooled or request.status != RequestStatus.RUNNING or self._scheduler._needs_no_more_steps(request)

    def _preempt(self, loser: Request, claim: Request) -> None:
        scheduler = self._scheduler
        scheduler.running.remove(loser)
        scheduler._preempt_request(loser, time.monotonic(), drop_stale_output=scheduler.requires_kv_delivery)
        self._account_of[loser].yields_to = claim
        self._account_of[loser].yields_until = scheduler.clock() + _MAX_YIELD_S
        self._account_of[claim].yields_to = None  # so that no tenants wait for each other in a circle
