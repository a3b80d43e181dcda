"""Helpers for tests of the cache that need no Ray and no vLLM."""

import asyncio
import hashlib
import random
import secrets
import shutil
import socket
import subprocess
import time

from kvgrid_cache.disk.tier import DiskTier
from kvgrid_cache.dram.arena import Arena
from kvgrid_cache.dram.tier import DramTier
from kvgrid_cache.policy.ghosts import Ghosts
from kvgrid_cache.shard.store import Store
from kvgrid_cache.types.chunk import Chunk, page_aligned
from kvgrid_cache.types.keys import NO_PARENT, tenant_tag
from kvgrid_cache.types.protocol import Grant, Stage

SIZE = 16384
MIB = 1 << 20


def keys_of(name, count):
    return [hashlib.sha256(f"{name}/{depth}".encode()).digest() for depth in range(count)]


def payload(key, size=SIZE):
    return random.Random(key).randbytes(size)


def chunk_of(keys, depth, size=SIZE, epoch=0, tenant="default"):
    return Chunk(keys[depth], keys[depth - 1] if depth else NO_PARENT, depth, size, tenant_tag(tenant), bytes(8), epoch)


def stage_request(keys, size=SIZE, first=0, deadline_s=5.0, prefill=None, **options):
    return Stage(secrets.randbits(62), list(keys), first, size, 256, deadline_s, prefill, **options)


def open_store(directories, dram=MIB, disk=4 * MIB, daily_writes=None):
    dram_tier = DramTier(Arena.create(dram), lambda *_: None)
    try:
        disk_tier = DiskTier(directories, disk, 4, lambda *_: None, daily_writes)
    except BaseException:
        dram_tier.arena.close()
        raise
    return Store(dram_tier, disk_tier, [disk_tier], Ghosts())


async def put(store, keys, size=SIZE, tenant="default"):
    """Stores a prefix as an engine would: asks what is held, then fills and commits one slot at a time."""
    staged, _ = await store.stage(stage_request(keys, size, first=len(keys)))
    for depth, tier in enumerate(staged.tiers):
        if tier is None:
            for slot in await store.grant(Grant(1, size, 1, staged.used_at)):
                store.dram.buffer(slot)[:size] = payload(keys[depth], size)
                store.commit(slot, chunk_of(keys, depth, size, staged.epoch, tenant), staged.used_at)


async def get(store, keys, size=SIZE, **options):
    """Restores a prefix, checks every byte that was called a hit, and returns the shard's answer."""
    staged, slots = await store.stage(stage_request(keys, size, **options))
    try:
        for position, offset in zip(staged.positions, staged.offsets, strict=True):
            key = keys[position]
            assert bytes(store.dram.arena.view(offset, page_aligned(size))[:size]) == payload(key, size)
    finally:
        store.stager.release(slots)
    return staged


async def eventually(condition, timeout_s=20):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.005)


def wait_for(condition, timeout_s=60, pause_s=0.1):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause_s)
    return result


def disk_usage(directory):
    return int(subprocess.check_output(["du", "-sB1", directory]).split()[0])


class RedisServer:
    """A redis-server on a Unix socket, which a test may stop and start again."""

    def __init__(self, directory, *options):
        assert shutil.which("redis-server"), "redis-server is not on PATH; `make test` installs it"
        self.socket = directory / "r.sock"
        self.url = f"unix://{self.socket}"
        self._command = ["redis-server", "--port", "0", "--unixsocket", self.socket, "--save", "", *options]
        self.start()

    def start(self):
        self.socket.unlink(missing_ok=True)
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL, cwd=self.socket.parent)
        wait_for(self._listens, pause_s=0.005)

    def _listens(self):
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.socket)) == 0

    def stop(self):
        self.process.kill()
        self.process.wait()
