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
from typing import Any, NamedTuple

import ray

from benchmarks.shards import Reader, driving, fill_directory, reading_from, running_shard
from kvgrid.units import parse_size
from kvgrid_cache.disk.format import SLOT_FILE
from kvgrid_cache.shard.node import ShardConfig
from kvgrid_cache.types.chunk import Tier
from tests.support import keys_of

_THREADS = 8
_CLIENTS = 2
_READS_PER_STORE = 8


class Rates(NamedTuple):
    """One round, in bytes a second."""

    fio: float
    shard: float
    while_storing: float


class Reads(NamedTuple):
    """Every round, and the shard's state after the last."""

    rounds: list[Rates]
    status: dict[str, Any]
    peak_memory: int


def fio_rate(path: Path, size: int, block: int) -> float:
    """Each thread reads its own part of the file once, in random order."""
    share = size // _THREADS // block * block
    options = f"--readonly --direct=1 --rw=randread --ioengine=psync --thread --group_reporting --numjobs={_THREADS}"
    sizes = f"--bs={block} --size={share} --offset_increment={share} --output-format=json"
    output = subprocess.check_output(["fio", "--name=read", f"--filename={path}", *options.split(), *sizes.split()])
    return float(json.loads(output)["jobs"][0]["read"]["bw_bytes"])


async def shard_rate(reader: Reader, prefixes: list[list[bytes]], storing: bool = False) -> float:
    queue, began = iter(prefixes), time.monotonic()

    async def client() -> int:
        read = 0
        for keys in queue:
            if storing:
                await reader.store(keys_of(secrets.token_hex(), len(keys) // _READS_PER_STORE))
            read += await reader.restore(keys, Tier.DISK)
        return read

    return sum(await asyncio.gather(*(client() for _ in range(_CLIENTS)))) / (time.monotonic() - began)


async def measure(directory: Path, redis_url: str, *, chunk: int, data: int, dram: int, repeats: int) -> Reads:
    """Reads `data` bytes in chunks of `chunk` bytes, through an arena of `dram` bytes. Prints and returns the rates."""
    prefix_chunks = dram // 4 // chunk
    budget = int(data * (1.1 + repeats / _READS_PER_STORE))
    prefixes = await fill_directory(directory, budget, range(data // (prefix_chunks * chunk)), prefix_chunks, chunk)
    node = ray.get_runtime_context().get_node_id()
    config = ShardConfig("reads", node, (str(directory),), dram, budget, _THREADS)
    async with running_shard(config, redis_url) as shard, reading_from(config, chunk) as reader:
        rounds = []
        for _ in range(repeats):
            fio = await asyncio.to_thread(fio_rate, directory / SLOT_FILE, data, chunk)
            rates = Rates(fio, await shard_rate(reader, prefixes), await shard_rate(reader, prefixes, storing=True))
            rounds.append(rates)
            pending = (await shard.status.remote())["writes"]["pending"]
            print("fio {:.2f} GB/s, shard {:.2f}, while storing {:.2f};".format(*(r / 1e9 for r in rates)), end=" ")
            print(f"{pending} writes were still pending")
            await shard.flush.remote()
        status = await shard.status.remote()
        peak = int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{status['pid']}/status").read_text())[0]) * 1024
    fio, ours, storing = map(max, zip(*rounds, strict=True))  # one slow round of fio's must not flatter the shard
    print(f"best rounds: fio {fio / 1e9:.2f} GB/s, shard {ours / 1e9:.2f} GB/s, {ours / fio:.0%}")
    print(f"while storing: {storing / 1e9:.2f} GB/s, {storing / fio:.0%}; writes: {status['writes']}")
    print(f"O_DIRECT: {status['disk']['direct_io']}; peak memory: DRAM budget + {(peak - dram) / 1e6:.0f} MB")
    return Reads(rounds, status, peak)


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
