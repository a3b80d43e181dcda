"""Takes a shard with a full, large drive through all that it does, and watches its memory and its event loop."""

import asyncio
import gc
import re
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.made_up_drive import PREFIX_CHUNKS, TENANTS, MadeUpDrive
from benchmarks.shards import IO_THREADS, Reader, reading_from
from kvgrid_cache.index.address import IndexAddress
from kvgrid_cache.policy.allocator import Chore
from kvgrid_cache.policy.quotas import Quota
from kvgrid_cache.shard.actor import CacheShard
from kvgrid_cache.shard.node import ShardConfig
from kvgrid_cache.shard.pins import Pin
from kvgrid_cache.types.chunk import PAGE_BYTES, Tier
from kvgrid_cache.types.epochs import tenant_scope
from tests.support import chunk_of, eventually, keys_of

_MAX_BYTES_PER_CHUNK = 200
_MAX_START_S = 10.0
_MAX_STALL_S = 0.05
_TICK_S = 0.002
_TICKS_PER_MEMORY_SAMPLE = 25
_ARENA_CHUNKS = 32_768
"""As many as 1 TiB of DRAM holds of Llama 8B's."""
_PROMPT_CHUNKS = 4000
"""A prompt of a million tokens."""
_CHUNKS_PER_COMMIT = 64
"""What an engine computes in a step of 16,384 tokens."""
_PINS = 10
_WRITES = 5000
_DRAIN_S = 3.0
_TIMEOUT_S = 3600


class Phase(NamedTuple):
    """One thing that the shard did."""

    seconds: float
    longest_stall_s: float
    longest_work_s: float
    """The most CPU time that the loop's thread took between two ticks. Other programs add to a stall, not to this."""
    chunks_after: int


class Figures(NamedTuple):
    """What a run measured."""

    chunks: int
    serving_after_s: float
    """From the start until a chunk has been stored and restored through the socket."""
    peak_bytes: int
    """The process's private memory at its peak, less what it took before the shard started. The arena is not in it."""
    phases: dict[str, Phase]

    def verdicts(self) -> dict[str, bool]:
        bytes_per_chunk = self.peak_bytes / self.chunks
        stall_s = max(phase.longest_stall_s for phase in self.phases.values())
        return {
            f"{bytes_per_chunk:.0f} bytes a chunk, at most {_MAX_BYTES_PER_CHUNK}": (
                bytes_per_chunk <= _MAX_BYTES_PER_CHUNK
            ),
            f"serves after {self.serving_after_s:.2f} s, at most {_MAX_START_S:g}": (
                self.serving_after_s <= _MAX_START_S
            ),
            f"longest stall {stall_s * 1e3:.0f} ms, under {_MAX_STALL_S * 1e3:g}": stall_s < _MAX_STALL_S,
        }


def _private_bytes() -> int:
    (kibibytes,) = re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def _expect(found: int, expected: int, what: str) -> None:
    if found != expected:
        raise RuntimeError(f"{found:,} {what}, and not {expected:,}")


class _Watch:
    """A timer that should fire every 2 ms. A stall is the time by which it is late."""

    def __init__(self) -> None:
        self.longest_stall_s = 0.0
        self.longest_work_s = 0.0
        self.peak_bytes = 0

    async def run(self) -> None:
        last = time.monotonic()
        last_cpu = time.thread_time()
        while True:
            for _ in range(_TICKS_PER_MEMORY_SAMPLE):
                await asyncio.sleep(_TICK_S)
                now = time.monotonic()
                self.longest_stall_s = max(self.longest_stall_s, now - last - _TICK_S)
                last = now
                cpu = time.thread_time()
                self.longest_work_s = max(self.longest_work_s, cpu - last_cpu)
                last_cpu = cpu
            self.peak_bytes = max(self.peak_bytes, _private_bytes())


class _Run:
    """The shard's actor class, in this process, with its publisher and a real Redis."""

    def __init__(self, drive: MadeUpDrive, redis_url: str) -> None:
        self._drive = drive
        self._arena_chunks = min(_ARENA_CHUNKS, drive.chunks // 4)
        self._prompt_chunks = min(_PROMPT_CHUNKS, drive.chunks // (4 * _PINS))
        arena_bytes = self._arena_chunks * PAGE_BYTES
        directories = (str(drive.directory),)
        self._config = ShardConfig(secrets.token_hex(), "node", directories, arena_bytes, drive.budget, IO_THREADS)
        self._index = IndexAddress(self._config.app, "benchmark", redis_url)
        self._actor = CacheShard()
        self._watch = _Watch()
        self._phases: dict[str, Phase] = {}

    async def measure(self) -> Figures:
        bytes_before = _private_bytes()
        watching = asyncio.create_task(self._watch.run())
        began = time.monotonic()
        try:
            async with self._phase("start"):
                await self._set_quotas({})
            async with reading_from(self._config, PAGE_BYTES) as reader:
                await reader.store(keys_of("first", 1))
                await reader.restore(keys_of("first", 1), Tier.DRAM)
                serving_after_s = time.monotonic() - began
                await self._run_phases(reader)
        finally:
            watching.cancel()
            await self._actor.stop()
            gc.unfreeze()
        return Figures(self._drive.chunks, serving_after_s, self._watch.peak_bytes - bytes_before, self._phases)

    async def _run_phases(self, reader: Reader) -> None:
        steps: dict[str, Callable[[], Awaitable[object]]] = {
            "reopen and publish": lambda: self._reopen(reader),
            "fill the arena": lambda: self._fill_arena(reader),
            "evict": self._evict,
            "pin": self._pin,
            "collect garbage": self._collect_garbage,
            "lower a quota": self._lower_quota,
            "evict a prompt": self._evict_prompt,
            "drain": self._drain,
            "purge a tenant": lambda: self._actor.catch_up({tenant_scope(self._largest_tenant()): 1}),
            "clear both tiers": self._clear,
        }
        for name, step in steps.items():
            async with self._phase(name):
                await step()
                await self._actor.flush()

    @asynccontextmanager
    async def _phase(self, name: str) -> AsyncIterator[None]:
        began = time.monotonic()
        yield
        status = self._actor._shard.status()
        if status["problems"]:
            raise RuntimeError(f"the shard has problems: {status['problems']}")
        await asyncio.sleep(2 * _TICK_S)
        watch = self._watch
        phase = Phase(time.monotonic() - began, watch.longest_stall_s, watch.longest_work_s, status["disk"]["chunks"])
        watch.longest_stall_s = 0.0
        watch.longest_work_s = 0.0
        self._phases[name] = phase
        stall = f"longest stall {phase.longest_stall_s * 1e3:3.0f} ms, {phase.longest_work_s * 1e3:3.0f} ms of CPU"
        print(f"{name:20}{phase.seconds:7.1f} s, {stall}; {phase.chunks_after:,} chunks on disk", flush=True)

    def _largest_tenant(self) -> bytes:
        held = self._actor._shard.store.disk.drives[0].table.ledger.held
        return max(reversed(TENANTS), key=held.__getitem__)  # the first ones have the most pins

    async def _set_quotas(self, quotas: dict[bytes, Quota]) -> None:
        await self._actor.ensure(self._config, self._index, code_version="", epochs={}, quotas=quotas)

    async def _reopen(self, reader: Reader) -> None:
        disk = self._actor._shard.store.disk
        while not disk.reopened.is_set():
            await reader.restore(keys_of("first", 1), Tier.DRAM)
            await asyncio.sleep(0.1)
        table = disk.drives[0].table
        stored = self._actor._shard.store.disk.written.status()["transfers"]
        _expect(table.chunks + table.evictions - stored, self._drive.chunks, "chunks were found")
        head = self._drive.keys(self._drive.chunks // 2 // PREFIX_CHUNKS * PREFIX_CHUNKS, 4)
        read = await reader._replace(chunk_bytes=self._drive.chunk_bytes).restore(head, Tier.DISK)
        _expect(read, 4 * self._drive.chunk_bytes, "bytes came from the drive")

    async def _fill_arena(self, reader: Reader) -> None:
        for number in range(self._arena_chunks // _CHUNKS_PER_COMMIT + 1):
            await reader.store(keys_of(f"arena {number}", _CHUNKS_PER_COMMIT))
            await self._actor._shard.store.writes.drain()

    async def _evict(self) -> None:
        disk = self._actor._shard.store.disk
        size = self._drive.chunk_bytes
        buffer = self._actor._shard.store.dram.arena.view(0, size)  # whatever it holds, since it is never read back
        for number in range(min(_WRITES, self._drive.chunks // 10)):
            chunk = chunk_of(keys_of(number, 1), 0, size)
            _expect(await disk.write(chunk, time.time_ns(), buffer, self._drive.checksum), 1, "chunks were written")

    async def _pin(self) -> None:
        for number in range(_PINS):
            keys = self._drive.keys(number * self._prompt_chunks, self._prompt_chunks)
            await self._actor.set_pin(str(number), Pin(keys, until=time.time() + _TIMEOUT_S))

    async def _collect_garbage(self) -> None:
        gc.collect()

    async def _lower_quota(self) -> None:
        """By a fiftieth. The tenant that has filled the arena gets a quota there too, which it does not exceed."""
        store = self._actor._shard.store
        held = store.disk.drives[0].table.ledger.held
        tenant = self._largest_tenant()
        limit = held[tenant] * 49 // 50
        arena_tenant = chunk_of(keys_of("any", 1), 0).tenant
        await self._set_quotas({tenant: Quota(None, limit), arena_tenant: Quota(store.dram.capacity, None)})
        await eventually(lambda: held[tenant] <= limit, _TIMEOUT_S)

    async def _evict_prompt(self) -> None:
        result = await self._actor.forget(self._drive.keys(0, self._prompt_chunks))
        if not result.chunks:
            raise RuntimeError("the prompt was not there")

    async def _drain(self) -> None:
        """With no peer, a drain orders the chunks and looks at each. It is stopped once it has ordered them."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._actor.spread(), _DRAIN_S * max(1, self._drive.chunks / 5e6))

    async def _clear(self) -> None:
        await self._actor.catch_up({Tier.DRAM.value: 2, Tier.DISK.value: 2})
        await self._actor._shard._upkeep.finish(Chore.SWEEP)
        status = self._actor._shard.status()
        _expect(status["dram"]["chunks"] + status["disk"]["chunks"], 0, "chunks are left")


async def measure(drive: MadeUpDrive, redis_url: str) -> Figures:
    """Prints each phase and the verdicts. It leaves the drive empty."""
    thresholds = gc.get_threshold()
    try:
        figures = await _Run(drive, redis_url).measure()
    finally:
        gc.set_threshold(*thresholds)
    for verdict, is_met in figures.verdicts().items():
        print(f"{'met' if is_met else 'MISSED'}: {verdict}")
    return figures
