"""One HTTP call's prompts on their way into the engine, and their leases."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple, NotRequired, TypedDict

from msgspec.structs import replace

from kvgrid.engine.cache_client import CacheClient
from kvgrid.engine.prompts import AdmittedPrompt, ComputeFront, IncomingPrompt
from kvgrid.engine.token_counts import BYPASSED, TokenCounts, count_tokens, shortfall
from kvgrid.messages import Call, Geometry, share_of
from kvgrid_cache.client.params import CacheParams
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.keys import tenant_tag
from kvgrid_cache.types.protocol import Stage, Staged


class CacheReport(TypedDict):
    """The `kvgrid` member of an answer, but for the replica's own identity. docs/api.md describes it."""

    cached: dict[str, int]
    """Prompt tokens by tier."""
    missed: dict[str, int]
    """Prompt tokens by reason."""
    bypass: NotRequired[str]
    shortfall: NotRequired[str]


class _Staging(NamedTuple):
    """A request to the shard, and the task that waits for its answer."""

    request: Stage
    task: asyncio.Task[Staged | None]


class _Restore(NamedTuple):
    """What a prompt takes into the engine once the shard has answered."""

    cache_params: CacheParams | None = None
    front: range = range(0)
    """The tokens that a split computed ahead."""


class Admission:
    """Has the shard plan the restore of each prompt of one HTTP call before the engine sees it, and ends the restores.

    The replica makes one for each call, and must `close` it exactly once. `CachedLLM` finds it in `current_admission`,
    and calls `admit` for each prompt. Everything runs on the replica's event loop.

    Each restore is ended once: when all samples of its prompt have a first token, when the call ends, or when its
    prompt is cancelled before it enters the engine. By the first token, the engine has long released its leases.
    """

    def __init__(self, cache: CacheClient, call: Call, bypass: str | None, on_first_token: Callable[[], None]) -> None:
        """`bypass` is why the whole engine bypasses the cache. `on_first_token` is called once for each sample."""
        self.tenant = call.tenant
        self.share = share_of(call)
        self.stores = call.stores
        self.prompts: list[AdmittedPrompt] = []
        self._cache = cache
        self._on_first_token = on_first_token
        self._beam_search = call.beam_search
        self._bypass = "kvgrid cannot cache beam search" if call.beam_search else bypass
        self._cost_to_beat = cache.cost_to_beat(call.restore)
        self._prefetch: _Staging | None = None
        self._routing_keys: list[bytes] = []
        self._front_tasks: list[asyncio.Future[range]] = []
        self._closed = False
        cache.open_calls += 1

    def prefetch(self, keys: list[bytes], tokens: int, may_split: bool) -> None:
        """Starts to stage the first prompt, with the gateway's keys, while vLLM is still parsing the request."""
        if self._bypass is None and keys:
            self._prefetch = self._begin_staging(keys, tokens, may_hit=True, may_split=may_split)

    def publish_when_prefilled(self, routing_keys: list[bytes]) -> None:
        """For an engine with no geometry: the index gets these keys of the gateway's at the first token."""
        self._routing_keys = routing_keys

    async def admit(self, prompt: IncomingPrompt) -> AdmittedPrompt:
        """Waits for the shard's plan, and for the front of a split. Raises CancelledError if the call has ended."""
        self._bypass = self._bypass or prompt.bypass
        geometry = self._cache.geometry
        restore = _Restore()
        too_short = False
        if geometry is not None and self._bypass is None:
            # Such a request can neither hit nor store, so it need not wait for the shard.
            too_short = not geometry.keyed_depths(prompt.tokens + prompt.max_output_tokens)
            if not too_short:
                restore = await self._restore(prompt, geometry)
        admitted = AdmittedPrompt(
            tokens=prompt.tokens,
            cache_params=restore.cache_params,
            samples_waiting=prompt.samples,
            on_prefilled=self._on_prefilled,
            front=restore.front,
            may_hit=prompt.may_hit,
            too_short=too_short,
        )
        self.prompts.append(admitted)
        if self._closed:  # nobody is left to read an answer, or to end this lease later
            self._release(admitted)
            raise asyncio.CancelledError
        return admitted

    def token_counts(self) -> list[TokenCounts]:
        """One for each prompt that has been prefilled."""
        if self._beam_search:  # it sends its prompt again for every beam and step
            return [TokenCounts(Counter(), Counter({BYPASSED: prompt.tokens})) for prompt in self.prompts[:1]]
        return [count_tokens(prompt, self._cache.geometry) for prompt in self.prompts if prompt.hits is not None]

    def report(self) -> CacheReport:
        cached: Counter[str] = Counter()
        missed: Counter[str] = Counter()
        for counts in self.token_counts():
            cached += counts.cached
            missed += counts.missed
        report = CacheReport(cached={tier.value: cached[tier] for tier in Tier}, missed=dict(missed))
        if self._bypass:
            report["bypass"] = self._bypass
        for prompt in self.prompts:
            if reason := shortfall(prompt):
                report["shortfall"] = reason
                break
        return report

    def close(self) -> None:
        """Stops the work that no answer needs any more, and releases the leases that are still held."""
        self._closed = True
        self._cache.open_calls -= 1
        for task in self._front_tasks:
            task.cancel()
        self._drop_prefetch()
        for prompt in self.prompts:
            self._release(prompt)

    async def _restore(self, prompt: IncomingPrompt, geometry: Geometry) -> _Restore:
        staging = self._take_prefetch(prompt, geometry)
        if staging is None:
            keys = prompt.derive_keys(geometry)
            may_split = prompt.compute_front is not None
            staging = self._begin_staging(keys, prompt.tokens, may_hit=prompt.may_hit, may_split=may_split)
        try:
            staged = await staging.task
        except BaseException:
            self._abandon(staging.task)
            raise
        if staged is not None and staged.split is not None and prompt.compute_front and not self._closed:
            return await self._split_restore(staging.request, staged, prompt.compute_front, geometry)
        return _Restore(self._cache_params(geometry, staging.request.keys, staged))

    async def _split_restore(
        self, request: Stage, advice: Staged, compute_front: ComputeFront, geometry: Geometry
    ) -> _Restore:
        """Computes the front of the prefix while the shard reads its tail. The shard's `advice` holds no slots."""
        assert advice.split is not None
        front_chunks = advice.split.split_point
        front_tokens = front_chunks * geometry.chunk_tokens
        tail_task = asyncio.create_task(self._cache.stage_tail(request, advice))
        try:
            # The front loads nothing, but it stores: a busy engine may evict it before the tail arrives.
            front_staged = replace(advice, tiers=advice.tiers[:front_chunks], first=0)
            front_params = self._cache_params(geometry, request.keys[:front_chunks], front_staged)
            # Without the tokens that its last hash covers, the front's last block could not be found again.
            front_task = asyncio.ensure_future(compute_front(front_tokens + geometry.lookahead_tokens, front_params))
            self._front_tasks.append(front_task)
            computed = await front_task
            tail = await tail_task
        except BaseException:
            self._abandon(tail_task)
            raise
        return _Restore(self._cache_params(geometry, request.keys, tail), range(computed.start, front_tokens))

    def _cache_params(self, geometry: Geometry, keys: list[bytes], staged: Staged | None) -> CacheParams:
        return CacheParams(
            namespace=geometry.namespace,
            tenant=tenant_tag(self.tenant),
            keys=keys,
            staged=staged,
            prefill=self._cost_to_beat,
            stores=self.stores,
        )

    def _begin_staging(self, keys: list[bytes], tokens: int, *, may_hit: bool, may_split: bool) -> _Staging:
        request = self._cache.request(keys, tokens, may_hit=may_hit, may_split=may_split)
        request = replace(request, prefill=self._cost_to_beat, tenant=tenant_tag(self.tenant))
        return _Staging(request, asyncio.create_task(self._cache.stage(request)))

    def _take_prefetch(self, prompt: IncomingPrompt, geometry: Geometry) -> _Staging | None:
        """Returns the prefetch if it suits the prompt as vLLM has made it, and drops it otherwise."""
        prefetch = self._prefetch
        if prefetch is not None and prompt.may_hit and _has_same_length(prefetch.request, prompt, geometry):
            self._prefetch = None
            return prefetch
        self._drop_prefetch()
        return None

    def _drop_prefetch(self) -> None:
        if self._prefetch is not None:
            self._abandon(self._prefetch.task)
            self._prefetch = None

    def _abandon(self, staging_task: asyncio.Task[Staged | None]) -> None:
        """Gives up a lease that the engine never saw. If the task is cancelled in time, the link releases the lease."""

        def release_if_staged(_: object) -> None:
            if not staging_task.cancelled() and staging_task.exception() is None:
                self._cache.release(staging_task.result(), reached_engine=False)

        staging_task.cancel()
        staging_task.add_done_callback(release_if_staged)

    def _on_prefilled(self, prompt: AdmittedPrompt) -> None:
        if not prompt.samples_waiting:
            self._release(prompt)
        if self._routing_keys:
            self._cache.assume_held(self._routing_keys)
            self._routing_keys = []
        self._on_first_token()

    def _release(self, prompt: AdmittedPrompt) -> None:
        if prompt.cache_params is not None and not prompt.is_released:
            prompt.is_released = True
            waited_s = prompt.outcome.waited_s if prompt.outcome else 0.0
            self._cache.release(prompt.staged, reached_engine=True, load_waited_s=waited_s)


def _has_same_length(request: Stage, prompt: IncomingPrompt, geometry: Geometry) -> bool:
    """The keys themselves need no check here, since the engine trusts a slot only under a key that it derived."""
    depths = geometry.keyed_depths(prompt.tokens)
    limit = geometry.restorable_depths(prompt.tokens)
    return geometry.groups.depths_in(request.keys) == depths and request.limit == limit


current_admission: ContextVar[Admission | None] = ContextVar("kvgrid_admission", default=None)
"""The admission of the HTTP call that this task serves. vLLM's own code lies between the replica and `CachedLLM`."""
