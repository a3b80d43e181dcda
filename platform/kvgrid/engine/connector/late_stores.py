"""Keeps the blocks of a finished request until the drives have caught up with its prefix."""

import time
from dataclasses import dataclass

from kvgrid_cache.client.request_stores import RequestStores

_MAX_HOLD_S = 60.0
_STALL_S = 2.0
"""If no write slot has come for this long, the drives are taken to be dead."""
_GRACE_S = 1.0
"""How long a waiting request may go without the blocks. A running request gets them at once."""


@dataclass(slots=True)
class _Held:
    """A request that has finished, and whose chunks are still offered."""

    stores: RequestStores
    since: float
    until: float
    was_offered: bool = False


class LateStores:
    """vLLM offers a request's chunks once more after its end, and a prefix larger than the arena needs longer.

    The engine never waits here. It only has fewer free blocks, and takes them back when it needs them. Only the
    scheduler's thread calls this class, with the session's lock held.
    """

    def __init__(self) -> None:
        self._held: dict[str, _Held] = {}
        self._to_free: set[str] = set()

    def __len__(self) -> int:
        return len(self._held) + len(self._to_free)

    def hold(self, request_id: str, stores: RequestStores) -> None:
        now = time.monotonic()
        self._held[request_id] = _Held(stores, since=now, until=now + _MAX_HOLD_S)

    def want_blocks(self, at_once: bool) -> None:
        until = time.monotonic() + (0 if at_once else _GRACE_S)
        for held in self._held.values():
            held.until = min(held.until, until)

    def begin_step(self, finished: set[str]) -> set[str]:
        """Takes the requests that have finished since the last step. Returns those to offer for the last time."""
        now = time.monotonic()
        for request_id, held in list(self._held.items()):
            is_stored = held.was_offered and not held.stores.deferred
            has_stalled = now - max(held.since, held.stores.stored_at) > _STALL_S
            if is_stored or has_stalled or now >= held.until:
                del self._held[request_id]
                self._to_free.add(request_id)
                finished = finished | {request_id}
        return finished - self._held.keys()

    def take_due(self) -> list[str]:
        """The requests whose chunks to offer in this step."""
        due = [request_id for request_id, held in self._held.items() if held.stores.is_worth_an_offer]
        for request_id in due:
            self._held[request_id].was_offered = True
        return due

    def take_freed(self) -> set[str]:
        """The requests whose blocks vLLM may free. It waits for their stores before it reuses one."""
        freed = self._to_free
        self._to_free = set()
        return freed
