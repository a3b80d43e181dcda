"""A shard actor's disk reads, checksums included, beside fio on the same file, and its memory. Needs root."""

import argparse
import asyncio
import json
import re
import secrets
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import ray

from benchmarks.shards import IO_THREADS, Reader, driving, fill_directory, reading_from, running_shard
from kvgrid.units import parse_size
from kvgrid_cache.disk.format import SLOT_FILE
from kvgrid_cache.shard.node import ShardConfig
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.status import ShardStatus
from tests.support import keys_of

_CLIENTS = 2
_READS_PER_STORE = 8
_PREFIXES_PER_ARENA = 4
_DISK_HEADROOM = 1.1
_GB = 1e9


class Rates(NamedTuple):
    """One round, in bytes a second."""

    fio: float
    shard: float
    while_storing: float


class ReadResults(NamedTuple):
    """Every round, and the shard's state after the last."""

    rounds: list[Rates]
    status: ShardStatus
    peak_memory: int


def fio_rate(path: Path, size: int, block: int) -> float:
    """Each thread reads its own part of the file once, in random order."""
    share = size // IO_THREADS // block * block
    options = f"--readonly --direct=1 --rw=randread --ioengine=psync --thread --group_reporting --numjobs={IO_THREADS}"
    sizes = f"--bs={block} --size={share} --offset_increment={share} --output-format=json"
    output = subprocess.check_output(["fio", "--name=read", f"--filename={path}", *options.split(), *sizes.split()])
    return float(json.loads(output)["jobs"][0]["read"]["bw_bytes"])


async def shard_rate(reader: Reader, prefixes: list[list[bytes]], storing: bool = False) -> float:
    queue = iter(prefixes)
    began = time.monotonic()

    async def client() -> int:
        read = 0
        for keys in queue:
            if storing:
                await reader.store(keys_of(secrets.token_hex(), len(keys) // _READS_PER_STORE))
            read += await reader.restore(keys, Tier.DISK)
        return read

    bytes_read = await asyncio.gather(*(client() for _ in range(_CLIENTS)))
    return sum(bytes_read) / (time.monotonic() - began)


def peak_memory(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", status)
    return int(kibibytes) * 1024


async def measure(directory: Path, redis_url: str, *, chunk: int, data: int, dram: int, repeats: int) -> ReadResults:
    """Reads `data` bytes in chunks of `chunk` bytes, through an arena of `dram` bytes. Prints and returns the rates."""
    prefix_chunks = dram // _PREFIXES_PER_ARENA // chunk
    budget = int(data * (_DISK_HEADROOM + repeats / _READS_PER_STORE))
    names = range(data // (prefix_chunks * chunk))
    prefixes = await fill_directory(directory, budget, names, prefix_chunks, chunk)
    node = ray.get_runtime_context().get_node_id()
    config = ShardConfig("reads", node, (str(directory),), dram_bytes=dram, disk_bytes=budget, io_threads=IO_THREADS)
    async with running_shard(config, redis_url) as shard, reading_from(config, chunk) as reader:
        rounds = []
        for _ in range(repeats):
            fio = await asyncio.to_thread(fio_rate, directory / SLOT_FILE, data, chunk)
            ours = await shard_rate(reader, prefixes)
            storing = await shard_rate(reader, prefixes, storing=True)
            rounds.append(Rates(fio, ours, storing))
            status = await shard.status()
            print(f"fio {fio / _GB:.2f} GB/s, shard {ours / _GB:.2f}, while storing {storing / _GB:.2f};", end=" ")
            print(f"{status['writes']['pending']} writes were still pending")
            await shard.flush()
        status = await shard.status()
        peak = peak_memory(status["pid"])
    # The best of each, because one slow round of fio's must not flatter the shard.
    fio = max(rates.fio for rates in rounds)
    ours = max(rates.shard for rates in rounds)
    storing = max(rates.while_storing for rates in rounds)
    print(f"best rounds: fio {fio / _GB:.2f} GB/s, shard {ours / _GB:.2f} GB/s, {ours / fio:.0%}")
    print(f"while storing: {storing / _GB:.2f} GB/s, {storing / fio:.0%}; writes: {status['writes']}")
    print(f"O_DIRECT: {status['disk']['direct_io']}; peak memory: DRAM budget + {(peak - dram) / 1e6:.0f} MB")
    return ReadResults(rounds, status, peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("/var/tmp"), help="on the drive to measure")
    for name, default in (("chunk", "8MiB"), ("data", "4GiB"), ("dram", "1GiB")):
        parser.add_argument(f"--{name}", type=parse_size, default=default)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.dir) as directory, driving("node") as cluster:
        sizes = {"chunk": options.chunk, "data": options.data, "dram": options.dram}
        asyncio.run(measure(Path(directory), cluster.redis_url, repeats=options.rounds, **sizes))


if __name__ == "__main__":
    main()
