"""Decides which of an engine's waiting requests are near enough to their turn to hold leases."""

from itertools import chain

from kvgrid_cache.client.restore import Restore


class RestoreQueue:
    """Follows an engine's restores from their arrival to the end of their load. Callers hold the session's lock.

    The chunks at the front of the queue are leased, so that a load can begin in the step that gives it its blocks.
    """

    def __init__(self) -> None:
        # These dictionaries are ordered sets.
        self._next: dict[Restore, None] = {}
        """Those that the scheduler has tried to run."""
        self._later: dict[Restore, None] = {}
        self._on_first_plan: dict[Restore, None] = {}
        self._loading: set[Restore] = set()
        self._has_changed = False
        self.open_requests = 0
        """The engine's requests that use the cache, with or without a restore."""

    def add(self, restore: Restore) -> None:
        self._later[restore] = None
        self._on_first_plan[restore] = None
        self._has_changed = True

    def bring_forward(self, restore: Restore) -> None:
        """The scheduler's order is not that of arrival if requests have priorities, or were preempted."""
        if restore in self._later:
            del self._later[restore]
            self._next[restore] = None
            self._has_changed = True

    def begin_load(self, restore: Restore) -> None:
        self.remove(restore)
        self._loading.add(restore)

    def remove(self, restore: Restore) -> None:
        for restores in (self._next, self._later, self._on_first_plan):
            restores.pop(restore, None)
        self._loading.discard(restore)
        self._has_changed = True

    def give_up_loads(self) -> None:
        for restore in self._loading:
            restore.give_up()

    def end_step(self) -> None:
        """Call it when the scheduler has begun all the loads that it can."""
        # While loads wait for the shard, the drives are what holds the queue up, and not the engine.
        if self._on_first_plan and not any(restore.is_waiting_for_shard for restore in self._loading):
            for restore in self._on_first_plan:
                restore.follow_queued_plan()
            self._on_first_plan.clear()
            self._has_changed = True
        if not self._has_changed:
            return
        self._has_changed = False
        chunks_in_front = 0
        for restore in chain(self._next, self._later):
            restore.lease_ahead(restore.ahead - chunks_in_front)
            chunks_in_front += len(restore.planned)
