import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import RedisServer, open_store

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
# UCX's InfiniBand module can load the system's libnl beside the wheel's own, and the process then crashes at exit.
os.environ.update(UCX_TLS="tcp", UCX_NET_DEVICES="lo", UCX_MODULES="^ib,rdmacm")


def pytest_collection_finish():
    if "vllm" in sys.modules:
        pytest.exit("A test file imports vLLM at its top, so vLLM has picked no platform. See `portable_cpu`.", 1)


@pytest.fixture
def short_path():
    """A folder whose path leaves room for a Unix socket's name."""
    path = Path(tempfile.mkdtemp(prefix="kvt-", dir="/tmp"))
    yield path
    shutil.rmtree(path, ignore_errors=True)


@pytest.fixture
def redis_server(short_path):
    server = RedisServer(short_path)
    yield server
    server.stop()


@pytest.fixture
async def stores(tmp_path):
    """Opens stores on one set of directories, closing the one before, as restarts of a shard would."""
    current = []

    async def reopen(directories=("a",), **budgets):
        while current:
            await current.pop().close()
        current.append(open_store([tmp_path / name for name in directories], **budgets))
        return current[0]

    yield reopen
    while current:
        await current.pop().close()
