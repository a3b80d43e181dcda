"""The faults that a three-node cluster is put through. Each lasts for its `with` block."""

import os
import shutil
from collections.abc import Callable
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

from tests.e2e.three_nodes.conftest import by_node


class Victims(NamedTuple):
    """What a fault kills, of the processes that requests pass through."""

    replica: str | None = None
    gateway: bool = False


class Fault(NamedTuple):
    name: str
    prepare: Callable
    """Finds the fault's targets while the cluster is well. Returns a context manager, which gives `Victims` or None."""
    shown: bool = True
    """Whether /cache/status must come to say that something is degraded."""


def gateways(cluster):
    """Those of the head come first."""
    found = [process for host in cluster.hosts.values() for process in host.processes()]
    return [process for process in found if ":Gateway" in " ".join(command_of(process))]


def command_of(process):
    with suppress(psutil.Error):
        return process.cmdline()
    return []


@contextmanager
def paused(*processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


@contextmanager
def injected(cluster, fault, *processes):
    """See injected_faults/."""
    flags = [cluster.directory / str(process.pid) for process in processes]
    for flag in flags:
        flag.write_text(fault)
    try:
        yield
    finally:
        for flag in flags:
            flag.unlink()


@contextmanager
def once(action):
    action()
    yield


@contextmanager
def killed(process, victims=None):
    with suppress(psutil.NoSuchProcess):
        process.kill()
    yield victims


def engine_of(replica):
    return next(child for child in replica.children() if "EngineCore" in child.name())


def all_faults(cluster, rng, engine_node="b", storage_node="store", down=None):
    """The third node is spared. `storage_node` has no replica, and may be the head.

    `down` names a node that will be off meanwhile, so that the faults of shards, drives and links go to the other.
    The failovers, the shared tier's faults and the head's restart need a `ResilientCluster`.
    """
    engine_host = cluster.hosts[engine_node]
    storage_is_head = cluster.hosts[storage_node] is cluster.head

    def node():
        return rng.choice([name for name in (engine_node, storage_node) if name != down])

    def worker():
        return engine_host if storage_is_head else cluster.hosts[node()]

    def shard():
        return psutil.Process(by_node(cluster, "shards")[node()]["pid"])

    def replica():
        return psutil.Process(by_node(cluster, "replicas")[engine_node]["pid"])

    def replica_id():
        return by_node(cluster, "replicas")[engine_node]["id"]

    def gateway():
        unspared = engine_host.processes() + cluster.hosts[storage_node].processes()
        return max(gateways(cluster), key=lambda process: (process in unspared, process.create_time()))

    def supervisor():
        return next(process for process in cluster.head.processes() if process.name().startswith("ray::ShardSup"))

    def drive(fault):
        return injected(cluster, fault, shard())

    def corrupt_drive():
        with (cluster.directory / "cache" / node() / "chunks.kvg").open("r+b") as file:
            for offset in range(rng.randrange(4096, 65536), os.fstat(file.fileno()).st_size, 150_001):
                os.pwrite(file.fileno(), b"damage", offset)

    def corrupt_shared_tier():
        for path in (cluster.directory / "shared").glob("*/chunks/*[0-3]/*"):
            with suppress(FileNotFoundError), path.open("r+b") as file:
                if size := os.fstat(file.fileno()).st_size:
                    os.pwrite(file.fileno(), b"damage", size // 2)

    def lose_shared_chunks():
        for folder in (cluster.directory / "shared").glob("*/chunks/*[0-7]"):
            shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def powered_off(name, replica=None, **labels):
        host = cluster.hosts[name]
        victims = Victims(replica, gateway=not set(gateways(cluster)).isdisjoint(host.processes()))
        host.power_off()
        yield victims
        cluster.restart_node(name, **labels)

    return [
        Fault("shard killed", lambda: killed(shard())),
        Fault("shard paused", lambda: paused(shard())),
        Fault("supervisor killed", lambda: killed(supervisor()), shown=False),
        Fault("replica killed", lambda: killed(replica(), Victims(replica_id()))),
        Fault("replica paused", lambda: paused(replica())),
        Fault("engine killed", lambda: killed(engine_of(replica()), Victims(replica_id()))),
        Fault("engine paused", lambda: paused(engine_of(replica()))),
        Fault("gateway killed", lambda: killed(gateway(), Victims(gateway=True))),
        Fault("gateway paused", lambda: paused(gateway())),
        Fault("router raising", lambda: injected(cluster, "router", *gateways(cluster)), shown=False),
        Fault("engine node restarted", lambda: powered_off(engine_node, replica_id(), role="engine")),
        Fault("head restarted" if storage_is_head else "storage node restarted", lambda: powered_off(storage_node)),
        Fault("node paused", lambda: paused(*worker().processes())),
        Fault("Redis restarted", cluster.redis_down),
        Fault("Redis paused", lambda: paused(psutil.Process(cluster.redis_pid()))),
        Fault("Redis emptied", lambda: once(lambda: cluster.ask_redis("FLUSHALL")), shown=False),
        Fault("Redis failed over", lambda: once(lambda: cluster.fail_redis_over(kill=True)), shown=False),
        Fault("Redis demoted", lambda: once(lambda: cluster.fail_redis_over(kill=False)), shown=False),
        Fault("network cut", lambda: cluster.network.cut_off(worker())),
        Fault("network slowed", lambda: cluster.hosts[node()].sending_at(2_000_000), shown=False),
        Fault("drive full", lambda: drive("full")),
        Fault("drive read-only", lambda: drive("read-only")),
        Fault("drive slow", lambda: drive("slow")),
        Fault("drive corrupt", lambda: once(corrupt_drive)),
        Fault("shared tier corrupt", lambda: once(corrupt_shared_tier), shown=False),
        Fault("shared chunks deleted", lambda: once(lose_shared_chunks), shown=False),
    ]
