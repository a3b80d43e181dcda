import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.e2e.harness import kvgrid_up
from tests.released.stored import unpack_cache
from tests.support import wait_for

RELEASE = "f25a8d7"
"""The shared server starts on the cache directory that this release wrote."""
BUDGETS = ("--dram", "64MiB", "--disk", "128MiB")
KEYS = {name: f"key-of-{name}-8f3a" for name in ("acme", "rival", "partner", "small", "tiny")}
TENANTS = {name: {"api_keys": key} for name, key in KEYS.items()}
TENANTS["partner"]["shares_with"] = "acme"
TENANTS["small"] |= {"dram": "4MiB", "disk": "8MiB"}
TENANTS["tiny"]["dram"] = "1MiB"
LIMITS = {"body": "1MiB", "queued_requests": 12, "stream": "256KiB"}


class Leftovers(NamedTuple):
    files: set
    shared_memory: int


def leftovers():
    return Leftovers({*Path("/dev/shm").iterdir(), *Path("/tmp").glob("kvg-*")}, shutil.disk_usage("/dev/shm").used)


@pytest.fixture(scope="package")
def before_start(plain):
    return leftovers()


@pytest.fixture(scope="package")
def cache_dir(tmp_path_factory):
    return unpack_cache(RELEASE, tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="package")
def record_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("recorded")


@pytest.fixture(scope="package")
def running_grid(tiny_model, cache_dir, record_dir, before_start, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "config.yaml"
    config.write_text(json.dumps({"tenants": TENANTS, "limits": LIMITS}))
    options = [config, "--dashboard", "--replicas", "2", *BUDGETS, "--restore", "always", "--record-dir", record_dir]
    server = kvgrid_up(tiny_model, cache_dir, *options, "--api-key", "user", "--admin-key", "admin", key="admin")
    server.ready()
    wait_for(lambda: "is serving" in server.output, 300)
    server.config_file = config
    server.run_directory = Path(wait_for(lambda: re.search(r"the token in (.+)/token", server.output))[1])
    try:
        server.status_at_start = server.status()
        for pin in server.status_at_start["pins"]:  # the release's, which tests that count pins must not see
            server.post("/cache/unpin", {"pin": pin})
        yield server
    finally:
        server.stop()


@pytest.fixture
def grid(running_grid):
    """One `kvgrid up` with two replicas, shared by these tests. Each must leave it idle."""
    yield running_grid
    running_grid.assert_idle()
