"""A node's shard: its store, the socket for its engines, its part in the pool and its entries in the index."""

import asyncio
import secrets
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import msgspec

from kvgrid_cache.disk.format import SHARD_ID_BYTES
from kvgrid_cache.disk.simulated_speed import SimulatedSpeed
from kvgrid_cache.disk.tier import DiskTier
from kvgrid_cache.dram.arena import Arena, require_shared_memory
from kvgrid_cache.dram.tier import DramTier
from kvgrid_cache.index.feed import SHARED, Feed, ShardInfo, shard_owner
from kvgrid_cache.index.publisher import FeedMark, Publisher
from kvgrid_cache.policy.allocator import Chore
from kvgrid_cache.policy.ghosts import Ghosts
from kvgrid_cache.policy.lower_tier import LowerTier
from kvgrid_cache.pool.peer_table import Connect
from kvgrid_cache.shard.default_budgets import default_disk, default_dram, require_memory
from kvgrid_cache.shard.drain import Drain
from kvgrid_cache.shard.fetch_server import FetchServer
from kvgrid_cache.shard.local_chunks import LocalChunks
from kvgrid_cache.shard.mover import Mover
from kvgrid_cache.shard.orders import Order, PinOrder, Version
from kvgrid_cache.shard.pins import Pin, Pins
from kvgrid_cache.shard.pool_member import PoolConfig, PoolMember
from kvgrid_cache.shard.report import ShardReport
from kvgrid_cache.shard.results import FlushResult, ForgetResult, PinResult
from kvgrid_cache.shard.server import EngineServer
from kvgrid_cache.shard.store import Store
from kvgrid_cache.shard.tier_status import disk_status, tier_status
from kvgrid_cache.shard.upkeep import Upkeep
from kvgrid_cache.shared.tier import SharedConfig, SharedTier
from kvgrid_cache.tasks import Background
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.epochs import Epochs
from kvgrid_cache.types.protocol import socket_address
from kvgrid_cache.types.status import CacheStatus, SpreadCounts

_HOUSEKEEPING_INTERVAL_S = 0.5
_SWEEP_WAIT_S = 5.0
"""A clear holds at once. If sweeping it takes longer than this, the index lists cleared chunks for a while."""


class ShardConfig(msgspec.Struct, frozen=True):
    """What a shard is started with. Running shards unpickle it, so it stays in this module."""

    app: str
    node: str
    directories: tuple[str, ...]
    dram_bytes: int | None
    disk_bytes: int | None
    """This and `dram_bytes` are sized from the machine if they are None."""
    io_threads: int
    pool: PoolConfig | None = None
    """None where there is no Redis, and so no other node."""
    daily_writes: int | None = None
    simulated_read_rate: int | None = None
    shared: SharedConfig | None = None


class SizingHints(msgspec.Struct, frozen=True):
    """What only the supervisor knows about a node. Unlike a change of config, a change here restarts no shard."""

    shards_on_machine: int = 1
    last_arena_bytes: int = 0


class Shard:
    """Builds the parts of one node's cache and runs them. `ShardApi` describes the methods that the actor passes on.

    It is built on a worker thread. After that, only the actor's event loop may call it.
    """

    def __init__(self, config: ShardConfig, feed: Feed, connect: Connect, hints: SizingHints | None = None) -> None:
        """Blocks while it reserves the arena and opens the drives."""
        self.config = config
        self._ghosts = Ghosts()
        self._publisher = Publisher(feed, shard_owner(config.node), self._info, self._holdings)
        hints = hints or SizingHints()
        dram_bytes = config.dram_bytes
        if dram_bytes is None:
            dram_bytes = default_dram(hints.shards_on_machine, hints.last_arena_bytes)
        require_shared_memory(dram_bytes)
        require_memory(dram_bytes)
        local_chunks = LocalChunks()
        self.shared = self._open_shared(local_chunks)
        disk = self._open_disk(hints)
        self.id = disk.drives[0].manifest.shard if disk.drives else secrets.token_hex(SHARD_ID_BYTES)
        with ExitStack() as on_failure:
            on_failure.callback(disk.close)
            arena = Arena.create(dram_bytes)
            on_failure.callback(arena.close)
            dram = DramTier(arena, partial(self._on_change, Tier.DRAM))
            self.pool = PoolMember(
                config.pool or PoolConfig(),
                node=config.node,
                shard=self.id,
                arena=arena,
                disk=disk,
                epochs=lambda: self.store.epochs,
                ghosts=self._ghosts,
                feed=feed,
                connect=connect,
            )
            lower_tiers: list[LowerTier] = [self.pool.tier]  # nearest first
            if self.shared is not None:
                lower_tiers.append(self.shared)
            self.store: Store = Store(dram, disk, lower_tiers, self._ghosts)
            local_chunks.store = self.store
            on_failure.pop_all()
        self.fetch_server = FetchServer(self.store, self.pool.transports.by_name, self.pool.config.in_flight_bytes)
        self.mover = Mover(self.store, self.pool.tier, self.pool.peers)
        tables = [dram, *(drive.table for drive in disk.drives)]
        self.pins = Pins(tables, directory=disk.drives[0].directory if disk.drives else None)
        self._upkeep = Upkeep(tables, self._pause)
        self._saving_orders = asyncio.Lock()
        self._engine_server = EngineServer(self.store)
        self._background = Background()
        self.drain = Drain(config.node, self.id, self.store, self.pool, self.mover, self._background)

    async def serve(self, epochs: Epochs) -> None:
        """Applies the clears that it missed, and only then accepts engines and peers."""
        self.store.advance_epochs(epochs)
        await self._engine_server.listen(socket_address(self.config.app, self.config.node))
        self._background.spawn(self._publisher.run())
        self._background.spawn(self.store.disk.reopen(self._pause))
        self._background.spawn(self._upkeep.run())
        self._background.spawn(self._run_housekeeping())
        if self.shared is not None:
            self.shared.start()
        if self.config.pool is not None:
            self.pool.join()
            if self.config.pool.copies > 1:
                self._background.spawn(self.mover.maintain_copies())

    async def catch_up(self, epochs: Epochs) -> FeedMark | None:
        """Raises OSError, and tries again next time, if a drive or the shared tier cannot record the clears."""
        self.store.advance_epochs(epochs)
        await asyncio.gather(*(drive.save_clears() for drive in self.store.disk.drives))
        with suppress(TimeoutError):
            async with asyncio.timeout(_SWEEP_WAIT_S):
                await self._upkeep.finish(Chore.SWEEP)
        if self.shared is not None:
            await self.shared.save_clears()
        return await self._publisher.sync()

    async def forget(self, keys: list[bytes]) -> ForgetResult:
        chunks = await self.store.forget(keys)
        return ForgetResult(chunks, mark=await self._publisher.sync())

    async def set_pin(self, name: str, pin: Pin | None) -> PinResult:
        previous = self.pins.set(name, pin)
        await self._save_orders(pins=True)
        return PinResult(previous, await self._are_pinned(pin.keys if pin else []))

    async def take_pin(self, name: str, order: PinOrder) -> list[bool]:
        await self._save_orders(pins=self.pins.merge({name: order}))
        return await self._are_pinned(order.keys)

    def check_in(self, is_leaving: bool, may_leave: Collection[str]) -> ShardReport:
        return ShardReport(
            shard=self.id,
            has_disk=bool(self.store.disk.drives),
            orders_digest=self.pins.orders.digest ^ self.drain.orders.digest,
            drain=self.drain.follow(is_leaving, may_leave),
        )

    def order_versions(self) -> dict[str, Version]:
        return self.pins.orders.versions() | self.drain.orders.versions()

    async def exchange_orders(self, orders: Mapping[str, Order], versions: Mapping[str, Version]) -> dict[str, Order]:
        pins = {name: order for name, order in orders.items() if isinstance(order, PinOrder)}
        drains = {name: order for name, order in orders.items() if name not in pins}
        await self._save_orders(pins=self.pins.merge(pins), drains=self.drain.merge(drains))
        return {**self.pins.orders.newer_than(versions), **self.drain.orders.newer_than(versions)}

    async def flush(self) -> FlushResult:
        await self.store.flush()
        if self.shared is not None:
            await self.shared.flush()
        return FlushResult(self.store.writes.dropped, mark=await self._publisher.sync())

    async def set_draining(self, draining: bool) -> FeedMark | None:
        self.drain.set(draining)
        await self._save_orders(drains=True)
        return await self._publisher.sync()

    async def spread(self) -> SpreadCounts:
        return await self.drain.spread()

    def status(self) -> CacheStatus:
        store = self.store
        engines = self._engine_server.status()
        status: CacheStatus = {
            "id": self.id,
            "node": self.config.node,
            "problems": self._problems(),
            "dram": tier_status([store.dram]),
            "disk": disk_status(store.disk),
            "io": {
                "disk_read": store.disk.meter.totals.status(),
                "disk_write": store.disk.written.status(),
                "remote_read": self.pool.inbound.totals.status(),
            },
            "pins": {name: pin.until for name, pin in self.pins.by_name.items()},
            "writes": {"done": store.writes.written, "pending": store.dram.unwritten, "dropped": store.writes.dropped},
            "reads_in_flight": len(store.stager),
            "pinned_slots": store.dram.in_use - engines["write_slots"],
            **engines,  # type: ignore[typeddict-item]  # mypy looks for `shared` in it
            "draining": self.pool.tier.draining,
            "loans": len(self.fetch_server),
            "transports": list(self.pool.transports.by_name),
            "nixl_error": self.pool.transports.nixl_error,
            "peers": self.pool.peers.status(),
        }
        if self.shared is not None:
            status["shared"] = self.shared.status()
        return status

    async def close(self) -> None:
        await self._engine_server.close()
        await self._background.close()
        await self._publisher.leave()
        await self.pool.close()
        if self.shared is not None:
            await self.shared.stop()
        await self.store.close()

    async def _save_orders(self, pins: bool = False, drains: bool = False) -> None:
        """With nothing to save, it still waits for a save that is under way."""
        async with self._saving_orders:
            if pins:
                await asyncio.to_thread(self.pins.save)
            if drains:
                await asyncio.to_thread(self.drain.orders.save)

    async def _are_pinned(self, keys: list[bytes]) -> list[bool]:
        await self._upkeep.finish(Chore.PIN)
        return [self.pins.is_pinned(key) for key in keys]

    def _open_disk(self, hints: SizingHints) -> DiskTier:
        directories = [Path(directory).expanduser() for directory in self.config.directories]
        budget = self.config.disk_bytes
        if budget is None:
            budget = default_disk(directories, hints.shards_on_machine)
        return DiskTier(
            directories,
            budget,
            threads=self.config.io_threads,
            on_change=partial(self._on_change, Tier.DISK),
            on_changes=self._on_disk_changes,
            daily_writes=self.config.daily_writes,
            simulated_read_rate=self.config.simulated_read_rate,
        )

    def _open_shared(self, local_chunks: LocalChunks) -> SharedTier | None:
        """Does no I/O, so a mount that hangs does not delay the start."""
        config = self.config
        if config.shared is None:
            return None
        throttle = SimulatedSpeed(config.simulated_read_rate).read if config.simulated_read_rate else None
        return SharedTier(config.shared, local_chunks, config.io_threads, throttle)

    def _problems(self) -> list[str]:
        problems = [problem for drive in self.store.disk.drives for problem in drive.problems()]
        if self._publisher.error:
            problems.append(f"index: {self._publisher.error}")
        if self.store.writes.is_behind:
            problems.append("writes are falling behind: a drive or a link is slow")
        if self.shared is not None:
            problems += self.shared.problems()
        return problems

    def _on_change(self, tier: Tier, key: bytes, held: bool) -> None:
        self._publisher.note(tier, key, held)
        if not held:
            self._ghosts.add([key])

    def _on_disk_changes(self, keys: bytes, held: bool) -> None:
        self._publisher.note_many(Tier.DISK, keys, held)
        if not held:
            self._ghosts.add_joined(keys)

    async def _pause(self) -> None:
        await self._publisher.wait_for_room()
        await asyncio.sleep(0)

    def _info(self) -> ShardInfo:
        meters = {Tier.DISK: self.store.disk.meter, Tier.REMOTE: self.pool.inbound}
        rates = {}
        for tier, meter in meters.items():
            if rate := meter.rate:
                rates[tier.value] = rate
        if self.shared is not None and (rate := self.shared.rate):
            rates[SHARED] = rate
        reopening = not self.store.disk.reopened.is_set()
        return ShardInfo(self.config.node, self.id, self.pool.tier.weight, rates, reopening)

    def _holdings(self) -> dict[Tier, Iterable[bytes]]:
        return {Tier.DRAM: self.store.dram.published, Tier.DISK: self.store.disk.key_batches()}

    async def _run_housekeeping(self) -> None:
        while True:
            await asyncio.sleep(_HOUSEKEEPING_INTERVAL_S)
            self._engine_server.reap()
            self.store.writes.shed()
            self.pins.expire()
            self.drain.orders.forget_old()
            self.pool.tier.refresh()
            self.fetch_server.expire()
