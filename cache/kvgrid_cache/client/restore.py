"""The scheduler's side of one restore: it leases the prefix piece by piece, and hands each piece out for copying."""

import math
import time
from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kvgrid_cache.client.leases import Lease, LeaseTable
from kvgrid_cache.client.params import Places
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.protocol import Pipeline, Plan, Shortfall, Staged

# The last piece's copy overlaps with no read, so more pieces end sooner. Each costs a message and a job.
_PIECES_IN_A_PREFIX = 16
_MIN_PIECE_CHUNKS = 4
_PIECES_IN_A_WINDOW = 4


class Copy(NamedTuple):
    """Leased chunks for the workers to copy into the engine. Give it back with `Restore.end_copy`."""

    positions: list[int]
    places: Places
    lease: Lease


class _Piece(NamedTuple):
    """Consecutive chunks of the plan that the shard has been asked for."""

    positions: list[int]
    lease: Lease
    is_ahead: bool
    """Asked for before the request's turn. What it lacks is asked for once more."""


class Restore:
    """Moves one request's prefix through a window of leases. Callers hold the session's lock.

    While the request waits, it leases what `lease_ahead` allows. From `begin_load` on, it keeps its window full. Pieces
    are copied in the order in which they arrive, so no lease waits for another, and each ends with its copy.
    """

    def __init__(self, staged: Staged, pipeline: Pipeline, keys: Sequence[bytes], leases: LeaseTable) -> None:
        """`keys` are those that the shard was given."""
        self._staged = staged
        self._pipeline = pipeline
        self._keys = keys
        self._leases = leases
        self._groups = leases.shape.groups
        self._plan = Plan(staged.first, 0.0)
        self._unasked: deque[list[int]] = deque()
        self._asked: list[_Piece] = []
        self._copying: list[Copy] = []
        self._has_begun = False
        self._uncopied: set[int] = set()
        """The load's positions that no copy has brought into the engine."""
        self._cut_at = math.inf
        self._has_copied = False
        self._began_at = 0.0
        self._max_loads = 1
        """The most loads that the engine has had at once since this one began."""
        self._is_closed = False
        self._waiting_since: float | None = None
        self.planned: set[int] = set()
        """The positions to restore."""
        self.shortfall = staged.shortfall
        self.sources: dict[int, Tier] = {}
        """By position, the tiers below the arena that leased chunks were read from."""
        self.waited_s = 0.0
        """How long the load has had to wait for the shard."""
        self._adopt_lease()
        self._follow(pipeline.plan)

    @property
    def ahead(self) -> int:
        """How many chunks all of the engine's waiting requests may lease."""
        return self._pipeline.ahead

    @property
    def is_waiting_for_shard(self) -> bool:
        return any(piece.lease.call is not None for piece in self._asked)

    @property
    def has_ended(self) -> bool:
        """Whether the load has no more to copy, and no copy is under way."""
        return not (self._unasked or self._asked or self._copying)

    @property
    def first_missing(self) -> int | None:
        """The position of the load's first chunk that has not reached the engine."""
        return min(self._uncopied, default=None)

    def offers(self, position: int, key: bytes) -> bool:
        """Whether a load may count on the chunk. `key` is the engine's own."""
        if self._is_closed or self._has_begun or not self._leases.session.is_current(self._staged.arena):
            return False
        return position in self.planned and self._keys[position] == key

    def follow_queued_plan(self) -> None:
        """Call it before the load, if the request has to wait for the engine."""
        self._follow(self._pipeline.queued_plan)
        if self.shortfall is Shortfall.CHEAPER_TO_RECOMPUTE and self._plan.end >= self._staged.matched_length:
            self.shortfall = None

    def lease_ahead(self, chunks: int) -> None:
        """Leases at most so many leading chunks, and releases the others."""
        leased = sum(len(piece.positions) for piece in self._asked)
        # What only the arena holds could not be read again.
        while self._asked and leased > chunks and self._staged.persists:
            piece = self._asked.pop()
            leased -= len(piece.positions)
            self._leases.release(piece.lease)
            self._unasked.extendleft(reversed(self._cut(piece.positions)))
        while self._unasked and leased + len(self._unasked[0]) <= chunks:
            leased += len(self._unasked[0])
            self._ask(is_ahead=True)

    def begin_load(self, positions: Collection[int]) -> None:
        """For chunks that it `offers`. The engine may have got the others in another way."""
        self._has_begun = True
        self._began_at = time.monotonic()
        self._uncopied = set(positions)
        pieces = ([position for position in piece if position in self._uncopied] for piece in self._unasked)
        self._unasked = deque(piece for piece in pieces if piece)
        for piece in list(self._asked):
            if self._uncopied.isdisjoint(piece.positions):
                self._asked.remove(piece)
                self._leases.release(piece.lease)

    def next_copies(self, loads: int = 1) -> list[Copy]:
        """Returns the pieces that have arrived, and asks for more. Call it in every step, for each of the `loads`."""
        self._max_loads = max(self._max_loads, loads)
        now = time.monotonic()
        if self._waiting_since is not None and self.is_waiting_for_shard:
            self.waited_s += now - self._waiting_since
        copies = []
        while piece := next((piece for piece in self._asked if piece.lease.call is None), None):
            self._asked.remove(piece)
            if copy := self._begin_copy(piece):
                copies.append(copy)
        self._fill_window()
        self._waiting_since = now if self.is_waiting_for_shard else None
        return copies

    def end_copy(self, copy: Copy, success: bool) -> None:
        """Call it when all ranks have finished with the slots."""
        self._copying.remove(copy)
        self._leases.end_copy(copy.lease)
        if success:
            self._has_copied = True
            self._uncopied.difference_update(copy.positions)
        else:
            self._cut_short(copy.positions[0], Shortfall.LOST)

    def give_up(self) -> None:
        """Ends the load with the copies under way."""
        if self._asked or self._unasked:
            self._cut_short(0, Shortfall.LOST)

    def close(self) -> None:
        """Releases all leases but those of the copies under way."""
        self._is_closed = True
        self._drop_from(0, keep_reading=False)

    @property
    def _timeout_s(self) -> float:
        """The plan did not foresee that later loads would take turns with this one."""
        planned_s = self._plan.timeout_s
        if not self._has_copied:
            return planned_s
        return max(planned_s, min(planned_s * self._max_loads, self._leases.deadline_s))

    def _adopt_lease(self) -> None:
        lease = self._leases.adopt(self._staged)
        if lease is None:
            return
        leased = self._staged.positions
        planned = self._groups.needed(self._staged.first, self._pipeline.plan.end)
        if leased == list(planned[: len(leased)]):
            self._asked.append(_Piece(leased, lease, is_ahead=True))
            self.planned.update(leased)
        else:  # the shards of an engine that spans nodes had planned different ends
            self._leases.release(lease)

    def _follow(self, plan: Plan) -> None:
        if self._plan.end > self._staged.first and not self._groups.is_single:
            plan = Plan(self._plan.end, plan.timeout_s)  # another end would need other windows
        self._plan = plan
        needed = self._groups.needed(self._staged.first, plan.end)
        added = [position for position in needed if position not in self.planned]
        self.planned.update(added)
        self._unasked.extend(self._cut(added))

    def _cut(self, positions: list[int]) -> list[list[int]]:
        size = max(_MIN_PIECE_CHUNKS, math.ceil(len(self.planned) / _PIECES_IN_A_PREFIX))
        size = max(1, min(size, self._pipeline.window // _PIECES_IN_A_WINDOW, self.ahead))
        return [positions[start : start + size] for start in range(0, len(positions), size)]

    def _ask(self, is_ahead: bool) -> None:
        positions = self._unasked.popleft()
        deadline_s = max(0.0, self._timeout_s - self.waited_s)
        lease = self._leases.stage_piece(self._staged.lease, positions, deadline_s, is_due=not is_ahead)
        self._asked.append(_Piece(positions, lease, is_ahead))

    def _fill_window(self) -> None:
        """The first answer's lease is outside the window, since its chunks took no new room."""
        pieces: list[_Piece | Copy] = [*self._asked, *self._copying]
        leased = sum(len(piece.positions) for piece in pieces if piece.lease.number != self._staged.lease)
        while self._unasked and leased + len(self._unasked[0]) <= self._pipeline.window:
            leased += len(self._unasked[0])
            self._ask(is_ahead=False)

    def _begin_copy(self, piece: _Piece) -> Copy | None:
        lease = piece.lease
        offsets = {} if lease.ended else dict(zip(piece.positions, lease.offsets, strict=False))
        wanted = [position for position in piece.positions if position in self._uncopied]
        arrived = [position for position in wanted if position in offsets]
        missing = wanted[len(arrived) :]
        if missing and (piece.is_ahead or self._waits_for_quota(lease)):
            self._unasked.extendleft(reversed(self._cut(missing)))
        elif missing:
            self._cut_short(missing[0], lease.shortfall or Shortfall.LOST)
        if not arrived:
            self._leases.release(lease)
            return None
        for position, tier in zip(piece.positions, lease.tiers, strict=False):
            if tier is not None and tier is not Tier.DRAM:
                self.sources[position] = tier
        copy = Copy(arrived, Places(lease.arena, [offsets[position] for position in arrived]), lease)
        self._leases.begin_copy(lease)
        self._copying.append(copy)
        return copy

    def _waits_for_quota(self, lease: Lease) -> bool:
        """The shard does not wait for a tenant's quota, but the engine's other loads will soon release their part."""
        may_get_room = self._max_loads > 1 and self._staged.room > 0
        is_in_time = time.monotonic() - self._began_at < self._timeout_s
        return lease.shortfall is Shortfall.QUOTA and may_get_room and is_in_time

    def _cut_short(self, position: int, shortfall: Shortfall) -> None:
        if position < self._cut_at:
            self._cut_at = position
            self.shortfall = shortfall
        # After one bad chunk the rest are still read, so that one recompute replaces all that are bad.
        keep_reading = shortfall in (Shortfall.LOST, Shortfall.CORRUPT)
        self._drop_from(position if self._groups.is_single else 0, keep_reading)

    def _drop_from(self, position: int, keep_reading: bool) -> None:
        self._unasked = deque(piece for piece in self._unasked if piece[0] < position)
        for piece in list(self._asked):
            if piece.positions[0] >= position:
                self._asked.remove(piece)
                self._leases.release(piece.lease, keep_reading)
