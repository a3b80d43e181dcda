"""What the replica may ask of the scheduler's process.

These calls travel on the engine's input queue, behind the requests sent before them. That order is what makes
`end_lease` safe: no request that carries the lease can still be on its way.
"""

from concurrent.futures import Future
from typing import Any

from vllm.v1.engine.core import EngineCore

from kvgrid.engine.connector.manager import ArenaManager
from kvgrid.engine.connector.options import CONTROL_METHOD


class Control:
    def __init__(self, manager: ArenaManager, layout: dict[str, Any]) -> None:
        self._manager, self._layout = manager, layout
        self._poll: Future[Any] | None = None
        manager.after_every_step = self._answer_poll

    def install(self) -> None:
        """vLLM looks utility calls up as methods of EngineCore, and has no hook for adding one."""

        def dispatch(core: object, method: str, arguments: list[Any]) -> Any:
            with self._manager.lock:
                return getattr(self, method)(*arguments)

        setattr(EngineCore, CONTROL_METHOD, dispatch)

    def layout(self) -> dict[str, Any]:
        return self._layout

    def end_lease(self, lease: int, arena: int) -> None:
        self._manager.leases.end(lease, arena)

    def poll(self) -> Future[Any]:
        """Resolves to the next changes in HBM, with the rate of loads from the arena."""
        poll = self._poll = Future()
        self._answer_poll()
        return poll

    def forget_hbm(self) -> None:
        self._manager.hbm.forget()

    def evict(self, block_hashes: list[bytes]) -> None:
        self._manager.hbm.evict(block_hashes)
        self._answer_poll()

    def flush(self) -> Future[bool]:
        """Waits a step first, since vLLM offers a request's last chunks in the step after it finishes."""
        done: Future[bool] = Future()
        self._manager.after_next_step.append(lambda: self._manager.write_slots.flush(done))
        return done

    def status(self) -> dict[str, int]:
        manager = self._manager
        return {
            "open_requests": len(manager.open_requests),
            "leases": len(manager.leases),
            "transfers_in_flight": manager.leases.loads + len(manager.write_slots.storing),
            "blocks_in_use": manager.hbm.blocks_in_use,
            "late_lookups": manager.leases.restages,
            "dropped_stores": manager.write_slots.dropped,
        }

    def _answer_poll(self) -> None:
        hbm = self._manager.hbm
        if self._poll is not None and hbm.changes:
            poll, self._poll = self._poll, None
            changes, hbm.changes = list(hbm.changes.items()), {}
            poll.set_result([changes, self._manager.load_meter.rate])
