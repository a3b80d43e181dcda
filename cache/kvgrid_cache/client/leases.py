"""The leases that the scheduler loads from."""

import secrets
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from cachetools import FIFOCache

from kvgrid_cache.client.params import CacheParams, Shape
from kvgrid_cache.client.session import Session
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.protocol import ID_BITS, Offset, Release, Shortfall, Stage, Staged, StagePiece

_MAX_REMEMBERED_LEASES = 4096
_NO_ARENA = 0


@dataclass(slots=True, eq=False)
class Lease:
    """Arena slots that the shard holds for this engine."""

    number: int
    arena: int
    offsets: list[Offset] = field(default_factory=list)
    """Of the leading chunks that were asked for."""
    tiers: list[Tier | None] = field(default_factory=list)
    """Where those came from, if they are a piece of a restore."""
    shortfall: Shortfall | None = None
    """Why there are no more."""
    call: Future[None] | None = None
    """The question to the shard, until it is answered."""
    is_being_copied: bool = False
    ended: bool = False
    keeps_restore: bool = False
    """Whether the restore that has the same number stays open when the lease goes back."""


class LeaseTable:
    """Tracks an engine's leases, and gives each back once no copy reads from it. Callers hold the session's lock.

    The scheduler releases a lease when its copy is done, or when its request's turn is far off. The replica ends the
    restore that a request arrived with, and thereby any lease that came with it, at the first token or when the request
    ends. If the request never went to the engine, the replica tells the shard itself.
    """

    def __init__(self, session: Session, shape: Shape, deadline_s: float) -> None:
        self.session = session
        self.shape = shape
        self.deadline_s = deadline_s
        self._leases: dict[int, Lease] = {}
        self._spent: FIFOCache[int, None] = FIFOCache(_MAX_REMEMBERED_LEASES)
        """A request can reach the scheduler after its lease was ended, or taken by another sample of its prompt."""
        self.copies = 0
        self.restages = 0

    def __len__(self) -> int:
        return len(self._leases)

    def adopt(self, staged: Staged) -> Lease | None:
        """The lease that came with the shard's first answer. Only the first caller gets it."""
        if not staged.offsets or staged.lease in self._spent:
            return None
        self._spent[staged.lease] = None
        lease = Lease(staged.lease, staged.arena, staged.offsets, keeps_restore=True)
        self._leases[lease.number] = lease
        return lease

    def restage(
        self,
        keys: list[bytes],
        first: int,
        limit: int | None,
        params: CacheParams,
        concurrent_requests: int,
        on_answer: Callable[[Staged | None], None],
    ) -> Lease:
        """Opens a new restore, which the caller must `end` under the result's number.

        Unless it has ended by then, the session's thread calls `on_answer` with the lock held.
        """
        self.restages += 1
        lease = self._new_lease()
        request = Stage(
            lease=lease.number,
            keys=keys,
            first=first,
            chunk_bytes=self.shape.chunk_bytes,
            chunk_tokens=self.shape.chunk_tokens,
            deadline_s=self.deadline_s,
            prefill=params.prefill,
            concurrent_requests=concurrent_requests,
            groups=self.shape.groups,
            limit=limit,
            tenant=params.tenant,
            pipelined=True,
        )
        lease.call = self.session.run(self._restage(lease, request, on_answer))
        return lease

    def stage_piece(self, restore: int, positions: list[int], deadline_s: float, is_due: bool) -> Lease:
        """The caller must `release` the lease. It has a `call` until the shard answers or the deadline passes."""
        lease = self._new_lease()
        request = StagePiece(lease.number, restore, positions, deadline_s, is_due)
        lease.call = self.session.run(self._stage_piece(lease, request))
        return lease

    def begin_copy(self, lease: Lease) -> None:
        lease.is_being_copied = True
        self.copies += 1

    def end_copy(self, lease: Lease) -> None:
        """Also releases the lease."""
        lease.is_being_copied = False
        self.copies -= 1
        self.release(lease)

    def release(self, lease: Lease, keep_reading: bool = False) -> None:
        """No new copy may use the lease. Unless `keep_reading`, the shard also stops the reads for it."""
        lease.ended = True
        if lease.call is not None and not keep_reading:
            lease.call.cancel()
            lease.call = None
        if lease.call is None and not lease.is_being_copied and lease.number in self._leases:
            del self._leases[lease.number]
            self.session.send(lease.arena, Release(lease.number, lease.keeps_restore))

    def end(self, number: int, arena: int) -> None:
        """Ends a restore, and releases the lease that came with it."""
        self._spent[number] = None
        lease = self._leases.setdefault(number, Lease(number, arena))
        lease.keeps_restore = False
        self.release(lease)

    def _new_lease(self) -> Lease:
        arena = self.session.arena
        lease = Lease(secrets.randbits(ID_BITS), arena.id if arena else _NO_ARENA)
        self._leases[lease.number] = lease
        return lease

    async def _restage(self, lease: Lease, request: Stage, on_answer: Callable[[Staged | None], None]) -> None:
        """Runs on the session's thread."""
        staged = None
        try:
            staged = await self.session.link.stage(request)
        finally:
            with self.session.lock:
                lease.call = None
                if staged is not None:
                    lease.arena = staged.arena
                if lease.ended:
                    self.end(lease.number, lease.arena)
                else:
                    del self._leases[lease.number]  # `adopt` enters it again if it has slots
                    on_answer(staged)

    async def _stage_piece(self, lease: Lease, request: StagePiece) -> None:
        """Runs on the session's thread."""
        staged = None
        try:
            staged = await self.session.link.stage_piece(request)
        finally:
            with self.session.lock:
                lease.call = None
                if staged is None:
                    lease.shortfall = Shortfall.SHARD_UNAVAILABLE
                else:
                    lease.arena = staged.arena
                    lease.offsets = staged.offsets
                    lease.tiers = staged.tiers
                    lease.shortfall = staged.shortfall
                if lease.ended:
                    self.release(lease)
