"""Each transport's throughput between two nodes' arenas, beside a plain TCP stream on the same link. Needs root."""

import argparse
import asyncio
import os
import socket
import threading
import time
from contextlib import nullcontext
from statistics import median
from typing import NamedTuple

import ray

from benchmarks.shards import IO_THREADS, driving, fill_directory, node_id, reading_from, running_shard
from kvgrid.units import parse_size
from kvgrid_cache.pool.transport_choice import TransportSetting
from kvgrid_cache.shard.node import ShardConfig
from kvgrid_cache.shard.pool_member import PoolConfig
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.status import PeerStatus
from tests.e2e.network import Host
from tests.e2e.ray_cluster import RayCluster

_PREFIXES = 3
_UNSHAPED_PASSES = 3
_INDEX_TIMEOUT_S = 30
_TRANSPORTS: tuple[TransportSetting, ...] = ("tcp", "ray", "nixl")
_LINKS = {"unshaped": None, "1 Gbit/s": 10**9}


class Transfer(NamedTuple):
    """The median rates on one link, in bytes a second, and what the reader's shard says of its peer after them."""

    rate: float
    tcp_rate: float
    peer: PeerStatus


def tcp_rate(sender: Host, source: bytes, target: bytearray) -> float:
    """Moves as many bytes as a prefix has, from memory to memory."""
    with sender.inside():
        server = socket.create_server((sender.address, 0))
    with server, socket.create_connection(server.getsockname()) as inbound, server.accept()[0] as outbound:
        sending = threading.Thread(target=outbound.sendall, args=(source,))
        began = time.monotonic()
        sending.start()
        received = inbound.recv_into(target, len(target), socket.MSG_WAITALL)
        sending.join()
        return received / (time.monotonic() - began)


async def measure(
    cluster: RayCluster, holder_name: str, transport: TransportSetting, prefix: int, chunk: int
) -> dict[str, Transfer]:
    """Fetches prefixes of `prefix` bytes from the holder to this node. Prints and returns the rates on each link."""
    own_node = ray.get_runtime_context().get_node_id()
    holder = cluster.hosts[holder_name]
    directory = cluster.directory / transport
    pool = PoolConfig(transport=transport)
    room = prefix * (_PREFIXES + 1)
    prefixes = await fill_directory(directory, room, range(_PREFIXES), prefix // chunk, chunk)
    # The reader's arena holds less than two prefixes, so each has to come over the link again.
    reading = ShardConfig(
        transport, own_node, directories=(), dram_bytes=prefix * 3 // 2, disk_bytes=0, io_threads=IO_THREADS, pool=pool
    )
    holding = ShardConfig(
        transport,
        node_id(holder_name),
        directories=(str(directory),),
        dram_bytes=room,
        disk_bytes=room,
        io_threads=IO_THREADS,
        pool=pool,
    )
    source = os.urandom(prefix)
    target = bytearray(os.urandom(prefix))
    results = {}
    async with (
        running_shard(holding, cluster.redis_url) as holding_shard,
        running_shard(reading, cluster.redis_url) as reading_shard,
        reading_from(reading, chunk) as reader,
    ):
        flushed = await holding_shard.flush()
        assert flushed.mark is not None, "the holder cannot reach Redis"
        await reading_shard.wait_for([flushed.mark], _INDEX_TIMEOUT_S)
        for keys in prefixes:  # brings them into the holder's DRAM, so that its disk is not what is measured
            await reader.restore(keys, Tier.REMOTE)
        for link, bits_per_s in _LINKS.items():
            passes = 1 if bits_per_s else _UNSHAPED_PASSES
            tcp_rates = []
            our_rates = []
            with holder.sending_at(bits_per_s) if bits_per_s else nullcontext():
                for keys in prefixes * passes:
                    tcp_rates.append(tcp_rate(holder, source, target))
                    began = time.monotonic()
                    fetched = await reader.restore(keys, Tier.REMOTE)
                    our_rates.append(fetched / (time.monotonic() - began))
            tcp = median(tcp_rates)
            ours = median(our_rates)
            status = await reading_shard.status()
            (peer,) = status["peers"]
            print(f"{peer['transport']:4} {link}: {ours / 1e6:.0f} MB/s, TCP {tcp / 1e6:.0f} MB/s, {ours / tcp:.0%}")
            results[link] = Transfer(ours, tcp, peer)
    spilled = list(cluster.directory.glob("**/ray_spilled_objects*/*"))
    print(f"{transport:4} objects spilled: {len(spilled)}")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunk", type=parse_size, default="8MiB")
    parser.add_argument("--prefix", type=parse_size, default="512MiB")
    options = parser.parse_args()
    with driving("reader", "holder") as cluster:
        for transport in _TRANSPORTS:
            asyncio.run(measure(cluster, "holder", transport, options.prefix, options.chunk))


if __name__ == "__main__":
    main()
