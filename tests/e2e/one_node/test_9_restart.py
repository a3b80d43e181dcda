"""Stops the shared server, so it must stay the last file of this package."""

import shutil

import psutil
import pytest

from tests.e2e.harness import assert_same, kvgrid_up, path_without, tiers, tokens
from tests.e2e.one_node.conftest import BUDGETS, leftovers
from tests.support import wait_for

pytestmark = pytest.mark.e2e


def connections(process):
    try:
        return process.net_connections()
    except psutil.NoSuchProcess:
        return []


def stop_cleanly(server, before):
    sockets = [socket for process in server.descendants() for socket in connections(process)]
    survivors = server.stop()
    assert {end.ip for socket in sockets for end in (socket.laddr, socket.raddr) if end} <= {
        "127.0.0.1",
        "::ffff:127.0.0.1",
        "::1",
    }
    assert (server.process.returncode, survivors) == (0, [])
    files, shared_memory = leftovers()
    assert files <= before.files
    assert shared_memory < before.shared_memory + (32 << 20)


def test_a_prefix_survives_a_restart_and_ctrl_c_leaves_only_the_cache(
    running_grid, before_start, tiny_model, cache_dir, plain, tmp_path
):
    """The second run has no Redis, another hash seed, and the same weights at another path."""
    prompt = tokens(3080)
    assert "curl http://127.0.0.1" in running_grid.output
    assert running_grid.status()["index"]["kind"] == "redis"
    assert running_grid.complete(prompt)["kvgrid"]["cached"] == tiers()
    stop_cleanly(running_grid, before_start)
    environment = {"PATH": path_without("redis-server"), "PYTHONHASHSEED": "7"}
    server = kvgrid_up(shutil.copytree(tiny_model, tmp_path / "moved"), cache_dir, *BUDGETS, environment=environment)
    try:
        answer = server.ready().complete(prompt)
        assert answer["kvgrid"]["cached"] == tiers(disk=3072)
        assert_same(answer, plain.uncached(prompt))
        wait_for(lambda: server.status()["index"]["chunks"] >= 12 and "is serving" in server.output)
        assert server.status()["index"]["kind"] == "embedded"
        stop_cleanly(server, before_start)
    finally:
        server.stop()
