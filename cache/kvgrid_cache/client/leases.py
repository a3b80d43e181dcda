"""The leases that the scheduler loads from."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

from cachetools import FIFOCache

from kvgrid_cache.client.params import CacheParams, Shape
from kvgrid_cache.client.session import Session
from kvgrid_cache.types.protocol import ID_BITS, Offset, Release, Stage, Staged

_MAX_REMEMBERED_ENDS = 4096


@dataclass(slots=True, eq=False)
class Lease:
    """Arena slots that the shard holds for this engine."""

    number: int
    arena: int = 0
    offsets: dict[bytes, Offset] = field(default_factory=dict)
    """By key."""
    pending: bool = False
    """Whether the shard has yet to answer."""
    loads: int = 0
    """How many copies from its slots are under way."""
    ended: bool = False

    def fill(self, keys: Sequence[bytes], staged: Staged) -> None:
        self.arena = staged.arena
        leased_keys = [keys[position] for position in staged.positions]
        self.offsets = dict(zip(leased_keys, staged.offsets, strict=True))


class LeaseTable:
    """Tracks an engine's leases, and gives each back to the shard. Callers hold the session's lock.

    Three processes take part in ending a lease:

    1. The replica decides that the request no longer needs it: at the first token, or when the request ends.
    2. This table, in the scheduler, waits for the copies from its slots, and then sends Release. If the request never
       went to the engine, the replica sends Release itself.
    3. The shard, which has held the slots all along, releases them.
    """

    def __init__(self, session: Session, shape: Shape, deadline_s: float) -> None:
        self._session = session
        self.shape = shape
        self._deadline_s = deadline_s
        self._leases: dict[int, Lease] = {}
        self._ended: FIFOCache[int, None] = FIFOCache(_MAX_REMEMBERED_ENDS)
        """A request can reach the scheduler after its lease has ended, and must then not use it."""
        self.loads = 0
        self.restages = 0

    def __len__(self) -> int:
        return len(self._leases)

    def adopt(self, params: CacheParams) -> Lease | None:
        """The lease that the replica took for a request. Parallel samples of one prompt share it."""
        staged = params.staged
        if staged is None or not staged.offsets or staged.lease in self._ended:
            return None
        lease = self._leases.get(staged.lease)
        if lease is None:
            lease = Lease(staged.lease)
            lease.fill(params.keys, staged)
            self._leases[lease.number] = lease
        return lease

    def restage(self, keys: list[bytes], first: int, limit: int | None, params: CacheParams) -> Lease:
        """Asks the shard for a new lease, which stays `pending` until the shard answers or the deadline passes."""
        self.restages += 1
        lease = Lease(secrets.randbits(ID_BITS), pending=True)
        self._leases[lease.number] = lease
        request = Stage(
            lease=lease.number,
            keys=keys,
            first=first,
            chunk_bytes=self.shape.chunk_bytes,
            chunk_tokens=self.shape.chunk_tokens,
            deadline_s=self._deadline_s,
            prefill=params.prefill,
            groups=self.shape.groups,
            limit=limit,
            tenant=params.tenant,
        )
        self._session.run(self._restage(lease, request))
        return lease

    def holds(self, lease: Lease, key: bytes) -> bool:
        return not lease.ended and key in lease.offsets and self._session.is_current(lease.arena)

    def begin_load(self, lease: Lease) -> None:
        lease.loads += 1
        self.loads += 1

    def end_load(self, lease: Lease) -> None:
        lease.loads -= 1
        self.loads -= 1
        self._release_if_idle(lease)

    def end(self, number: int, arena: int) -> None:
        """No new load may use the lease. It goes back to the shard when those under way are done."""
        self._ended[number] = None
        lease = self._leases.setdefault(number, Lease(number, arena))
        lease.ended = True
        self._release_if_idle(lease)

    def _release_if_idle(self, lease: Lease) -> None:
        if lease.ended and not lease.loads and not lease.pending:
            del self._leases[lease.number]
            self._session.send(lease.arena, Release(lease.number))

    async def _restage(self, lease: Lease, request: Stage) -> None:
        """Runs on the session's thread."""
        staged = None
        try:
            staged = await self._session.link.stage(request)
        finally:
            with self._session.lock:
                lease.pending = False
                if staged is not None:
                    lease.fill(request.keys, staged)
                self._release_if_idle(lease)
