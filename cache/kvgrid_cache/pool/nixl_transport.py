"""One-sided reads between registered arenas: RDMA where there is a fabric, and UCX over TCP elsewhere."""

import asyncio
import ctypes
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from kvgrid_cache.dram.arena import Arena
from kvgrid_cache.pool.transport import Fetch, SourceChunk, TransportError
from kvgrid_cache.tasks import outlast

T = TypeVar("T")
UCX_TUNING = {
    # Over TCP, UCX copies a read through buffers of this size. These fit in a core's cache.
    "UCX_TCP_TX_SEG_SIZE": "256k",
    "UCX_TCP_RX_SEG_SIZE": "256k",
    # The polling thread would otherwise spin for as long as the progress thread holds their lock.
    "UCX_USE_MT_MUTEX": "y",
}
_MIN_POLL_S = 0.002
_MAX_POLL_S = 0.05
_POLL_GROWTH = 1.02
_PROGRESS_SLEEP_US = 10_000
"""Traffic wakes the thread sooner."""
_DEVICE = 0
"""NIXL's device number for DRAM."""

# NIXL's states of a transfer.
_IN_PROGRESS = "PROC"
_DONE = "DONE"
_FAILED = "ERR"

_Region = tuple[int, int, int]
"""An address, a size and a device, as NIXL takes them."""


class _Offer(NamedTuple):
    """Names the holder's NIXL agent, and the address of its arena."""

    agent: str
    base: int
    metadata: bytes | None
    """Sent until the reader shows that it knows this agent."""


def _start_agent(name: str) -> Any:
    for variable, value in UCX_TUNING.items():
        os.environ.setdefault(variable, value)
    import nixl

    agent = nixl.nixl_agent(name, nixl.nixl_agent_config(backends=[]))
    # The wrapper's own settings make the progress thread spin on a whole core, even when nothing moves.
    settings = nixl.nixlAgentConfig()
    settings.useProgThread = True
    settings.pthrDelay = _PROGRESS_SLEEP_US
    agent.agent = nixl.nixlAgent(name, settings)
    agent.create_backend("UCX", {})
    return agent


class NixlTransport:
    """The `Transport` that reads the holder's arena directly.

    Constructing it raises TransportError if NIXL is missing or does not work here.
    """

    name = "nixl"

    def __init__(self, arena: Arena) -> None:
        self._agent_name = f"kvgrid-{arena.ref.id}"
        self._base = arena.address
        try:
            self._agent = _start_agent(self._agent_name)
            self._registration = self._agent.register_memory([(arena.address, arena.ref.size, _DEVICE, "")], "DRAM")
            self._metadata: bytes = self._agent.get_agent_metadata()
        except ImportError as error:
            raise TransportError("NIXL is not installed: install kvgrid with its `rdma` extra") from error
        except Exception as error:
            raise TransportError(f"NIXL cannot start: {error}") from error
        self._agents: dict[str, str] = {}
        """By node: the name of the remote agent that this one is connected to."""
        self._polling: dict[str, asyncio.Lock] = {}
        self._thread = ThreadPoolExecutor(1, "kvgrid-nixl")  # an agent is not thread-safe, and connecting can block

    def greeting(self, node: str) -> str | None:
        return self._agents.get(node)

    def offer(self, chunks: Sequence[SourceChunk | None], greeting: str | None) -> _Offer:
        reader_knows_agent = greeting == self._agent_name
        return _Offer(self._agent_name, self._base, metadata=None if reader_knows_agent else self._metadata)

    async def receive(
        self, node: str, offer: _Offer, chunks: Sequence[SourceChunk | None], fetches: Sequence[Fetch]
    ) -> None:
        local: list[_Region] = []
        remote: list[_Region] = []
        for source, fetch in zip(chunks, fetches, strict=True):
            if source is not None and source.chunk.size == fetch.size and fetch.claim():
                address = ctypes.addressof(ctypes.c_char.from_buffer(fetch.buffer))
                local.append((address, fetch.size, _DEVICE))
                remote.append((offer.base + source.offset, fetch.size, _DEVICE))
        if local:
            # A read that has been posted cannot be recalled, so its slots are held until it ends, however long.
            reading = asyncio.ensure_future(self._read(node, offer, local, remote))
            try:
                await asyncio.shield(reading)
            finally:
                await outlast(reading)

    def close(self) -> None:
        """An agent that is left to the interpreter's exit can crash it."""
        self._thread.shutdown()
        for agent in self._agents.values():
            self._agent.remove_remote_agent(agent)
        self._agent.deregister_memory(self._registration)
        del self._agent

    async def _read(self, node: str, offer: _Offer, local: list[_Region], remote: list[_Region]) -> None:
        handle, state = await self._run(lambda: self._post(node, offer, local, remote))
        pause_s = _MIN_POLL_S
        async with self._polling.setdefault(node, asyncio.Lock()):  # a peer's reads end in order: watch the oldest
            while state == _IN_PROGRESS:
                state = await self._run(lambda: self._poll(node, handle))
                if state != _IN_PROGRESS:
                    break
                await asyncio.sleep(pause_s)
                pause_s = min(pause_s * _POLL_GROWTH, _MAX_POLL_S)
        await self._run(handle.release)
        if state != _DONE:
            raise TransportError("a NIXL read failed")

    async def _run(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except Exception as error:
            raise TransportError(f"NIXL: {error}") from error

    def _post(self, node: str, offer: _Offer, local: list[_Region], remote: list[_Region]) -> tuple[Any, str]:
        """Starts a read, and returns its handle and state."""
        agent = self._agent
        if self._agents.get(node) != offer.agent:
            self._forget(node)
            agent.add_remote_agent(offer.metadata)
            self._agents[node] = offer.agent
        try:
            descriptors = [agent.get_xfer_descs(side, "DRAM") for side in (local, remote)]
            handle = agent.initialize_xfer("READ", *descriptors, offer.agent)
            return handle, agent.transfer(handle)
        except Exception:
            self._forget(node)
            raise

    def _poll(self, node: str, handle: Any) -> str:
        try:
            return str(self._agent.check_xfer_state(handle))
        except Exception:  # the bindings raise for a read that has ended in failure
            self._forget(node)
            return _FAILED

    def _forget(self, node: str) -> None:
        """Drops the connection, so that the next read makes a new one."""
        if agent := self._agents.pop(node, None):
            with suppress(Exception):  # NIXL drops a disconnected agent by itself
                self._agent.remove_remote_agent(agent)
