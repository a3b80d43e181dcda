"""The faults that a three-node cluster is put through. Each lasts for its `with` block. Node `a` is spared."""

import os
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

from tests.e2e.three_nodes.conftest import by_node


class Fault(NamedTuple):
    name: str
    inject: object
    shown: bool = True
    """Whether /cache/status must come to say that something is degraded."""
    fatal: bool = False
    """Whether requests that were under way may fail, since their replica or gateway dies."""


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


def all_faults(cluster, rng):
    def node():
        return rng.choice(("b", "store"))

    def shard():
        return psutil.Process(by_node(cluster, "shards")[node()]["pid"])

    def replica():
        return psutil.Process(by_node(cluster, "replicas")["b"]["pid"])

    def engine():
        return next(child for child in replica().children() if "EngineCore" in child.name())

    def drive(fault):
        return injected(cluster, fault, shard())

    def corrupt():
        with (cluster.directory / "cache" / node() / "chunks.kvg").open("r+b") as file:
            for offset in range(rng.randrange(4096, 65536), os.fstat(file.fileno()).st_size, 150_001):
                os.pwrite(file.fileno(), b"damage", offset)

    @contextmanager
    def redis_down():
        cluster.redis.kill()
        cluster.redis.wait()
        try:
            yield
        finally:
            cluster.start_redis()

    @contextmanager
    def powered_off(name, **labels):
        cluster.hosts[name].power_off()
        yield
        cluster.add_node(name, **labels)

    return [
        Fault("shard killed", lambda: once(shard().kill)),
        Fault("shard paused", lambda: paused(shard())),
        Fault("replica killed", lambda: once(replica().kill), fatal=True),
        Fault("replica paused", lambda: paused(replica())),
        Fault("engine killed", lambda: once(engine().kill), fatal=True),
        Fault("engine paused", lambda: paused(engine())),
        Fault("gateway killed", lambda: once(gateways(cluster)[-1].kill), fatal=True),
        Fault("gateway paused", lambda: paused(gateways(cluster)[-1])),
        Fault("router raising", lambda: injected(cluster, "router", *gateways(cluster)), shown=False),
        Fault("engine node restarted", lambda: powered_off("b", role="engine"), fatal=True),
        Fault("storage node restarted", lambda: powered_off("store"), fatal=True),
        Fault("node paused", lambda: paused(*cluster.hosts[node()].processes())),
        Fault("Redis restarted", redis_down),
        Fault("Redis paused", lambda: paused(psutil.Process(cluster.redis.pid))),
        Fault("Redis emptied", lambda: once(lambda: cluster.ask_redis("FLUSHALL")), shown=False),
        Fault("network cut", lambda: cluster.network.cut_off(cluster.hosts[node()])),
        Fault("network slowed", lambda: cluster.hosts[node()].sending_at(2_000_000), shown=False),
        Fault("drive full", lambda: drive("full")),
        Fault("drive read-only", lambda: drive("read-only")),
        Fault("drive slow", lambda: drive("slow")),
        Fault("drive corrupt", lambda: once(corrupt)),
    ]
