"""A `SchedulerRig` whose steps take the time that a GPU's would, on a clock of its own. Nothing really waits.

This module imports vLLM, so tests get it through the `start_paced` fixture.
"""

import heapq
from collections import deque

from vllm import SamplingParams
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from kvgrid.engine.fair.loop_load import ThreadTimes
from kvgrid.engine.patches.fair_scheduler import session_with_share
from kvgrid.messages import Share
from kvgrid.paced.catalogue import named_pace
from tests.platform.engine.scheduler_rig import ANSWER_TOKEN, BLOCK_TOKENS, SchedulerRig

PACE = named_pace("h200:llama-8b")
_STEPS_IN_FLIGHT = 2


class PacedRig(SchedulerRig):
    """As vLLM's engine core does, it schedules a step while the one before is running."""

    now = 1000.0
    loop_s_per_token = 0.0
    """What the replica's event loop would spend on each token of an answer."""
    loop_s = 0.0

    def sleep(self, seconds):
        self.now += seconds

    def loop_thread_times(self):
        return ThreadTimes(self.loop_s, waiting_s=0.0)

    async def start(self, model, hbm_tokens=100_000, **scheduling):
        self._scheduling = {"max_num_seqs": PACE.max_num_seqs, "async_scheduling": True} | scheduling
        await super().start(model, hbm_blocks=hbm_tokens // BLOCK_TOKENS)
        self._in_flight = deque()
        self._gpu_free_at = 0.0
        self._events = []
        self._on_end = {}
        self.ttft_s = {}
        self.steps = []
        """For each, the tokens by request id."""

    def _start_scheduler(self, config, kv_cache_config):
        config.model_config.max_model_len = PACE.context_tokens
        scheduling = config.scheduler_config
        scheduling.max_num_batched_tokens = scheduling.max_num_scheduled_tokens = PACE.max_num_batched_tokens
        vars(scheduling).update(self._scheduling)
        super()._start_scheduler(config, kv_cache_config)

    def send(self, tenant, prompt_tokens, max_tokens=1, priority=0, at=None, on_end=None):
        """`tenant` is a name or a `Share`, and `priority` is the client's own. No two prompts share a block."""
        share = Share(tenant) if isinstance(tenant, str) else tenant
        number = next(self._request_numbers)
        request = Request(
            f"{share.tenant}-{number}",
            [number] * prompt_tokens,
            SamplingParams(max_tokens=max_tokens),
            pooling_params=None,
            arrival_time=self.now if at is None else at,
            priority=priority,
            block_hasher=self._hasher,
            session_id=session_with_share(share, None) if self.fair_scheduling else None,
        )
        self._on_end[request] = on_end
        heapq.heappush(self._events, (request.arrival_time, number, request))
        return request

    def flood(self, tenant, clients, prompt_tokens, max_tokens=1, priority=0):
        """Each client sends its next request when its last has ended."""

        def send_next():
            self.send(tenant, prompt_tokens, max_tokens, priority, on_end=send_next)

        for _ in range(clients):
            send_next()

    def tokens_of(self, tenant, first_step=0):
        scheduled = (each for step in self.steps[first_step:] for each in step.items())
        return sum(tokens for name, tokens in scheduled if name.startswith(f"{tenant}-"))

    def run_for(self, seconds):
        end = self.now + seconds
        self.run_until(lambda: self.now >= end)

    def run_until(self, condition):
        give_up_at = self.now + 100
        while not condition():
            assert self.now < give_up_at
            while self._events and self._events[0][0] <= self.now:
                self.scheduler.add_request(heapq.heappop(self._events)[-1])
            if self.scheduler.has_requests():
                self._launch()
            elif not self._in_flight:
                self.now = min(self.now + 0.1, self._events[0][0]) if self._events else self.now + 0.1
            if len(self._in_flight) == _STEPS_IN_FLIGHT or (self._in_flight and not self.scheduler.has_requests()):
                self._end_step(*self._in_flight.popleft())

    def _launch(self):
        step = self.scheduler.schedule()
        requests = [self.scheduler.requests[name] for name in step.num_scheduled_tokens]
        seconds = PACE.step_s if requests else 1e-4
        for request, tokens in zip(requests, step.num_scheduled_tokens.values(), strict=True):
            seconds += PACE.request_s(request.num_computed_tokens - tokens, tokens)
        self._gpu_free_at = max(self._gpu_free_at, self.now) + seconds
        sampled = [[] if request.is_prefill_chunk else [ANSWER_TOKEN] for request in requests]
        output = ModelRunnerOutput(req_ids=list(step.num_scheduled_tokens), sampled_token_ids=sampled)
        self._in_flight.append((self._gpu_free_at, step, output, requests))
        self.steps.append(step.num_scheduled_tokens)

    def _end_step(self, ends_at, step, output, requests):
        self.now = max(self.now, ends_at)
        self.loop_s += self.loop_s_per_token * sum(map(len, output.sampled_token_ids))
        self.scheduler.update_from_output(step, output)
        for request in requests:
            if request.num_output_tokens:
                self.ttft_s.setdefault(request, self.now - request.arrival_time)
            if request.is_finished() and (on_end := self._on_end.pop(request, None)):
                on_end()
