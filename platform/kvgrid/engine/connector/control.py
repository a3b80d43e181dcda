"""What the replica may ask of the scheduler's process: `Control` answers there, and `ControlClient` asks.

These calls travel on the engine's input queue, behind the requests sent before them. So `end_lease` usually arrives
after the request that carries the lease. If the request comes later, `LeaseTable` remembers that the lease has ended.

Importing this module does not import vLLM.
"""

import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec, TypedDict, TypeVar, overload

from kvgrid.engine.connector.options import CONTROL_METHOD, KvLayout

if TYPE_CHECKING:
    from kvgrid.engine.connector.manager import ArenaManager

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_LOAD_PAUSE_S = 1.0


class EngineStatus(TypedDict):
    """The scheduler's counters, as each replica shows them in `/cache/status`."""

    open_requests: int
    leases: int
    transfers_in_flight: int
    blocks_in_use: int
    late_lookups: int
    """How often the scheduler had to ask the shard itself, after a preemption or an eviction from HBM."""
    dropped_stores: int


class HbmUpdate(NamedTuple):
    """What has happened in the engine's own cache since the last poll."""

    changes: list[tuple[bytes, bool]]
    """The key of each chunk that came or went, and whether the engine holds it."""
    load_rate: float | None
    """Bytes a second from the arena into the engine. None before the first load."""


class Control:
    """Answers the replica's calls in the scheduler's process.

    vLLM calls `dispatch` on the scheduler's thread, between two steps. A method that has to wait returns a Future, and
    vLLM answers when that resolves.
    """

    def __init__(self, manager: "ArenaManager", layout: KvLayout) -> None:
        self._manager = manager
        self._layout = layout
        self._waiting_poll: Future[HbmUpdate] | None = None
        manager.after_every_step = self._answer_poll

    def dispatch(self, method: str, arguments: list[object]) -> object:
        """Runs one call from a `ControlClient`, with the manager's lock held."""
        with self._manager.lock:
            return getattr(self, method)(*arguments)

    def layout(self) -> KvLayout:
        return self._layout

    def end_lease(self, lease: int, arena: int) -> None:
        self._manager.leases.end(lease, arena)

    def poll(self) -> Future[HbmUpdate]:
        poll: Future[HbmUpdate] = Future()
        self._waiting_poll = poll
        self._answer_poll()
        return poll

    def forget_hbm(self) -> None:
        self._manager.hbm.forget()
        self._manager.loads_paused_until = 0.0

    def give_up_transfers(self) -> None:
        self._manager.loads_paused_until = time.monotonic() + _LOAD_PAUSE_S
        self._manager.restores.give_up_loads()
        self._manager.late_stores.want_blocks(at_once=True)

    def evict(self, block_hashes: list[bytes]) -> None:
        self._manager.hbm.evict(block_hashes)
        self._answer_poll()

    def flush(self) -> Future[bool]:
        """Waits a step first, since vLLM offers a request's last chunks in the step after it finishes."""
        done: Future[bool] = Future()
        self._manager.after_last_offers(lambda: self._manager.write_slots.flush(done))
        return done

    def status(self) -> EngineStatus:
        manager = self._manager
        return EngineStatus(
            open_requests=len(manager.open_requests),
            leases=len(manager.leases),
            transfers_in_flight=manager.leases.copies + len(manager.write_slots.storing),
            blocks_in_use=manager.hbm.blocks_in_use,
            late_lookups=manager.leases.restages,
            dropped_stores=manager.write_slots.dropped,
        )

    def _answer_poll(self) -> None:
        poll = self._waiting_poll
        if poll is None or not self._manager.hbm.changes:
            return
        self._waiting_poll = None
        poll.set_result(HbmUpdate(self._manager.hbm.take_changes(), self._manager.load_meter.rate))


class ControlClient:
    """Calls the engine's `Control` from the replica's event loop. An engine that bypasses the cache has none."""

    def __init__(self, call_utility: Callable[..., Awaitable[Any]]) -> None:
        """`call_utility` is the `call_utility_async` of vLLM's engine core client."""
        self._call_utility = call_utility

    async def layout(self) -> KvLayout:
        return await self._call(Control.layout)

    async def end_lease(self, lease: int, arena: int) -> None:
        """Has the scheduler end a restore, and release the lease that came with it once no copy reads from that."""
        await self._call(Control.end_lease, lease, arena)

    async def poll(self) -> HbmUpdate:
        """Waits until a chunk enters or leaves the engine's own cache. Only one poll may wait at a time."""
        fields = await self._call(Control.poll)
        return HbmUpdate(*fields)  # MessagePack delivers a named tuple as a list

    async def forget_hbm(self) -> None:
        """Call it after vLLM has reset its prefix cache, which reports no evictions."""
        await self._call(Control.forget_hbm)

    async def give_up_transfers(self) -> None:
        """Stops the loads and the late stores that wait for the shard, so that they let go of their blocks.

        No new load begins until `forget_hbm`, or for 1 s. vLLM can then reset its prefix cache.
        """
        await self._call(Control.give_up_transfers)

    async def evict(self, block_hashes: list[bytes]) -> None:
        """Removes these blocks from the engine's own cache."""
        await self._call(Control.evict, block_hashes)

    async def flush(self) -> bool:
        """Waits until the shard has the stores that are under way. False if the shard did not confirm them."""
        return await self._call(Control.flush)

    async def status(self) -> EngineStatus:
        return await self._call(Control.status)

    @overload
    async def _call(
        self,
        method: Callable[Concatenate[Control, _Arguments], Future[_Result]],
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> _Result: ...

    @overload
    async def _call(
        self,
        method: Callable[Concatenate[Control, _Arguments], _Result],
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> _Result: ...

    async def _call(self, method: Callable[..., object], *args: object, **kwargs: object) -> object:
        """Takes the method itself in place of its name, so that mypy checks the arguments and the result."""
        assert not kwargs, "only positional arguments reach the engine"
        return await self._call_utility(CONTROL_METHOD, method.__name__, list(args))
