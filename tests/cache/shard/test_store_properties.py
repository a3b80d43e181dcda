"""Random puts, gets, clears, damage, crashes and restarts. `get` checks every byte that is called a hit."""

import asyncio
import os
import random
import threading
import time
from collections import Counter

import pytest

from kvgrid_cache.disk import format as disk_format
from kvgrid_cache.disk.slot_file import SlotFile
from tests.support import MIB, SIZE, disk_usage, eventually, get, keys_of, put

SIZES = (4096, 20000, 65536)
DIRECTORIES = ("a", "b")


class Crash:
    """Lets some writes through, tears the next at a sector, and loses all after it, while reporting success."""

    def __init__(self, monkeypatch, rng):
        self.rng, self.countdown, self.happened = random.Random(rng.random()), None, False
        self._lock = threading.Lock()
        pwritev, save_manifest = os.pwritev, disk_format.save_manifest

        def write(fd, buffers, offset):
            if self._survives():
                return pwritev(fd, buffers, offset)
            whole = b"".join(map(bytes, buffers))
            with self._lock, open(f"/proc/self/fd/{fd}", "r+b") as file:  # noqa: PTH123
                for start in range(0, len(whole), 512) if not self.happened else ():
                    if self.rng.random() < 0.7:
                        os.pwrite(file.fileno(), whole[start : start + 512], offset + start)
                self.happened = True
            return len(whole)

        monkeypatch.setattr(os, "pwritev", write)
        monkeypatch.setattr(disk_format, "save_manifest", lambda *args: self._survives() and save_manifest(*args))

    def _survives(self):
        with self._lock:
            if self.countdown is not None:
                self.countdown -= 1
            return self.countdown is None or self.countdown >= 0


@pytest.mark.parametrize("seed", range(12))
async def test_the_store_never_returns_wrong_bytes_or_exceeds_a_cap(stores, tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    crash = Crash(monkeypatch, rng)
    prefixes = [(keys_of(index, rng.randint(1, 12)), rng.choice(SIZES)) for index in range(30)]
    budgets = {"dram": MIB // 2, "disk": 2 * MIB}
    store = await stores(DIRECTORIES, **budgets)
    unseen, epoch, disk_hits, evictions = {key for keys, _ in prefixes for key in keys}, 0, 0, 0
    for _ in range(250):
        keys, size = rng.choice(prefixes)
        action = rng.choices(("put", "get", "crash", "damage", "clear", "resize"), (50, 40, 5, 3, 0.5, 1))[0]
        if action == "put":
            await put(store, keys, size)
            unseen -= set(keys)
        elif action == "get":
            staged = await get(store, keys, size)
            assert not unseen & set(keys[: len(staged.offsets)])
            disk_hits += staged.tiers[: len(staged.offsets)].count("disk")
        elif action == "damage":
            with rng.choice(store.disk.drives).file.path.open("r+b") as file:
                os.pwrite(file.fileno(), rng.randbytes(8), rng.randrange(os.fstat(file.fileno()).st_size - 8))
        elif action == "clear":
            epoch += 1
            store.advance_epochs({"dram": epoch, "disk": epoch})
            await store.flush()
            unseen = {key for keys, _ in prefixes for key in keys}
        else:
            if action == "crash":
                crash.countdown = rng.randrange(6)
                await put(store, keys, size)
                unseen -= set(keys)
                await store.writes.drain()
            else:
                budgets["disk"] = rng.choice((1, 2, 3)) * MIB
            evictions += sum(drive.table.evictions for drive in store.disk.drives)
            store = await stores(DIRECTORIES, **budgets)
            crash.countdown, crash.happened = None, False
        assert store.dram.used_bytes <= budgets["dram"]
        assert sum(drive.file.path.stat().st_size for drive in store.disk.drives) <= budgets["disk"]
    await store.flush()
    assert sum(disk_usage(tmp_path / name) for name in DIRECTORIES) <= budgets["disk"]
    await eventually(lambda: store.dram.in_use == store.stager.leased == 0)
    assert disk_hits > 0
    assert evictions + sum(drive.table.evictions for drive in store.disk.drives) > 0


@pytest.mark.parametrize("seed", range(4))
async def test_requests_that_overlap_time_out_and_are_cancelled_get_only_their_own_bytes(stores, monkeypatch, seed):
    rng, read = random.Random(seed), SlotFile.read_payload
    monkeypatch.setattr(SlotFile, "read_payload", lambda *arguments: time.sleep(0.002) or read(*arguments))
    store, prefixes = await stores(dram=7 * SIZE), [keys_of(index, 4) for index in range(3)]
    for keys in prefixes:
        await put(store, keys)
        await store.flush()
    outcomes = Counter()

    async def client():
        for _ in range(150):
            keys = rng.choice(prefixes)
            if slot := store.dram.published.get(rng.choice(keys)):
                store.dram.discard(slot)
            try:
                async with asyncio.timeout(rng.choice((0.001, 5))):
                    outcomes[(await get(store, keys, deadline_s=rng.choice((0.001, 5)))).shortfall] += 1
            except TimeoutError:
                outcomes["cancelled"] += 1

    await asyncio.gather(*(client() for _ in range(4)))
    await eventually(lambda: store.dram.in_use == store.stager.leased == 0)
    assert all(outcomes[outcome] for outcome in (None, "deadline", "cancelled"))
