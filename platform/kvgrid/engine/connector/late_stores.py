"""Keeps the blocks of a finished request until its chunks have found write slots."""

import time
from dataclasses import dataclass
from typing import NamedTuple

from kvgrid_cache.client.request_stores import RequestStores


class Limits(NamedTuple):
    """When a finished request gives up its blocks, and drops the chunks that are left."""

    hold_s: float
    stall_s: float
    """For so long no write slot has come, for this request or for another."""
    grace_s: float
    """For so long a waiting request has needed blocks. A running request gets them at once."""


_PACED = Limits(hold_s=60.0, stall_s=2.0, grace_s=1.0)
_UNPACED = Limits(hold_s=1.0, stall_s=0.25, grace_s=0.0)
"""Such a request only waits for the shard's next grants."""


@dataclass(slots=True)
class _Held:
    """A request that has finished, and whose chunks are still offered."""

    stores: RequestStores
    limits: Limits
    since: float
    until: float
    was_offered: bool = False


class LateStores:
    """vLLM offers a request's chunks once more after its end, which is too few if they outnumber the slots at hand.

    The engine never waits here. It only has fewer free blocks, and takes them back when it needs them. Only the
    scheduler's thread calls this class, with the session's lock held.
    """

    def __init__(self) -> None:
        self._held: dict[str, _Held] = {}
        self._to_free: set[str] = set()

    def __len__(self) -> int:
        return len(self._held) + len(self._to_free)

    @property
    def request_ids(self) -> set[str]:
        """The requests whose blocks are held."""
        return self._held.keys() | self._to_free

    def hold(self, request_id: str, stores: RequestStores) -> None:
        now = time.monotonic()
        limits = _PACED if stores.is_paced else _UNPACED
        self._held[request_id] = _Held(stores, limits, since=now, until=now + limits.hold_s)

    def want_blocks(self, at_once: bool) -> None:
        now = time.monotonic()
        for held in self._held.values():
            held.until = min(held.until, now if at_once else now + held.limits.grace_s)

    def begin_step(self, finished: set[str]) -> set[str]:
        """Takes the requests that have finished since the last step. Returns those to offer for the last time."""
        now = time.monotonic()
        for request_id, held in list(self._held.items()):
            is_stored = held.was_offered and not held.stores.deferred
            has_stalled = now - max(held.since, held.stores.stock.taken_at) > held.limits.stall_s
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
