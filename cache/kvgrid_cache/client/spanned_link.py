"""Makes the shards of an engine that spans nodes look like one shard.

Each node's workers reach only their own node's arena. So each node's part of a chunk is stored as a chunk of its own,
under a `part_key`, and the engine has the chunk only while every shard has its part.
"""

import asyncio
import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from kvgrid_cache.client.bridge import ShardAddress
from kvgrid_cache.client.link import ShardLink
from kvgrid_cache.types.chunk import Tier, page_aligned
from kvgrid_cache.types.keys import NO_PARENT, part_key
from kvgrid_cache.types.protocol import (
    ArenaRef,
    Commit,
    Grant,
    Granted,
    Message,
    Offset,
    Pipeline,
    Plan,
    Release,
    Stage,
    Staged,
    StagedPiece,
    StagePiece,
    Stored,
)

_NEAREST_FIRST = list(Tier)
_ARENA_ID_BYTES = 7
_RANK_BITS = 16


class Part(NamedTuple):
    """What one node holds of each chunk."""

    address: ShardAddress
    size: int
    number: int = 0
    """For `part_key`. Nodes whose workers have the same KV have the same number, and so share one stored copy."""


class SpannedLink:
    """Stands in for a `ShardLink`. It sends each message to every part's shard, and joins their answers.

    Its offsets are tuples that name each part's arena. So a message about a slot still reaches the other shards after
    one has restarted. Only the event loop that runs `run` may call it.
    """

    def __init__(
        self, parts: Sequence[Part], engine: int, on_arena: Callable[[ArenaRef | None], None] | None = None
    ) -> None:
        self._parts = parts
        self._links = [
            ShardLink(part.address, part_engine(engine, node), self._join_arenas) for node, part in enumerate(parts)
        ]
        self._on_arena = on_arena
        self.arena: ArenaRef | None = None
        """Stands for all the arenas, and cannot be mapped. None while any shard cannot be reached."""

    @property
    def usable(self) -> bool:
        return all(link.usable for link in self._links)

    async def run(self) -> None:
        await asyncio.gather(*(link.run() for link in self._links))

    def send(self, arena: int, message: Message) -> None:
        """`arena` is not needed: a Commit's offsets name their arenas, and a shard ignores a lease that it lacks."""
        if isinstance(message, Commit):
            for node in range(len(self._links)):
                self._commit(node, message)
            return
        for link in self._links:
            if link.last_arena_id is not None:
                link.send(link.last_arena_id, message)

    async def call(self, message: Grant) -> Granted | None:
        """Grants as many slots as the shard with the fewest does, and hands the other shards' surplus back."""
        arena = self.arena
        if arena is None:
            return None
        arenas = [link.arena.id for link in self._links if link.arena]
        requests = [replace(message, chunk_bytes=part.size) for part in self._parts]
        replies = await asyncio.gather(*map(ShardLink.call, self._links, requests))
        granted = [reply.offsets if isinstance(reply, Granted) else [] for reply in replies]
        count = min(map(len, granted)) if self.arena == arena else 0
        for link, arena_id, offsets in zip(self._links, arenas, granted, strict=True):
            if len(offsets) > count:
                link.send(arena_id, Commit(unused=offsets[count:]))
        return Granted([_join_offsets(arenas, [offsets[slot] for offsets in granted]) for slot in range(count)])

    async def stage(self, request: Stage) -> Staged | None:
        """None, and no lease, if any shard is gone or stalled. A restore is never split."""
        arena = self.arena
        if arena is None or not self.usable:
            return None
        requests = [
            replace(request, keys=_part_keys(request.keys, part), chunk_bytes=part.size, may_split=False)
            for part in self._parts
        ]
        staged = None
        try:
            replies = await asyncio.gather(*map(ShardLink.stage, self._links, requests))
            answers = [reply for reply in replies if reply is not None]
            if len(answers) == len(replies) and self.arena == arena:
                staged = _join_answers(request, answers, arena.id)
            return staged
        finally:
            if staged is None or not staged.offsets:  # the caller releases only a lease that has slots
                keeps_restore = staged is not None and staged.pipeline is not None
                self.send(arena.id, Release(request.lease, keeps_restore))

    async def stage_piece(self, request: StagePiece) -> StagedPiece | None:
        """None, and no lease, if any shard is gone or stalled."""
        arena = self.arena
        if arena is None or not self.usable:
            return None
        staged = None
        try:
            replies = await asyncio.gather(*(link.stage_piece(request) for link in self._links))
            answers = [reply for reply in replies if reply is not None]
            if len(answers) == len(replies) and self.arena == arena:
                staged = _join_pieces(answers, arena.id)
            return staged
        finally:
            if staged is None:
                self.send(arena.id, Release(request.lease))

    async def call_while_alive(self, message: Message, timeout_s: float) -> Message | None:
        """For a message that all shards answer alike. None unless all of them do answer."""
        replies = await asyncio.gather(*(link.call_while_alive(message, timeout_s) for link in self._links))
        return None if None in replies else replies[0]

    def _commit(self, node: int, commit: Commit) -> None:
        """The slots of one Commit were granted together, so they lie in one arena on each node."""
        part = self._parts[node]
        offsets = [stored.offset for stored in commit.stored] + commit.unused
        if not offsets:
            return
        arena, _ = place_on(node, offsets[0])
        stored_parts = []
        for stored in commit.stored:
            chunk = stored.chunk
            parent = NO_PARENT if chunk.parent == NO_PARENT else part_key(chunk.parent, part.number)
            chunk = replace(chunk, key=part_key(chunk.key, part.number), parent=parent, size=part.size)
            stored_parts.append(Stored(place_on(node, stored.offset)[1], chunk, stored.used_at))
        unused: list[Offset] = [place_on(node, offset)[1] for offset in commit.unused]
        self._links[node].send(arena, Commit(stored_parts, unused))

    def _join_arenas(self, _: ArenaRef | None) -> None:
        arenas = [link.arena for link in self._links if link.arena is not None]
        self.arena = _joint_arena(arenas, self._parts) if len(arenas) == len(self._parts) else None
        if self._on_arena is not None:
            self._on_arena(self.arena)


Link = ShardLink | SpannedLink


def make_link(parts: Sequence[Part], engine: int, on_arena: Callable[[ArenaRef | None], None] | None = None) -> Link:
    """The link of an engine that has these parts. The caller must run it."""
    if len(parts) == 1:
        return ShardLink(parts[0].address, engine, on_arena)
    return SpannedLink(parts, engine, on_arena)


def part_engine(engine: int, node: int) -> int:
    """Two parts may share a shard, and must not share their leases. The low bits count data-parallel ranks."""
    return engine + (node << _RANK_BITS)


def place_on(node: int, offset: Offset) -> tuple[int, int]:
    """The arena's id and the offset in it, for one node's part of a slot that a `SpannedLink` gave."""
    assert not isinstance(offset, int)
    return offset[node]


def _join_offsets(arenas: Sequence[int], offsets: Sequence[Offset]) -> Offset:
    places = []
    for arena, offset in zip(arenas, offsets, strict=True):
        assert isinstance(offset, int)
        places.append((arena, offset))
    return tuple(places)


def _part_keys(keys: list[bytes], part: Part) -> list[bytes]:
    return [part_key(key, part.number) for key in keys] if part.number else keys


def _joint_arena(arenas: Sequence[ArenaRef], parts: Sequence[Part]) -> ArenaRef:
    """Every process derives the same id. The size holds as many whole chunks as the tightest arena holds parts."""
    digest = hashlib.sha256(repr([arena.id for arena in arenas]).encode()).digest()
    slots = min(arena.size // page_aligned(part.size) for arena, part in zip(arenas, parts, strict=True))
    chunk_bytes = sum({part.number: part.size for part in parts}.values())
    return ArenaRef(int.from_bytes(digest[:_ARENA_ID_BYTES]), path="", inode=0, size=slots * page_aligned(chunk_bytes))


def _join_answers(request: Stage, answers: Sequence[Staged], arena: int) -> Staged:
    """A chunk lies in the farthest tier of any of its parts, and is leased only if all of its parts are."""
    tiers = [_farthest(held_in) for held_in in zip(*(answer.tiers for answer in answers), strict=True)]
    leased = [dict(zip(answer.positions, answer.offsets, strict=True)) for answer in answers]
    positions = [position for position in answers[0].positions if all(position in offsets for offsets in leased)]
    arenas = [answer.arena for answer in answers]
    limit = min(answer.matched_length for answer in answers)
    return replace(
        answers[0],
        arena=arena,
        epoch=min(answer.epoch for answer in answers),  # a clear that any shard had yet to see voids all parts
        tiers=tiers,
        matched_length=request.groups.matched_length(tiers, request.first, limit),
        evicted=max(answer.evicted for answer in answers),
        positions=positions,
        offsets=[_join_offsets(arenas, [offsets[position] for offsets in leased]) for position in positions],
        shortfall=next((answer.shortfall for answer in answers if answer.shortfall), None),
        pipeline=_join_pipelines(request, [answer.pipeline for answer in answers], tiers),
        persists=all(answer.persists for answer in answers),
        room=min(answer.room for answer in answers),
    )


def _join_pipelines(request: Stage, answers: Sequence[Pipeline | None], tiers: list[Tier | None]) -> Pipeline | None:
    pipelines = [pipeline for pipeline in answers if pipeline is not None]
    if len(pipelines) < len(answers):
        return None

    def join(plans: Sequence[Plan]) -> Plan:
        end = request.groups.matched_length(tiers, request.first, min(plan.end for plan in plans))
        return Plan(end, max(plan.timeout_s for plan in plans))

    return Pipeline(
        plan=join([pipeline.plan for pipeline in pipelines]),
        queued_plan=join([pipeline.queued_plan for pipeline in pipelines]),
        window=min(pipeline.window for pipeline in pipelines),
        ahead=min(pipeline.ahead for pipeline in pipelines),
    )


def _join_pieces(answers: Sequence[StagedPiece], arena: int) -> StagedPiece:
    """The piece ends where its shortest part does."""
    arenas = [answer.arena for answer in answers]
    offsets = zip(*(answer.offsets for answer in answers), strict=False)
    tiers = zip(*(answer.tiers for answer in answers), strict=False)
    return StagedPiece(
        arena,
        offsets=[_join_offsets(arenas, parts) for parts in offsets],
        tiers=[_farthest(parts) for parts in tiers],
        shortfall=min(answers, key=lambda answer: len(answer.offsets)).shortfall,
    )


def _farthest(tiers: Sequence[Tier | None]) -> Tier | None:
    held_in = [tier for tier in tiers if tier is not None]
    return max(held_in, key=_NEAREST_FIRST.index) if len(held_in) == len(tiers) else None
