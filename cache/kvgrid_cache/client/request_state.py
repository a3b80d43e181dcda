"""What one request loads from the cache and stores in it."""

import time
from collections.abc import Callable, Collection
from enum import Enum, auto

from kvgrid_cache.client.leases import Lease, LeaseTable
from kvgrid_cache.client.params import CacheParams, RestoreOutcome
from kvgrid_cache.client.request_stores import RequestStores
from kvgrid_cache.client.restore import Restore
from kvgrid_cache.client.restore_queue import RestoreQueue
from kvgrid_cache.client.write_slots import WriteSlotPool
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.protocol import Shortfall, Staged


class Answer(Enum):
    """The result of looking up one chunk."""

    HIT = auto()
    """The shard has the chunk in some tier, and will lease it."""
    MISS = auto()
    WAIT = auto()
    """The shard has yet to say. Ask again in a later step."""


class RequestState:
    """The scheduler's state for one request, from its arrival until `close`. Chunks are named by position.

    The scheduler's thread calls it, with the session's lock held. This class ends the restores that it opens itself,
    after a preemption. The replica decides when to end the one that came with the request: see `LeaseTable`.
    """

    def __init__(
        self,
        params: CacheParams,
        engine_keys: Callable[[], list[bytes]],
        leases: LeaseTable,
        queue: RestoreQueue,
        write_slots: WriteSlotPool,
    ) -> None:
        """`engine_keys` gives the keys of the request's full chunks so far, from the engine's own hashes."""
        self.keys = engine_keys
        self._params = params
        self._groups = leases.shape.groups
        self._leases = leases
        self._queue = queue
        self._restore: Restore | None = None
        self._restore_keys = params.keys
        self._own_restore: Lease | None = None
        self._own_restore_first = 0
        """The depth at which `_own_restore` begins."""
        self._shortfall: Shortfall | None = None
        """As the shard last answered."""
        self._preempted = False
        self._has_loaded = False
        """Since it last computed. If that load failed, vLLM looks the request up again, and must then compute."""
        self._arrived_at = time.monotonic()
        self._loaded_after_s = 0.0
        self.is_computing = False
        queue.open_requests += 1
        self._open_restore(params.staged)
        restored = self._restore.planned if self._restore else ()
        self.stores = RequestStores(params, engine_keys, leases.shape, write_slots, restored)

    @property
    def shared_depth(self) -> int:
        """The depth up to which earlier prompts were the same as this one. Later ones may branch off there too."""
        staged = self._params.staged
        if staged is None or self._groups.full_attention_group is None:
            return 0
        return self._groups.unbroken(staged.tiers)

    @property
    def is_restaging(self) -> bool:
        return self._own_restore is not None and self._own_restore.call is not None

    def lookup(self, position: int, limit: int | None = None) -> Answer:
        """`limit` is the greatest depth that the engine can use now."""
        if self._has_loaded:
            return Answer.MISS
        if self.is_restaging:
            return Answer.WAIT
        if self._restore is not None and self._restore.offers(position, self.keys()[position]):
            self._queue.bring_forward(self._restore)
            return Answer.HIT
        if (self._preempted or self._was_evicted_from_hbm(position)) and self._may_restage(position):
            self._restage(position, limit)
            return Answer.WAIT
        return Answer.MISS

    def begin_load(self, positions: Collection[int]) -> Restore | None:
        """For chunks that `lookup` called hits. None if their shard has gone since. Either way, call `end_load`."""
        self._has_loaded = True
        self.is_computing = False
        restore = self._restore
        keys = self.keys()
        if restore is None or not all(restore.offers(position, keys[position]) for position in positions):
            return None
        restore.begin_load(positions)
        self._queue.begin_load(restore)
        return restore

    def end_load(self) -> None:
        self._loaded_after_s = time.monotonic() - self._arrived_at
        self._stop_restore()

    def running(self) -> RestoreOutcome | None:
        """The request is computing, and loads no more. Returns what became of its restore, if it had one."""
        self.stores.begin_computing(*self._restored_and_missing())
        outcome = self._outcome() if self._restore or self._own_restore else None
        self._has_loaded = False
        self.is_computing = True
        self._end_restore()
        return outcome

    def preempted(self) -> None:
        self._preempted = True

    def close(self) -> None:
        self._end_restore()
        self.stores.close()
        self._queue.open_requests -= 1

    def _restored_and_missing(self) -> tuple[dict[int, bytes], dict[int, bytes]]:
        """The planned chunks' keys by position, before the first chunk that did not arrive and from there on."""
        if self._restore is None:
            return {}, {}
        first_missing = self._restore.first_missing
        planned = {position: self._restore_keys[position] for position in self._restore.planned}
        if first_missing is None:
            return planned, {}
        missing = {position: key for position, key in planned.items() if position >= first_missing}
        return {position: key for position, key in planned.items() if position not in missing}, missing

    def _outcome(self) -> RestoreOutcome:
        restore = self._restore
        staged = self._params.staged
        if restore is None or staged is None:
            return RestoreOutcome(self._shortfall, reread={}, waited_s=0.0, loaded_after_s=0.0)
        reread = {
            position: tier
            for position, tier in restore.sources.items()
            if position < len(staged.tiers) and staged.tiers[position] is Tier.DRAM
        }
        return RestoreOutcome(restore.shortfall, reread, restore.waited_s, self._loaded_after_s)

    def _was_evicted_from_hbm(self, position: int) -> bool:
        """The shard planned nothing that the engine then had. So the engine asks for such a chunk only if it left."""
        staged = self._params.staged
        if staged is None or self._groups.depth_of(position) >= staged.first:
            return False
        return staged.tiers[position] is not None

    def _may_restage(self, position: int) -> bool:
        """Once, and again whenever the engine has evicted more of the prefix while the request waited for blocks."""
        if self._own_restore is None:
            return True
        if self._groups.group_of(position) != self._groups.full_attention_group:
            return False
        return self._groups.depth_of(position) < self._own_restore_first

    def _restage(self, position: int, limit: int | None) -> None:
        # With no full-attention group, the first lookup is for the end of a window, and says nothing of the start.
        first = 0 if self._groups.full_attention_group is None else self._groups.depth_of(position)
        self._end_restore()
        self._restore_keys = list(self.keys())
        self._own_restore_first = first
        self._own_restore = self._leases.restage(
            self._restore_keys, first, limit, self._params, self._queue.open_requests - 1, self._open_restore
        )

    def _open_restore(self, staged: Staged | None) -> None:
        self._shortfall = staged.shortfall if staged else Shortfall.SHARD_UNAVAILABLE
        if staged is not None and staged.pipeline is not None:
            self._restore = Restore(staged, staged.pipeline, self._restore_keys, self._leases)
            self._queue.add(self._restore)

    def _stop_restore(self) -> None:
        if self._restore is not None:
            self._restore.close()
            self._queue.remove(self._restore)

    def _end_restore(self) -> None:
        self._stop_restore()
        self._restore = None
        if self._own_restore is not None:
            self._leases.end(self._own_restore.number, self._own_restore.arena)
            self._own_restore = None
