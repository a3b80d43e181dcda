"""Each transport's throughput between two nodes' arenas, beside a plain TCP stream on the same link. Needs root."""

import argparse
import asyncio
import os
import socket
import threading
import time
from contextlib import nullcontext
from statistics import median
from typing import Any, Literal

import ray

from benchmarks.shards import driving, fill_directory, reading_from, running_shard
from kvgrid.units import parse_size
from kvgrid_cache.chunk import Tier
from kvgrid_cache.pool.member import PoolConfig
from kvgrid_cache.shard import ShardConfig

_PREFIXES = 3
_LINKS = {"unshaped": None, "1 Gbit/s": 10**9}


def tcp_rate(sender: Any, source: bytes, target: bytearray) -> float:
    """Moves as many bytes as a prefix has, from memory to memory."""
    with sender.inside():
        server = socket.create_server((sender.address, 0))
    with server, socket.create_connection(server.getsockname()) as inbound, server.accept()[0] as outbound:
        sending, began = threading.Thread(target=outbound.sendall, args=(source,)), time.monotonic()
        sending.start()
        received = inbound.recv_into(target, len(target), socket.MSG_WAITALL)
        sending.join()
        return received / (time.monotonic() - began)


async def measure(cluster: Any, options: argparse.Namespace, transport: Literal["ray", "nixl"]) -> None:
    nodes = {node["Labels"]["kvgrid/subdir"]: node["NodeID"] for node in ray.nodes()}
    holder, directory, pool = cluster.hosts["holder"], cluster.directory / transport, PoolConfig(transport=transport)
    room = options.prefix * (_PREFIXES + 1)
    prefixes = await fill_directory(directory, room, range(_PREFIXES), options.prefix // options.chunk, options.chunk)
    # The reader's arena holds less than two prefixes, so each has to come over the link again.
    reading = ShardConfig(transport, nodes["reader"], (), options.prefix * 3 // 2, 0, 8, pool)
    holding = ShardConfig(transport, nodes["holder"], (str(directory),), room, room, 8, pool)
    source, target = os.urandom(options.prefix), bytearray(os.urandom(options.prefix))
    async with (
        running_shard(holding, cluster.redis_url) as lender,
        running_shard(reading, cluster.redis_url) as borrower,
        reading_from(reading, options.chunk) as reader,
    ):
        await borrower.reach.remote([(await lender.flush.remote())[1]], 30)
        for keys in prefixes:  # brings them into the holder's DRAM, so that its disk is not what is measured
            await reader.restore(keys, Tier.REMOTE)
        for link, bits_per_s in _LINKS.items():
            rounds = []
            with holder.sending_at(bits_per_s) if bits_per_s else nullcontext():
                for keys in prefixes * (1 if bits_per_s else 3):
                    tcp, began = tcp_rate(holder, source, target), time.monotonic()
                    rounds.append((tcp, await reader.restore(keys, Tier.REMOTE) / (time.monotonic() - began)))
            tcp, ours = (median(rates) / 1e6 for rates in zip(*rounds, strict=True))
            (peer,) = (await borrower.status.remote())["peers"]
            print(f"{peer['transport']:4} {link}: {ours:.0f} MB/s, TCP {tcp:.0f} MB/s, {ours / tcp:.0%}")
    print(f"{transport:4} objects spilled: {len(list(cluster.directory.glob('**/ray_spilled_objects*/*')))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunk", type=parse_size, default="8MiB")
    parser.add_argument("--prefix", type=parse_size, default="512MiB")
    options = parser.parse_args()
    with driving("reader", "holder") as cluster:
        asyncio.run(measure(cluster, options, "ray"))
        asyncio.run(measure(cluster, options, "nixl"))


if __name__ == "__main__":
    main()
