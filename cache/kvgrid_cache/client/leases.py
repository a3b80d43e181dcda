"""The leases that the scheduler loads from. Callers hold the session's lock."""

import secrets
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from kvgrid_cache.client.params import CacheParams, Shape
from kvgrid_cache.client.session import Session
from kvgrid_cache.types.protocol import Release, Stage, Staged

_REMEMBERED_ENDS = 4096


@dataclass(slots=True, eq=False)
class Lease:
    number: int
    arena: int = 0
    offsets: dict[bytes, int] = field(default_factory=dict)
    pending: bool = False
    loads: int = 0
    ended: bool = False

    def fill(self, keys: Sequence[bytes], staged: Staged) -> None:
        self.arena = staged.arena
        self.offsets = {
            keys[position]: offset for position, offset in zip(staged.positions, staged.offsets, strict=True)
        }


class LeaseTable:
    """Every lease that may have reached the engine ends here, as only the scheduler knows when its copies are done."""

    def __init__(self, session: Session, shape: Shape, deadline_s: float) -> None:
        self._session, self.shape, self._deadline_s = session, shape, deadline_s
        self._leases: dict[int, Lease] = {}
        self._ended: OrderedDict[int, None] = OrderedDict()
        self.loads = self.restages = 0

    def __len__(self) -> int:
        return len(self._leases)

    def adopt(self, params: CacheParams) -> Lease | None:
        """The lease that the frontend took for a request. Parallel samples of one prompt share it."""
        staged = params.staged
        if staged is None or not staged.offsets or staged.lease in self._ended:
            return None
        if staged.lease not in self._leases:
            self._leases[staged.lease] = Lease(staged.lease)
            self._leases[staged.lease].fill(params.keys, staged)
        return self._leases[staged.lease]

    def restage(self, keys: list[bytes], first: int, limit: int | None, params: CacheParams) -> Lease:
        """A lease that stays `pending` until the shard answers or the deadline passes."""
        self.restages += 1
        lease = Lease(secrets.randbits(62), pending=True)
        self._leases[lease.number] = lease
        chunk_bytes, chunk_tokens, groups = self.shape
        request = Stage(lease.number, keys, first, chunk_bytes, chunk_tokens, self._deadline_s, params.prefill)
        request = replace(request, groups=groups, limit=limit, tenant=params.tenant)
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
        if len(self._ended) > _REMEMBERED_ENDS:
            self._ended.popitem(last=False)
        lease = self._leases.setdefault(number, Lease(number, arena))
        lease.ended = True
        self._release_if_idle(lease)

    def _release_if_idle(self, lease: Lease) -> None:
        if lease.ended and not lease.loads and not lease.pending:
            del self._leases[lease.number]
            self._session.send(lease.arena, Release(lease.number))

    async def _restage(self, lease: Lease, request: Stage) -> None:
        staged = None
        try:
            staged = await self._session.link.stage(request)
        finally:
            with self._session.lock:
                lease.pending = False
                if staged is not None:
                    lease.fill(request.keys, staged)
                self._release_if_idle(lease)
