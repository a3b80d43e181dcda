"""kvgrid beside Mooncake Store, LMCache and vLLM's fs tier, on the same bytes. Needs root.

benchmarks/race/peers.txt says how to install the peers. Every contestant stays up, and they fetch one prefix in turn.
Each fetch is checked, and only kvgrid's time includes checksums. The exit status is 1 if a target is missed.
"""

import argparse
import asyncio
import signal
import sys
import tempfile
from collections.abc import Collection, Sequence
from contextlib import AsyncExitStack, ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from benchmarks.race import others, ours
from benchmarks.race.prefix import Prefix, random_prefix
from benchmarks.race.rounds import Result, Target, Verdict, bytes_read_from_drives, bytes_received, report, take_turns
from benchmarks.race.worker import Setup
from benchmarks.shards import driving
from kvgrid.units import parse_size, size
from kvgrid_cache.pool.transport_choice import TransportSetting
from kvgrid_cache.shard.pool_member import PoolConfig
from kvgrid_cache.types.chunk import PAGE_BYTES
from tests.e2e.network import Host, can_make_hosts
from tests.e2e.ray_cluster import RayCluster

_TRANSPORTS: dict[str, TransportSetting] = {"kvgrid": PoolConfig().transport, "kvgrid-nixl": "nixl"}
_SYSTEMS = list(dict.fromkeys([*_TRANSPORTS, *(each.name for each in others.BETWEEN_NODES + others.FROM_DISK)]))
_DELAY_S = 0.002
TARGETS = {
    "network": [Target("kvgrid", 1.2, ("mooncake", "lmcache")), Target("kvgrid-nixl", 1.0, ("lmcache",))],
    "delay": [Target("kvgrid", 0.9, ("raw",))],
    "disk": [Target("kvgrid", 1.0, ("vllm", "lmcache"))],
}


class Options(NamedTuple):
    """What all races of one run share."""

    systems: Collection[str]
    rounds: int
    peers: str | None = None
    shaped_bits_per_s: int = 5 * 10**9


async def race_between_nodes(
    cluster: RayCluster, holder_name: str, prefix: Prefix, races: Sequence[str], options: Options
) -> dict[str, list[Result]]:
    """Fetches from the holder's DRAM to this node's: over a bare link for `network`, and a shaped one for `delay`."""
    holder = cluster.hosts[holder_name]
    results = {}
    async with AsyncExitStack() as stack:
        setup = Setup(prefix, stack.enter_context(tempfile.TemporaryDirectory()), options.peers)
        contestants = [
            await ours.start_between_nodes(name, transport, prefix, cluster, holder_name, stack)
            for name, transport in _TRANSPORTS.items()
            if name in options.systems
        ]
        for system in others.BETWEEN_NODES:
            if system.name in options.systems:
                contestants += await others.start(system, setup, cluster.head, holder, stack)
        for race in races:
            with ExitStack() as shaping:
                if race == "delay":
                    shaping.enter_context(holder.sending_at(options.shaped_bits_per_s))
                    shaping.enter_context(cluster.head.delaying(holder, _DELAY_S))
                results[race] = await take_turns(contestants, prefix, options.rounds, bytes_received)
    return results


async def race_from_disk(directory: Path, prefix: Prefix, options: Options) -> list[Result]:
    async with AsyncExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(dir=directory))
        host = stack.enter_context(closing(Host("127.0.0.1")))  # so that no peer can reach the network
        setup = Setup(prefix, scratch, options.peers)
        contestants = []
        if "kvgrid" in options.systems:
            contestants.append(await ours.start_from_disk("kvgrid", prefix, Path(scratch), stack))
        for system in others.FROM_DISK:
            if system.name in options.systems:
                contestants += await others.start(system, setup, host, host, stack)
        return await take_turns(contestants, prefix, options.rounds, bytes_read_from_drives)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, help="the folder that Mooncake and LMCache are installed in")
    parser.add_argument("--races", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    parser.add_argument("--systems", nargs="+", choices=_SYSTEMS, default=_SYSTEMS)
    parser.add_argument("--chunks", nargs="+", type=parse_size, default=[32 << 20, 96 << 20])
    parser.add_argument("--prefix", type=parse_size, default="768MiB")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--shaped-gbits", type=float, default=5, help="the speed of the link with 2 ms of delay")
    parser.add_argument("--directory", type=Path, default=Path("/var/tmp"), help="a folder on the drive to read from")
    arguments = parser.parse_args()
    for name in others.INSTALLED_APART:
        if name in arguments.systems and not (arguments.peers and (arguments.peers / name).is_dir()):
            parser.error(f"--peers must name a folder with {name}: see benchmarks/race/peers.txt, or use --systems")
    if not all(chunk and chunk % PAGE_BYTES == 0 and chunk <= arguments.prefix for chunk in arguments.chunks):
        parser.error(f"each of --chunks must be a multiple of {PAGE_BYTES} bytes, and no larger than --prefix")
    if arguments.rounds < 1 or arguments.shaped_gbits <= 0:
        parser.error("--rounds and --shaped-gbits must be positive")
    if not can_make_hosts():
        parser.error("network namespaces need root and iproute2")
    return arguments


def main() -> None:
    arguments = _parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the hosts' processes are ended
    peers = str(arguments.peers.resolve()) if arguments.peers else None
    options = Options(arguments.systems, arguments.rounds, peers, round(arguments.shaped_gbits * 1e9))
    titles = {
        "network": "Node to node, DRAM to DRAM",
        "delay": f"Node to node, at {arguments.shaped_gbits:g} Gbit/s with {_DELAY_S * 1000:g} ms of delay",
        "disk": "Disk to DRAM",
    }
    network_races = [race for race in arguments.races if race != "disk"]
    verdicts: list[Verdict] = []
    with ExitStack() as stack:
        cluster = stack.enter_context(driving("reader", "holder")) if network_races else None
        for chunk in arguments.chunks:
            with random_prefix(arguments.prefix // chunk, chunk) as prefix:
                results = {}
                if cluster is not None:
                    results = asyncio.run(race_between_nodes(cluster, "holder", prefix, network_races, options))
                if "disk" in arguments.races:
                    results["disk"] = asyncio.run(race_from_disk(arguments.directory, prefix, options))
            for race, laps in results.items():
                verdicts += report(f"{titles[race]}: {prefix.count} chunks of {size(chunk)}", laps, TARGETS[race])
    sys.exit(0 if all(verdict.is_met for verdict in verdicts) else 1)


if __name__ == "__main__":
    main()
