"""Tiny runs of the benchmarks that start shards of their own. They use the cluster before anything is deployed."""

import asyncio
import shutil

import pytest

from benchmarks import peers, shard_reads, shard_scale, transports
from benchmarks.race.prefix import random_prefix
from benchmarks.race.rounds import report
from benchmarks.shards import attached
from tests.support import MIB

pytestmark = pytest.mark.e2e
CHUNK_BYTES = 64 << 10


@pytest.fixture(scope="module")
def driver(cluster):
    with attached(cluster):
        yield cluster


@pytest.mark.skipif(not shutil.which("fio"), reason="needs fio")
def test_benchmark_shard_reads(driver, tmp_path):
    """The data is eight times the arena, so both passes over it read the disk. The second also stores 32 chunks."""
    sizes = {"chunk": CHUNK_BYTES, "data": 16 * MIB, "dram": 2 * MIB}
    result = asyncio.run(shard_reads.measure(tmp_path, driver.redis_url, repeats=1, **sizes))
    (rates,) = result.rounds
    assert min(rates) > 0
    assert result.status["io"]["disk_read"]["bytes"] >= 2 * sizes["data"]
    assert result.status["writes"]["done"] + result.status["writes"]["dropped"] == 32
    assert result.status["disk"]["corrupt_chunks"] == 0
    assert result.peak_memory > sizes["dram"]


def test_benchmark_shard_scale(driver, tmp_path):
    """The arena holds 4,000 chunks, so most of 5,000 that are read in order come from the file."""
    stored, restored = asyncio.run(shard_scale.chunk_rates(5000, driver.redis_url))
    assert stored.chunks == 5000
    assert 1000 <= restored.chunks <= 5000
    (reopened,) = asyncio.run(shard_scale.reopen_times(tmp_path, [500], driver.redis_url))
    assert reopened.chunks == 500


@pytest.mark.parametrize("transport", ["tcp", "ray", "nixl"])
def test_benchmark_transports(driver, transport):
    """Three prefixes cross the link once to warm the holder, three times unshaped and once shaped."""
    links = asyncio.run(transports.measure(driver, "b", transport, prefix=MIB, chunk=CHUNK_BYTES))
    assert list(links) == ["unshaped", "1 Gbit/s"]
    for transfer in links.values():
        assert transfer.peer["transport"] == transport
        assert min(transfer.rate, transfer.tcp_rate) > 0
    assert links["1 Gbit/s"].peer["bytes_fetched"] == 3 * 5 * MIB


def test_benchmark_peers(driver, tmp_path):
    """The peers are not installed, so kvgrid races raw TCP and raw reads. Each fetch's bytes are checked."""
    options = peers.Options(["kvgrid", "raw"], rounds=1)
    with random_prefix(8, CHUNK_BYTES) as prefix:
        results = asyncio.run(peers.race_between_nodes(driver, "b", prefix, ["network", "delay"], options))
        results["disk"] = asyncio.run(peers.race_from_disk(tmp_path, prefix, options))
    for race in results.values():
        assert {result.system for result in race} == {"kvgrid", "raw"}
        assert min(result.bytes_per_s for result in race) > 0
    judged = {name: len(report(name, race, peers.TARGETS[name])) for name, race in results.items()}
    assert judged == {"network": 0, "delay": 1, "disk": 0}
