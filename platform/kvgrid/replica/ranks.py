"""A replica's data-parallel ranks. Each has its own scheduler and its own cache in HBM, so each is routed to alone."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, cast

from kvgrid.config.settings import CacheSettings
from kvgrid.engine.cache_client import CacheClient
from kvgrid.engine.connector.control import EngineStatus
from kvgrid.engine.rank import EngineRank
from kvgrid.messages import Call, asked_rank, rank_name
from kvgrid.replica.api import Marks
from kvgrid_cache.client.spanned_link import make_link
from kvgrid_cache.index.address import IndexAddress

if TYPE_CHECKING:
    from kvgrid.engine.launcher import RunningEngine

_RESET_TRIES = 50
_RESET_RETRY_S = 0.1


class Rank(NamedTuple):
    """One scheduler of a replica, and its side of the cache."""

    number: int | None
    """None if the replica has one rank, or leaves the choice of a rank to vLLM."""
    node: str
    engine: EngineRank
    cache: CacheClient


class Ranks:
    """Connects each rank to its shards and to the index. Everything runs on the replica's event loop."""

    def __init__(
        self,
        replica: str,
        engine: "RunningEngine",
        nodes: Sequence[str],
        settings: CacheSettings,
        index: IndexAddress,
        on_waited: Callable[[float], None],
    ) -> None:
        """`nodes` has the Ray id of each of the engine's nodes."""
        self._uses_cache = engine.geometry is not None
        self._llm = engine.llm
        self.all: list[Rank] = []
        feed = index.open()
        assumed_chunks = engine.routing.capacity if engine.routing else 0
        for position, place in enumerate(engine.places):
            number = position if len(engine.places) > 1 else None
            engine_rank = engine.llm.ranks[position]
            link = make_link(place.parts, place.engine)
            name = rank_name(replica, number)
            cache = CacheClient(name, engine_rank, engine.geometry, settings, link, feed, on_waited, assumed_chunks)
            cache.background.spawn(link.run())
            self.all.append(Rank(number, nodes[place.node], engine_rank, cache))

    def choose(self, call: Call) -> Rank:
        """The rank that the gateway has asked for, or else the one with the fewest requests."""
        if len(self.all) == 1:
            return self.all[0]
        asked = asked_rank(call, len(self.all))
        return min(self.all, key=lambda rank: rank.cache.open_calls) if asked is None else self.all[asked]

    def problems(self) -> list[str]:
        problems = []
        for rank in self.all:
            if self._uses_cache and not rank.cache.link.usable:
                owner = "its node's shard" if rank.number is None else f"the shard of rank {rank.number}"
                problems.append(f"{owner} does not answer")
        errors = {rank.cache.publisher.error for rank in self.all}
        return problems + [f"index: {error}" for error in errors if error]

    async def status(self) -> EngineStatus:
        """The sum over the ranks."""
        total: Counter[str] = Counter()
        for status in await asyncio.gather(*(rank.engine.control.status() for rank in self.all)):
            total.update(cast(dict[str, int], status))
        return cast(EngineStatus, dict(total))

    async def flush(self) -> None:
        await asyncio.gather(*(rank.engine.control.flush() for rank in self.all))

    async def evict(self, block_hashes: list[bytes]) -> None:
        await asyncio.gather(*(rank.engine.control.evict(block_hashes) for rank in self.all))
        await self.flush()  # when this returns, the engines have reported the evictions

    async def clear_hbm(self) -> None:
        await asyncio.gather(*map(self._clear_hbm, range(len(self._llm.ranks))))

    async def sync(self) -> Marks:
        """How far a mirror must get to show what each rank holds now."""
        return await asyncio.gather(*(rank.cache.publisher.sync() for rank in self.all))

    async def close(self) -> None:
        await asyncio.gather(*(rank.cache.close() for rank in self.all))

    async def _clear_hbm(self, number: int) -> None:
        reset_connector = self._llm.has_own_connector  # a purge must reach vLLM's own tiers too
        for _ in range(_RESET_TRIES):
            with suppress(Exception):  # vLLM refuses while a load is in flight
                if await self._llm.ranks[number].reset_hbm(reset_connector):
                    if number < len(self.all):  # if vLLM chooses among the ranks, the first stands for all
                        await self.all[number].cache.forget_hbm()
                    return
            if self._uses_cache:
                with suppress(Exception):
                    await self._llm.ranks[number].control.give_up_transfers()
            await asyncio.sleep(_RESET_RETRY_S)
        raise RuntimeError("the engine kept loading, and would not reset its cache")
