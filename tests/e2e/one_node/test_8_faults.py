import json
import os
import random
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from kvgrid.tools.up.processes import free_port
from tests.e2e.harness import BIN, assert_same, tiers, tokens
from tests.support import wait_for

pytestmark = pytest.mark.e2e


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("batches", [1, pytest.param(10, marks=pytest.mark.long)])
def test_a_disconnect_at_any_moment_stops_generation(grid, stream, batches):
    """Left running, these would generate for minutes, far past the wait for an idle cluster."""
    rng, prompt = random.Random(1), tokens(600)
    grid.complete(prompt)
    grid.clear("hbm", "dram")

    def hang_up(delay_s):
        fields = {"prompt": prompt + tokens(8), "max_tokens": 3400, "ignore_eos": True, "n": 4, "stream": stream}
        body = json.dumps(fields).encode()
        head = (
            b"POST /v1/completions HTTP/1.1\r\nhost: x\r\nauthorization: Bearer user\r\ncontent-type: application/json"
        )
        with socket.create_connection(("127.0.0.1", grid.http.base_url.port)) as connection:
            connection.sendall(b"%s\r\ncontent-length: %d\r\n\r\n" % (head, len(body)))
            time.sleep(0.005)  # SDKs send the body apart from the head, and HAProxy then forwards it in another way
            connection.sendall(body)
            time.sleep(delay_s)

    before = sum(replica["requests_served"] for replica in grid.status()["replicas"])
    for _ in range(batches):
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(hang_up, [rng.choice((0.01, 0.05, 0.5)) * rng.random() for _ in range(50)]))
        last = time.monotonic()
        grid.assert_idle()
        print(f"50 disconnects: idle {time.monotonic() - last:.2f} s after the last")
    assert sum(replica["requests_served"] for replica in grid.status()["replicas"]) > before + 10


def test_a_corrupt_drive_is_a_miss_and_is_written_anew(grid, plain, cache_dir):
    prompt = tokens(800)
    grid.complete(prompt)
    grid.clear("hbm", "dram")
    with (cache_dir / "chunks.kvg").open("r+b") as file:
        for offset in range(10_000, os.fstat(file.fileno()).st_size, 65536):
            os.pwrite(file.fileno(), b"damage", offset)
    answer = grid.complete(prompt)
    assert (answer["kvgrid"]["cached"], answer["kvgrid"]["shortfall"]) == (tiers(), "corrupt")
    assert "corrupt chunks" in str(grid.status()["degraded"])
    assert_same(answer, plain.uncached(prompt))
    grid.clear("hbm", "dram")
    assert grid.complete(prompt)["kvgrid"]["cached"] == tiers(disk=768)


def test_a_killed_shard_comes_back_with_its_disk_under_running_replicas(grid, plain):
    prompt = tokens(800)
    grid.complete(prompt)
    grid.flush()
    grid.clear("hbm")
    (shard,) = grid.status()["shards"]
    os.kill(shard["pid"], signal.SIGKILL)
    meanwhile = tokens(800)
    assert_same(grid.complete(meanwhile), plain.uncached(meanwhile))
    wait_for(lambda: grid.status()["shards"][0].get("write_slots") == shard["write_slots"] and not grid.busy())
    answer = grid.complete(prompt)
    assert (grid.status()["shards"][0]["id"], answer["kvgrid"]["cached"]) == (shard["id"], tiers(disk=768))
    assert_same(answer, plain.uncached(prompt))


def test_a_paused_shard_costs_a_recompute_and_hits_return(grid, plain):
    prompt = tokens(800)
    grid.complete(prompt)
    grid.flush()
    grid.clear("hbm")
    pid = grid.status()["shards"][0]["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        answer = grid.complete(prompt)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert (answer["kvgrid"]["cached"], answer["kvgrid"]["shortfall"]) == (tiers(), "shard_unavailable")
    assert_same(answer, plain.uncached(prompt))
    grid.assert_idle()
    grid.clear("hbm")
    assert grid.complete(prompt)["kvgrid"]["cached"] == tiers(dram=768)


def test_requests_hit_while_redis_is_paused(grid):
    prompt = tokens(800)
    grid.complete(prompt)
    grid.clear("hbm", "dram")
    (redis,) = [process for process in grid.descendants() if process.name() == "redis-server"]
    redis.suspend()
    try:
        assert grid.complete(prompt)["kvgrid"]["cached"] == tiers(disk=768)
        wait_for(lambda: grid.status()["index"]["problems"])
    finally:
        redis.resume()
    wait_for(lambda: grid.flush()["indexed"])


def test_a_killed_redis_is_reported_and_restarted(grid):
    prompt = tokens(800)
    grid.complete(prompt)
    grid.clear("hbm", "dram")
    (redis,) = [process for process in grid.descendants() if process.name() == "redis-server"]
    redis.kill()
    wait_for(lambda: "redis has stopped: it got signal 9" in grid.output)
    wait_for(lambda: grid.flush()["indexed"] and not grid.status()["index"]["problems"])
    assert grid.complete(prompt)["kvgrid"]["cached"] == tiers(disk=768)


def test_a_second_server_is_told_what_the_first_holds(grid, tiny_model, cache_dir, tmp_path):
    def complaint(port, directory):
        command = [
            BIN / "kvgrid",
            "up",
            "--model",
            tiny_model,
            "--port",
            str(port),
            "--cache-dir",
            directory,
            "--dram",
            "1MiB",
        ]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
        return result.stderr

    assert "Address already in use" in complaint(grid.http.base_url.port, tmp_path)
    assert f"{cache_dir} is in use by another kvgrid shard" in complaint(free_port(), cache_dir)


def test_requests_go_on_when_an_engine_is_killed_and_its_slots_come_back(grid, plain):
    prompt = tokens(800)
    victim, survivor = grid.status()["replicas"]
    grid.complete(prompt, victim["id"])
    grid.flush()
    (engine,) = [child for child in psutil.Process(victim["pid"]).children() if "EngineCore" in child.name()]
    engine.kill()
    answer = grid.complete(prompt)
    assert (answer["kvgrid"]["replica"], answer["kvgrid"]["cached"]) == (survivor["id"], tiers(dram=768))
    assert_same(answer, plain.uncached(prompt))
    wait_for(lambda: grid.status()["shards"][0]["engines"] == 1 and victim["id"] not in grid.replicas())
