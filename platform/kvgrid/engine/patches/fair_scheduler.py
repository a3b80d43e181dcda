"""vLLM's scheduler, made to share an engine between tenants. `engine/fair/` decides, and this module hooks it in.

vLLM's priority policy orders only the waiting requests. It neither preempts for one, nor lets one pass a prompt that
has begun, and `long_prefill_token_threshold` would shorten every tenant's chunks. So this is a `scheduler_cls`. vLLM's
own `schedule` still makes every step, within all of the operator's limits.
"""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec
from vllm.config import VllmConfig
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import SchedulingPolicy, create_request_queue
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from kvgrid.config.settings import ModelSettings
from kvgrid.engine.fair.accounts import Account, Accounts
from kvgrid.engine.fair.costs import Costs
from kvgrid.engine.fair.loop_load import LoopLoad, loop_thread_times
from kvgrid.engine.fair.rations import Rations
from kvgrid.engine.fair.tenant_queue import TenantQueue
from kvgrid.engine.patches.preemption import Preemption
from kvgrid.messages import Share
from kvgrid.paced.pace import read_pace

_MIN_CHUNK_TOKENS = 16
_MAX_THROTTLED_LOADS = 4
"""A request that is loading holds its blocks, and cannot be preempted."""
_REST_S = 0.004
"""vLLM would try an empty step every millisecond, and so use the CPU that a resting flood is to leave free."""
_session_decoder = msgspec.json.Decoder(tuple[Share, str | None])
logger = logging.getLogger("vllm.kvgrid")


def session_with_share(share: Share, session_id: str | None) -> str:
    """`session_id` reaches the scheduler with every kind of request. The scheduler puts the client's own back."""
    return msgspec.json.encode((share, session_id)).decode()


class FairScheduler(Scheduler):
    """While one tenant is alone, its steps are vLLM's. With several, each gets a ration of every step."""

    clock = staticmethod(time.monotonic)
    sleep = staticmethod(time.sleep)
    need_mamba_block_aligned_split: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        model = self.vllm_config.model_config
        pace = read_pace(model.model)
        self._costs = Costs.of(pace.hidden_size if pace else model.get_hidden_size() or 1, model.is_moe)
        self._aligns_chunks = self.need_mamba_block_aligned_split
        state_tokens = self.cache_config.block_size if self._aligns_chunks else 0
        self._min_chunk = max(_MIN_CHUNK_TOKENS, 2 * self.num_prefill_lookahead, state_tokens)
        self._accounts = Accounts(self._costs, self.max_num_scheduled_tokens, self.clock)
        self._rations = Rations(self._accounts, self._costs, self._min_chunk)
        self._loop_load = LoopLoad(loop_thread_times, self.clock)
        self._account_of: dict[Request, Account] = {}
        self._preemption = Preemption(self, self._accounts, self._account_of)
        self._chunk_starts: dict[Request, int] | None = None
        """Where each prompt's chunk begins, while a step is rationed."""

        self._operators_policy = SchedulingPolicy(self.scheduler_config.policy)
        new_lane = partial(create_request_queue, self._operators_policy, self.queued_workload_tally)
        self.waiting = TenantQueue(self._account_of, new_lane, is_backlog=True)
        self.async_kv_waiting = TenantQueue(self._account_of, new_lane, is_backlog=True)
        self.kv_holding_waiting = TenantQueue(self._account_of, new_lane, is_backlog=False)

    def add_request(self, request: Request) -> None:
        try:
            share, request.session_id = _session_decoder.decode(request.session_id or "")
        except msgspec.DecodeError:
            share = Share(tenant="")
        if request.request_id not in self.requests:
            account = self._accounts.open(share)
            account.is_stuck = account.is_stuck and account.queued_tokens > 0
            self._account_of[request] = account
        super().add_request(request)

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        if len(self._accounts) > 1:
            step = self._schedule_shared(throttle_prefills)
        else:
            step = super().schedule(throttle_prefills)
            for account in self._accounts.busy:
                self._accounts.charge(account, step.total_num_scheduled_tokens)
        for new in step.scheduled_new_reqs:
            request = self.requests[new.req_id]
            account = self._account_of[request]
            account.running[request] = None
            account.running_tokens += request.num_tokens
            self._preemption.is_in_order = False
        return step

    def _schedule_shared(self, throttle_prefills: bool) -> SchedulerOutput:
        if self._accounts.begin_step():
            self._preemption.is_in_order = False
        ranked: list[Account] = []
        hopeful: list[Account] = []
        if self._needs_rations():
            ranked = self._accounts.ranked(self._accounts.busy)
            ranked.sort(key=lambda account: account.is_throttled)
            prompt_tokens = self._prompt_tokens()
            decoding = (len(self.running) - len(self._inflight_prefills)) * (1 + self.num_spec_tokens)
            budget = self.max_num_scheduled_tokens - decoding
            self._rations.divide(ranked, prompt_tokens, budget, floods_rest=self._rest_if_overloaded(ranked))
            hopeful = [account for account in prompt_tokens if _has_ration(account)]
        self._preemption.make_room(self._claims(ranked))
        self._preemption.order_running()

        chunk_starts: dict[Request, int] = {}
        with self._rationing(ranked, chunk_starts):
            step = super().schedule(throttle_prefills)
        if not throttle_prefills:
            for account in hopeful:
                account.is_stuck = True
        self._charge_prompts(step, chunk_starts)
        return step

    def _rest_if_overloaded(self, ranked: list[Account]) -> bool:
        """Returns whether the throttled tenants sit this step out. If the step would be empty, it first sleeps."""
        throttled = [account.is_throttled for account in ranked]
        if not any(throttled) or not self._loop_load.flood_must_rest():
            return False
        if all(throttled) and self.parallel_config.data_parallel_size == 1:  # other ranks would wait for this one
            self.sleep(_REST_S)
        return True

    @contextmanager
    def _rationing(self, ranked: list[Account], chunk_starts: dict[Request, int]) -> Iterator[None]:
        """Meanwhile, vLLM sees only the requests that may begin, and asks for the length of each chunk."""
        self.waiting.offer(ranked, self._may_begin)
        self.async_kv_waiting.offer(ranked, self._may_begin)
        self.kv_holding_waiting.offer(ranked, _has_ration)
        if ranked:
            self._chunk_starts = chunk_starts
            self.need_mamba_block_aligned_split = True
        self.policy = SchedulingPolicy.FCFS  # it preempts from the end of `running`, and not by a client's priority
        try:
            yield
        finally:
            self.policy = self._operators_policy
            self.need_mamba_block_aligned_split = self._aligns_chunks
            self._chunk_starts = None
            for queue in (self.waiting, self.async_kv_waiting, self.kv_holding_waiting):
                queue.withdraw()

    def _charge_prompts(self, step: SchedulerOutput, chunk_starts: dict[Request, int]) -> None:
        for request, start in chunk_starts.items():
            if tokens := step.num_scheduled_tokens.get(request.request_id):
                account = self._account_of[request]
                account.is_stuck = False
                self._accounts.charge(account, self._costs.prefill(start, tokens))
                if request not in account.running:
                    account.note_prefill(self._costs.prefill(start, request.num_tokens - start))

    def _needs_rations(self) -> bool:
        """A step that only decodes has room for all, unless a tenant is throttled."""
        has_prompts = self._inflight_prefills or len(self._account_of) > len(self.running)
        return bool(has_prompts) or any(account.is_throttled for account in self._accounts.busy)

    def _prompt_tokens(self) -> Counter[Account]:
        """How many tokens of prompts each tenant has to compute. Some of the queued ones may be cached."""
        tokens: Counter[Account] = Counter()
        for request in self._inflight_prefills:
            tokens[self._account_of[request]] += request.num_tokens - request.num_computed_tokens
        for account in self._accounts.busy:
            if account.queued_tokens and self._is_let_in(account):
                tokens[account] += account.queued_tokens
            for request in self._loaded(account):
                tokens[account] += max(1, request.num_tokens - request.num_computed_tokens)
        return tokens

    def _loaded(self, account: Account) -> list[Request]:
        """The tenant's waiting requests that hold blocks, and whose loads have ended."""
        return [
            request
            for request in self.kv_holding_waiting.lanes.get(account, ())
            if request.status != RequestStatus.WAITING_FOR_REMOTE_KVS
            or request.request_id in self.finished_recving_kv_req_ids
        ]

    def _claims(self, ranked: list[Account]) -> Iterator[Request]:
        """The requests that could begin in this step if there were room, in their tenants' order."""
        for account in ranked:
            if _has_ration(account):
                yield from self._loaded(account)
            for queue in (self.waiting, self.async_kv_waiting):
                if account in queue.lanes and self._may_begin(account):
                    yield from self._preemption.leading(queue.lanes[account], account.ration)

    def _may_begin(self, account: Account) -> bool:
        return _has_ration(account) and self._is_let_in(account)

    def _is_let_in(self, account: Account) -> bool:
        claim = account.yields_to
        is_waiting = claim is not None and claim.status != RequestStatus.RUNNING and not claim.is_finished()
        if is_waiting and self.clock() < account.yields_until:
            return False
        account.yields_to = None
        return not account.is_throttled or len(self.kv_holding_waiting.lanes.get(account, ())) < _MAX_THROTTLED_LOADS

    def _mamba_block_aligned_split(self, request: Request, tokens: int, in_hbm: int = 0, to_load: int = 0) -> int:
        """This is the one place where vLLM lets each request's chunk be shortened before it acts on its length."""
        if self._chunk_starts is not None:
            account = self._account_of[request]
            if request.is_prefill_chunk or request.status != RequestStatus.RUNNING:
                start = request.num_computed_tokens + in_hbm + to_load
                self._chunk_starts[request] = start
                tokens = self._rations.chunk(account, start, tokens, self._is_divisible(request, start))
            elif account.is_throttled and request not in self._rations.due:
                return 0
        if tokens and self._aligns_chunks:
            tokens = super()._mamba_block_aligned_split(request, tokens, in_hbm, to_load)
        return tokens

    def _is_divisible(self, request: Request, start: int) -> bool:
        """vLLM pads a last token with drafts, and they must stay together."""
        config = self.scheduler_config
        has_whole_media = request.has_encoder_inputs and config.disable_chunked_mm_input
        return bool(config.enable_chunked_prefill) and not has_whole_media and request.num_tokens - start > 1

    def _update_from_kv_xfer_finished(self, output: KVConnectorOutput) -> None:
        super()._update_from_kv_xfer_finished(output)
        for request in map(self.requests.get, output.finished_recving or ()):
            if request in self._account_of:
                self._account_of[request].is_stuck = False

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        _stop_running(self._account_of[request], request)
        super()._preempt_request(request, *args, **kwargs)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        account = self._account_of[request]
        _stop_running(account, request)
        self._accounts.close(account)
        del self._account_of[request]
        return super()._free_request(request, *args, **kwargs)


class FairAsyncScheduler(FairScheduler, AsyncScheduler):
    """The same, for asynchronous scheduling."""


def _has_ration(account: Account) -> bool:
    return account.ration > 0


def _stop_running(account: Account, request: Request) -> None:
    if request in account.running:
        del account.running[request]
        account.running_tokens = max(0, account.running_tokens - request.num_tokens)


def scheduler_class(config: VllmConfig, model: ModelSettings) -> Any:
    """The value for `scheduler_cls`. A class that the operator or the model has chosen stays."""
    scheduling = config.scheduler_config
    if not model.fair_scheduling:
        return scheduling.scheduler_cls
    if scheduling.scheduler_cls is not None:
        logger.warning(
            "%s has its own scheduler, %s, so tenants' priorities and shares do not count inside its engine",
            model.names[0],
            scheduling.scheduler_cls,
        )
        return scheduling.scheduler_cls
    return FairAsyncScheduler if scheduling.async_scheduling else FairScheduler


def is_fair(config: VllmConfig) -> bool:
    return config.scheduler_config.scheduler_cls in (FairScheduler, FairAsyncScheduler)


def _is_about_another_class(record: logging.LogRecord) -> bool:
    """vLLM warns that a custom scheduler may turn asynchronous scheduling off, which these do not."""
    return record.args not in ((FairScheduler,), (FairAsyncScheduler,))


# The engine's process imports this module when it receives its config, and so gets the filter in time.
logging.getLogger("vllm.config.scheduler").addFilter(_is_about_another_class)
