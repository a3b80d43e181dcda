"""One HTTP call's prompts on their way into the engine: their leases, and where their cached tokens lay."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvgrid.messages import Call, Geometry
from kvgrid.replica.cache_client import CacheClient
from kvgrid_cache.chunk import Tier
from kvgrid_cache.engine_side.ticket import Ticket
from kvgrid_cache.keys import tenant_tag
from kvgrid_cache.protocol import Staged


class Prompt(NamedTuple):
    tokens: int
    samples: int
    bypass: str | None
    reads: bool
    derive_keys: Callable[[Geometry], list[bytes]]
    compute_front: Callable[[int], Awaitable[range]]
    """Brings so many leading tokens into the engine's own cache, and returns those that it had to compute."""


@dataclass(slots=True, eq=False)
class PromptRecord:
    ticket: Ticket | None
    samples: int
    on_prefilled: Callable[["PromptRecord"], None]
    front: range = range(0)
    """The tokens that a split computed ahead. The engine then finds them in HBM, but they are no hits."""
    submitted_at: float = field(default_factory=time.monotonic)
    request_ids: list[str] = field(default_factory=list)
    hits: tuple[int, int] | None = None
    """Tokens found in HBM, and tokens loaded after them."""
    settled: bool = False

    def front_within(self, hbm_tokens: int) -> int:
        return len(range(self.front.start, min(self.front.stop, hbm_tokens)))

    def prefilled(self, hbm_tokens: int, loaded_tokens: int) -> None:
        # Of parallel samples, the one that found least shows what was there before this request.
        self.hits = min(
            self.hits or (hbm_tokens, loaded_tokens), (hbm_tokens, loaded_tokens), key=lambda hit: (sum(hit), hit)
        )
        self.samples -= 1
        if not self.samples:
            self.on_prefilled(self)


class Admission:
    def __init__(self, cache: CacheClient, call: Call, bypass: str | None, on_first_token: Callable[[], None]) -> None:
        self._cache, self._on_first_token = cache, on_first_token
        self.tenant, self._bypass = call.tenant, bypass or call.bypass
        self._counted = self._bypass is None or cache.geometry is None
        self._cost_to_beat = cache.cost_to_beat(call.restore)
        cache.calls += 1
        self._prefetch: tuple[list[bytes], asyncio.Task[Staged | None]] | None = None
        self._computing_front: list[asyncio.Future[range]] = []
        self._closed = False
        self.prompts: list[PromptRecord] = []

    def prefetch(self, keys: list[bytes]) -> None:
        """Starts on the first prompt, with the gateway's keys, while vLLM is still parsing the request."""
        if self._bypass is None:
            self._prefetch = keys, asyncio.create_task(self._cache.stage(keys, self._cost_to_beat))

    async def admit(self, prompt: Prompt) -> PromptRecord:
        self._bypass = self._bypass or prompt.bypass
        geometry, ticket, front = self._cache.geometry, None, range(0)
        if geometry is not None and self._bypass is None:
            if self._prefetch and prompt.reads and len(self._prefetch[0]) == prompt.tokens // geometry.chunk_tokens:
                (keys, staging), self._prefetch = self._prefetch, None
            else:
                self._drop_prefetch()
                keys = prompt.derive_keys(geometry)
                staging = asyncio.create_task(self._cache.stage(keys, self._cost_to_beat, prompt.reads))
            try:
                staged = await staging
                if staged is not None and staged.split is not None and not self._closed:
                    staging = asyncio.create_task(self._cache.stage_tail(keys, staged))
                    computing = asyncio.ensure_future(
                        prompt.compute_front(staged.split.meeting * geometry.chunk_tokens)
                    )
                    self._computing_front.append(computing)
                    front = await computing
                    staged = await staging
            except BaseException:
                self._abandon(staging)
                raise
            ticket = Ticket(geometry.namespace, tenant_tag(self.tenant), keys, staged, self._cost_to_beat)
        record = PromptRecord(ticket, prompt.samples, self._on_prefilled, front)
        self.prompts.append(record)
        if self._closed:  # nobody is left to read an answer, or to end this lease later
            self._settle(record)
            raise asyncio.CancelledError
        return record

    def report(self) -> dict[str, Any]:
        """The `kvgrid` member of an answer, but for the replica's own identity."""
        cached = dict.fromkeys(Tier, 0)
        shortfall: str | None = None
        for record in self.prompts if self._counted else ():
            hbm, loaded = record.hits or (0, 0)
            cached[Tier.HBM] += hbm - record.front_within(hbm)
            staged = record.ticket.staged if record.ticket else None
            if staged is not None and self._cache.geometry is not None:
                shortfall = shortfall or staged.shortfall
                size = self._cache.geometry.chunk_tokens
                for depth in range(hbm // size, -(-(hbm + loaded) // size)):
                    tier = (staged.tiers[depth] if depth < len(staged.tiers) else None) or Tier.DRAM
                    cached[tier] += min(hbm + loaded, (depth + 1) * size) - max(hbm, depth * size)
            elif record.ticket is not None:
                shortfall = shortfall or "shard_unavailable"
        notes = {"bypass": self._bypass, "shortfall": shortfall}
        return {"cached": cached} | {name: note for name, note in notes.items() if note}

    def close(self) -> None:
        self._closed = True
        self._cache.calls -= 1
        for waiting in self._computing_front:
            waiting.cancel()
        self._drop_prefetch()
        for record in self.prompts:
            self._settle(record)

    def _on_prefilled(self, record: PromptRecord) -> None:
        self._settle(record)
        self._on_first_token()

    def _settle(self, record: PromptRecord) -> None:
        if record.ticket is not None and not record.settled:
            record.settled = True
            self._cache.release(record.ticket.staged, reached_engine=True)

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
