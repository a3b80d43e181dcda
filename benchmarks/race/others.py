"""The contestants other than kvgrid, each in worker processes."""

import tempfile
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from benchmarks.race import disk_roles, network_roles
from benchmarks.race.rounds import Contestant, Fetched
from benchmarks.race.worker import Ready, Setup, Worker
from tests.e2e.network import Host


class System(NamedTuple):
    """How to start a contestant."""

    name: str
    reader: Callable[[Setup], Ready]
    holder: Callable[[Setup], Ready] | None = None
    environment: Mapping[str, str] = {}
    spins: bool = False
    """Whether it keeps a core busy while idle. It is then paused during the others' turns."""


BETWEEN_NODES = [
    System("raw", network_roles.raw_tcp_reader, network_roles.raw_tcp_holder),
    System("mooncake", network_roles.mooncake_reader, network_roles.mooncake_holder, network_roles.MOONCAKE_TUNING),
    *(
        System("lmcache", network_roles.lmcache_reader, network_roles.lmcache_holder, tuning, spins=True)
        for tuning in network_roles.LMCACHE_TUNINGS
    ),
]
FROM_DISK = [
    System("raw", disk_roles.raw_disk),
    System("lmcache", disk_roles.lmcache_disk),
    System("vllm", disk_roles.vllm_disk),
]
INSTALLED_APART = ("mooncake", "lmcache")


async def start(
    system: System, setup: Setup, reader_host: Host, holder_host: Host, stack: AsyncExitStack
) -> list[Contestant]:
    """Its processes end with `stack`."""
    setup = replace(setup, directory=tempfile.mkdtemp(dir=setup.directory))
    workers: list[Worker] = []

    def start_worker(role: Callable[[Setup], Ready], host: Host) -> Worker:
        environment = {"MC_TCP_BIND_ADDRESS": host.address, "UCX_TLS": "tcp", "UCX_NET_DEVICES": "eth0"}
        worker = Worker(role, setup, host, {**environment, **system.environment})
        stack.callback(worker.stop)
        workers.append(worker)
        return worker

    if system.holder is not None:
        _, address = await start_worker(system.holder, holder_host).ready()
        setup = replace(setup, holder=address)
    reader = start_worker(system.reader, reader_host)
    ways, _ = await reader.ready()
    paused = workers if system.spins else []
    for worker in paused:
        worker.pause()
    target = setup.prefix.target()

    @asynccontextmanager
    async def fetch(way: str) -> AsyncIterator[Fetched]:
        with ExitStack() as running:
            for worker in paused:
                running.enter_context(worker.resumed())
            seconds = await reader.fetch(way)
        yield Fetched(seconds, target.chunks)

    return [Contestant(system.name, way, partial(fetch, way)) for way in ways]
