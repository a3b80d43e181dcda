"""One HTTP call's prompts on their way into the engine, and their leases."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import NamedTuple, NotRequired, TypedDict

from msgspec.structs import replace

from kvgrid.engine.cache_client import CacheClient
from kvgrid.engine.token_counts import Account, PromptRecord
from kvgrid.messages import Call, Geometry
from kvgrid_cache.client.params import CacheParams
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.keys import tenant_tag
from kvgrid_cache.types.protocol import Stage, Staged


class EnginePrompt(NamedTuple):
    """One prompt, as vLLM is about to give it to the engine."""

    tokens: int
    max_output_tokens: int
    samples: int
    bypass: str | None
    reads: bool
    derive_keys: Callable[[Geometry], list[bytes]]
    compute_front: Callable[[int, CacheParams], Awaitable[range]] | None
    """Brings so many leading tokens into the engine's own cache, and returns those that it had to compute."""


class CacheReport(TypedDict):
    """The `kvgrid` member of an answer, but for the replica's own identity. docs/api.md describes it."""

    cached: dict[str, int]
    """Prompt tokens by tier."""
    missed: dict[str, int]
    """Prompt tokens by reason."""
    bypass: NotRequired[str]
    shortfall: NotRequired[str]


class Admission:
    def __init__(self, cache: CacheClient, call: Call, bypass: str | None, on_first_token: Callable[[], None]) -> None:
        self._cache, self._on_first_token = cache, on_first_token
        self.tenant, self._stores, self._beam_search = call.tenant, call.stores, call.beam_search
        self._bypass = "kvgrid cannot cache beam search" if call.beam_search else bypass
        self._cost_to_beat = cache.cost_to_beat(call.restore)
        cache.calls += 1
        self._prefetch: tuple[Stage, asyncio.Task[Staged | None]] | None = None
        self._computing_front: list[asyncio.Future[range]] = []
        self._closed = False
        self.prompts: list[PromptRecord] = []

    def prefetch(self, keys: list[bytes], tokens: int, may_split: bool) -> None:
        """Starts on the first prompt, with the gateway's keys, while vLLM is still parsing the request."""
        if self._bypass is None and keys:
            self._prefetch = self._begin_staging(keys, tokens, True, may_split)

    async def admit(self, prompt: EnginePrompt) -> PromptRecord:
        self._bypass = self._bypass or prompt.bypass
        geometry, cache_params, front = self._cache.geometry, None, range(0)
        cacheable = geometry is not None and self._bypass is None
        # Such a request can neither hit nor store, so it need not wait for the shard.
        too_short = geometry is not None and prompt.tokens + prompt.max_output_tokens < geometry.chunk_tokens
        if geometry is not None and cacheable and not too_short:
            request, staging = self._take_prefetch(prompt, geometry) or self._begin_staging(
                prompt.derive_keys(geometry), prompt.tokens, prompt.reads, prompt.compute_front is not None
            )
            try:
                staged = await staging
                if staged is not None and staged.split is not None and prompt.compute_front and not self._closed:
                    staging = asyncio.create_task(self._cache.stage_tail(request, staged))
                    chunks = staged.split.split_point
                    front_params = self._front_params(geometry, request.keys, staged, chunks)
                    computing = prompt.compute_front(chunks * geometry.chunk_tokens, front_params)
                    self._computing_front.append(asyncio.ensure_future(computing))
                    front = await self._computing_front[-1]
                    staged = await staging
            except BaseException:
                self._abandon(staging)
                raise
            cache_params = self._cache_params(geometry, request.keys, staged)
        record = PromptRecord(prompt.tokens, cache_params, prompt.samples, self._on_prefilled, front, prompt.reads)
        record.too_short = cacheable and too_short
        self.prompts.append(record)
        if self._closed:  # nobody is left to read an answer, or to end this lease later
            self._settle(record)
            raise asyncio.CancelledError
        return record

    def accounts(self) -> list[Account]:
        """Of the prompts that have been prefilled."""
        if self._beam_search:  # it sends its prompt again for every beam and step
            return [Account(Counter(), Counter(bypassed=record.tokens)) for record in self.prompts[:1]]
        return [record.account(self._cache.geometry) for record in self.prompts if record.hits is not None]

    def report(self) -> CacheReport:
        accounts = self.accounts()
        cached = {tier.value: sum(account.cached[tier] for account in accounts) for tier in Tier}
        missed = sum((account.missed for account in accounts), Counter[str]())
        shortfall = next(filter(None, (record.shortfall for record in self.prompts)), None)
        report = CacheReport(cached=cached, missed=dict(missed))
        if self._bypass:
            report["bypass"] = self._bypass
        if shortfall:
            report["shortfall"] = shortfall
        return report

    def close(self) -> None:
        self._closed = True
        self._cache.calls -= 1
        for waiting in self._computing_front:
            waiting.cancel()
        self._drop_prefetch()
        for record in self.prompts:
            self._settle(record)

    def _cache_params(self, geometry: Geometry, keys: list[bytes], staged: Staged | None) -> CacheParams:
        return CacheParams(geometry.namespace, tenant_tag(self.tenant), keys, staged, self._cost_to_beat, self._stores)

    def _front_params(self, geometry: Geometry, keys: list[bytes], staged: Staged, chunks: int) -> CacheParams:
        """The front of a split loads nothing, but it stores: a busy engine may evict it before the tail arrives."""
        return self._cache_params(geometry, keys[:chunks], replace(staged, tiers=staged.tiers[:chunks], first=0))

    def _begin_staging(
        self, keys: list[bytes], tokens: int, reads: bool, may_split: bool
    ) -> tuple[Stage, asyncio.Task[Staged | None]]:
        request = self._cache.request(keys, tokens, reads, may_split)
        request = replace(request, prefill=self._cost_to_beat, tenant=tenant_tag(self.tenant))
        return request, asyncio.create_task(self._cache.stage(request))

    def _take_prefetch(
        self, prompt: EnginePrompt, geometry: Geometry
    ) -> tuple[Stage, asyncio.Task[Staged | None]] | None:
        """None if there is none that suits the prompt as vLLM has made it."""
        if self._prefetch is not None and prompt.reads:
            request, limit = self._prefetch[0], geometry.groups.restorable(prompt.tokens, geometry.chunk_tokens)
            chunks = len(request.keys) // geometry.groups.count
            if (chunks, request.limit) == (prompt.tokens // geometry.chunk_tokens, limit):
                taken, self._prefetch = self._prefetch, None
                return taken
        self._drop_prefetch()
        return None

    def _on_prefilled(self, record: PromptRecord) -> None:
        if not record.samples:
            self._settle(record)
        self._on_first_token()

    def _settle(self, record: PromptRecord) -> None:
        if record.cache_params is not None and not record.settled:
            record.settled = True
            self._cache.release(record.cache_params.staged, reached_engine=True)

    def _drop_prefetch(self) -> None:
        if self._prefetch is not None:
            self._abandon(self._prefetch[1])
            self._prefetch = None

    def _abandon(self, staging: asyncio.Task[Staged | None]) -> None:
        def release(_: object) -> None:
            if not staging.cancelled():
                self._cache.release(staging.result(), reached_engine=False)

        staging.cancel()
        staging.add_done_callback(release)


current_admission: ContextVar[Admission | None] = ContextVar("kvgrid_admission", default=None)
