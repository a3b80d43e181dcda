"""A node's shard: its store, the socket for its engines, its part in the pool and its entries in the index."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import msgspec

from kvgrid_cache.disk.tier import DiskTier
from kvgrid_cache.dram.arena import Arena
from kvgrid_cache.dram.tier import DramTier
from kvgrid_cache.index.feed import Feed, ShardInfo, shard_owner
from kvgrid_cache.index.publisher import FeedMark, Publisher
from kvgrid_cache.named_actor import Remote
from kvgrid_cache.policy.ghosts import Ghosts
from kvgrid_cache.policy.slots import SlotTable
from kvgrid_cache.pool.messages import PeerApi
from kvgrid_cache.shard.default_budgets import default_disk, default_dram
from kvgrid_cache.shard.pins import Pin, Pins
from kvgrid_cache.shard.pool_member import PoolConfig, PoolMember
from kvgrid_cache.shard.results import FlushResult, ForgetResult, PinResult
from kvgrid_cache.shard.server import EngineServer
from kvgrid_cache.tasks import Background
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.epochs import Epochs
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.protocol import socket_address
from kvgrid_cache.types.status import CacheStatus, SpreadCounts, TierStatus

_HOUSEKEEPING_S = 0.5


class ShardConfig(msgspec.Struct, frozen=True):
    """What a shard is started with. A budget of None is sized from the machine."""

    app: str
    node: str
    directories: tuple[str, ...]
    dram_bytes: int | None
    disk_bytes: int | None
    io_threads: int
    pool: PoolConfig | None = None
    """None where there is no Redis, and so no other node."""
    daily_writes: int | None = None
    simulated_read_rate: int | None = None


class SizingHints(msgspec.Struct, frozen=True):
    """What only the supervisor knows about a node. Unlike a change of config, a change here restarts no shard."""

    shards_on_machine: int = 1
    last_arena_bytes: int = 0


def _budgets(config: ShardConfig, directories: list[Path], hints: SizingHints) -> tuple[int, int]:
    """The bytes of DRAM and of disk."""
    dram = config.dram_bytes
    if dram is None:
        dram = default_dram(hints.shards_on_machine, hints.last_arena_bytes)
    disk = config.disk_bytes
    if disk is None:
        disk = default_disk(directories, hints.shards_on_machine)
    return dram, disk


def _fill(tables: list[SlotTable]) -> TierStatus:
    by_tenant = sum((table.ledger.held for table in tables), Counter[bytes]())
    return {
        "capacity_bytes": sum(table.capacity for table in tables),
        "used_bytes": sum(table.used_bytes for table in tables),
        "chunks": sum(len(table.published) for table in tables),
        "kept_bytes": sum(table.pinned_bytes for table in tables),
        "by_tenant": {tag.hex(): held for tag, held in by_tenant.items()},
        "evictions": sum(table.evictions for table in tables),
    }


class Shard:
    def __init__(
        self,
        config: ShardConfig,
        feed: Feed,
        connect: Callable[[str], Remote[PeerApi]],
        hints: SizingHints | None = None,
    ) -> None:
        """Blocks while it reserves the arena and reads the drives' headers."""
        self.config, self._ghosts = config, Ghosts()
        self._publisher = Publisher(feed, shard_owner(config.node), self._info, self._holdings)
        directories = [Path(directory).expanduser() for directory in config.directories]
        dram_bytes, disk_bytes = _budgets(config, directories, hints or SizingHints())
        disk = DiskTier(
            directories,
            disk_bytes,
            config.io_threads,
            partial(self._note, Tier.DISK),
            config.daily_writes,
            config.simulated_read_rate,
        )
        self.id = disk.drives[0].manifest.shard if disk.drives else secrets.token_hex(6)
        with ExitStack() as opened:
            opened.callback(disk.close)
            arena = Arena.create(dram_bytes)
            opened.callback(arena.close)
            dram = DramTier(arena, partial(self._note, Tier.DRAM))
            self.pool = PoolMember(
                config.pool or PoolConfig(), config.node, self.id, (dram, disk), self._ghosts, feed, connect
            )
            opened.pop_all()
        self.store = self.pool.store
        tables = [dram, *(drive.table for drive in disk.drives)]
        self.pins, self._saving_pins = Pins(tables, disk.drives[0].directory if disk.drives else None), asyncio.Lock()
        self._server = EngineServer(self.store)
        self._background = Background()

    async def serve(self, epochs: Epochs) -> None:
        """Catches up on the clears it missed, and only then lets anyone in."""
        self.store.advance_epochs(epochs)
        await self._server.listen(socket_address(self.config.app, self.config.node))
        self._background.spawn(self._publisher.run())
        self._background.spawn(self._keep_house())
        if self.config.pool is not None:
            self.pool.join()

    async def catch_up(self, epochs: Epochs) -> FeedMark | None:
        """Applies and saves clears. Raises OSError, and tries again next time, if a drive cannot record them."""
        self.store.advance_epochs(epochs)
        await asyncio.gather(*(drive.settle() for drive in self.store.disk.drives))
        return await self._publisher.sync()

    async def forget(self, keys: list[bytes]) -> ForgetResult:
        held = await self.store.forget(keys)
        self.pool.placement.forget(keys)
        return ForgetResult(held, await self._publisher.sync())

    async def set_pin(self, name: str, pin: Pin | None) -> PinResult:
        """Returns the pin that had this name, and which of the new one's chunks are pinned here."""
        before = self.pins.set(name, pin)
        async with self._saving_pins:
            await asyncio.to_thread(self.pins.save)
        return PinResult(before, [self.pins.is_pinned(key) for key in pin.keys] if pin else [])

    async def flush(self) -> FlushResult:
        """Returns the writes dropped since this shard started, and how far the index must get to show the rest."""
        await self.store.flush()
        return FlushResult(self.store.writes.dropped, await self._publisher.sync())

    async def set_draining(self, draining: bool) -> FeedMark | None:
        """A draining shard takes no new chunks onto its disk, and still serves those it has."""
        placement = self.pool.placement
        placement.refresh()
        if draining and self.store.disk.drives and not placement.home_nodes - {self.config.node}:
            raise SetupError("No other node has a disk that could take this one's chunks.")
        placement.draining = draining
        placement.refresh()
        return await self._publisher.sync()

    async def spread(self) -> SpreadCounts:
        await self.store.flush()
        return await self.pool.mover.spread()

    def status(self) -> CacheStatus:
        store, drives = self.store, self.store.disk.drives
        engines = self._server.status()
        problems = [f"{drive.directory}: {drive.error}" for drive in drives if drive.error]
        if self._publisher.error:
            problems.append(f"index: {self._publisher.error}")
        if store.writes.is_behind:
            problems.append("writes are falling behind: a drive or a link is slow")
        return {
            "id": self.id,
            "node": self.config.node,
            "problems": problems,
            "dram": _fill([store.dram]),
            "disk": {
                **_fill([drive.table for drive in drives]),
                "direct_io": all(drive.file.direct for drive in drives),
                "corrupt_chunks": sum(drive.corrupt for drive in drives),
                "last_corrupt_at": max((drive.corrupt_at for drive in drives), default=0.0) or None,
                "writes_over_budget": store.disk.write_budget.refused,
                "read_bytes_per_s": store.disk.meter.rate,
            },
            "io": {
                "disk_read": store.disk.meter.totals.status(),
                "disk_write": store.disk.written.status(),
                "remote_read": self.pool.inbound.totals.status(),
            },
            "pins": {name: pin.until for name, pin in self.pins.by_name.items()},
            "writes": {"done": store.writes.written, "pending": store.dram.unwritten, "dropped": store.writes.dropped},
            "reads_in_flight": len(store.stager),
            "pinned_slots": store.dram.in_use - engines["write_slots"],
            **engines,
            **self.pool.status(),
        }

    async def close(self) -> None:
        await self._server.close()
        await self._background.close()
        await self._publisher.leave()
        await self.pool.close()
        await self.store.close()

    def _note(self, tier: Tier, key: bytes, held: bool) -> None:
        self._publisher.note(tier, key, held)
        if not held:
            self._ghosts.add([key])

    def _info(self) -> ShardInfo:
        meters = {Tier.DISK.value: self.store.disk.meter, Tier.REMOTE.value: self.pool.inbound}
        rates = {tier: rate for tier, meter in meters.items() if (rate := meter.rate)}
        return ShardInfo(self.config.node, self.id, self.pool.placement.weight, rates)

    def _holdings(self) -> dict[Tier, Iterable[bytes]]:
        return {Tier.DRAM: self.store.dram.published, Tier.DISK: self.store.disk}

    async def _keep_house(self) -> None:
        while True:
            await asyncio.sleep(_HOUSEKEEPING_S)
            self._server.reap()
            self.store.writes.shed()
            self.pins.expire()
            self.pool.keep_house()
