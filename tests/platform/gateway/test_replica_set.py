"""Calls to replicas, with a stand-in for Serve's handle."""

import asyncio
from unittest.mock import Mock

import pytest

from kvgrid.gateway.replica_set import ReplicaSet
from kvgrid.replica.api import Identity
from kvgrid_router.serve_adapter import Preference


class Response:
    """Like Serve's response, it is not cancelled together with the task that awaits it."""

    def __init__(self):
        self.result = asyncio.get_running_loop().create_future()
        self.cancel = Mock()

    def __await__(self):
        return self.result.__await__()


@pytest.fixture
async def handle():
    """Every call gets the same response, which the test resolves."""
    handle = Mock()
    handle.remote = handle.options.return_value.remote
    handle.remote.return_value = Response()
    return handle


async def test_a_call_names_its_method_and_insists_on_its_replica(handle):
    handle.remote.return_value.result.set_result("mark")
    assert await ReplicaSet("d", handle).replica("a", timeout_s=10).evict([b"hash"]) == "mark"
    handle.options.assert_called_with(method_name="evict")
    handle.remote.assert_called_once_with([b"hash"], prefer=Preference(["a"], strict=True))


async def test_a_late_call_is_cancelled(handle):
    with pytest.raises(TimeoutError):
        await ReplicaSet("d", handle).replica("a", timeout_s=0).ping()
    handle.remote.return_value.cancel.assert_called_once()


async def test_serve_says_which_replica_it_has_chosen(handle):
    handle.remote.return_value.result.set_result(Identity("a", {}))
    assert (await ReplicaSet("d", handle).let_serve_choose("call", Preference([]))).replica == "a"
