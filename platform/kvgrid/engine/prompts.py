"""A prompt inside the replica: before admission has staged its prefix, and after."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from kvgrid.messages import Geometry
from kvgrid_cache.client.params import CacheParams, RestoreOutcome
from kvgrid_cache.types.protocol import Shortfall, Staged

ComputeFront = Callable[[int, CacheParams], Awaitable[range]]
"""Brings so many leading tokens of a prompt into the engine's own cache, and returns those that it had to compute."""


class IncomingPrompt(NamedTuple):
    """What `Admission` needs to know of a prompt that vLLM is about to give to the engine."""

    tokens: int
    max_output_tokens: int
    samples: int
    bypass: str | None
    """Why this prompt must not use the cache."""
    may_hit: bool
    """False if vLLM must compute every token, as it must for prompt logprobs. The prompt may still be stored."""
    derive_keys: Callable[[Geometry], list[bytes]]
    """Hashes the prompt. Admission calls it on the event loop, unless it can use the gateway's keys."""
    compute_front: ComputeFront | None
    """Admission runs it as a task of its own, for a split restore. None if this prompt's restore cannot be split."""


class Hits(NamedTuple):
    """The leading tokens of a prompt that the scheduler did not compute."""

    hbm: int
    loaded: int
    """From the arena. They follow those in HBM."""

    @property
    def total(self) -> int:
        return self.hbm + self.loaded


@dataclass(slots=True, eq=False, kw_only=True)
class AdmittedPrompt:
    """Follows a prompt through the engine: the lease that it holds, its requests there, and what they hit."""

    tokens: int
    cache_params: CacheParams | None = None
    """None if the prompt neither loads nor stores."""
    samples_waiting: int = 1
    """The parallel samples that have no first token yet."""
    on_prefilled: Callable[["AdmittedPrompt"], None] = lambda _: None
    """Called on the event loop at each sample's first token."""
    front: range = range(0)
    """The tokens that a split computed ahead. The engine then finds them in HBM or loads them, but they are no hits."""
    may_hit: bool = True
    too_short: bool = False
    """It has no `cache_params` only because its prompt and answer together cannot fill a chunk."""
    submitted_at: float = field(default_factory=time.monotonic)
    request_ids: list[str] = field(default_factory=list)
    """The engine's id for each sample."""
    rank: int = 0
    """The data-parallel rank that has those requests."""
    hits: Hits | None = None
    """None before the first token."""
    outcome: RestoreOutcome | None = None
    """Of the sample that `hits` are from. None if it had no restore."""
    is_released: bool = False
    """Whether its lease has been handed to the engine to end."""

    @property
    def staged(self) -> Staged | None:
        """The shard's answer, corrected by the outcome. None if the shard was not asked, or did not answer."""
        staged = self.cache_params.staged if self.cache_params else None
        if staged is None or self.outcome is None:
            return staged
        reread = self.outcome.reread
        tiers = [reread.get(position, tier) for position, tier in enumerate(staged.tiers)] if reread else staged.tiers
        shortfall = self.outcome.shortfall or (Shortfall.SPLIT if staged.split else None)
        return replace(staged, tiers=tiers, shortfall=shortfall)

    def front_within(self, leading_tokens: int) -> int:
        """How many of these leading tokens a split computed ahead."""
        return len(range(self.front.start, min(self.front.stop, leading_tokens)))

    def prefilled(self, hits: Hits, outcome: RestoreOutcome | None = None) -> None:
        """Notes one sample's first token."""
        # Of parallel samples, the one that found least shows what was there before this request.
        if self.hits is None or (hits.total, hits.hbm) < (self.hits.total, self.hits.hbm):
            self.hits = hits
            self.outcome = outcome
        self.samples_waiting -= 1
        self.on_prefilled(self)
