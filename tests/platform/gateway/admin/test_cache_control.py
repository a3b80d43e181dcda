from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from kvgrid.gateway.admin.cache_control import CacheControl
from kvgrid.gateway.admin.fleet import Replies
from kvgrid.gateway.errors import Refusal


@pytest.fixture
def fleet():
    """Its only node has been released to the autoscaler."""
    supervisor = AsyncMock()
    supervisor.overview.return_value = {"nodes": [{"node": "1f3a", "state": "released", "detail": ""}]}
    nobody = AsyncMock(side_effect=lambda *_, **__: Replies([], []))
    remote = SimpleNamespace(within=lambda timeout_s: supervisor)
    return SimpleNamespace(supervisor=remote, ask_shards=nobody, ask_replicas=nobody, wait_for=AsyncMock())


async def test_a_purge_names_a_released_node_whose_disk_it_could_not_erase(fleet):
    answer = await CacheControl(fleet, None).purge_tenant("acme")
    assert [shard["node"] for shard in answer["unreachable"]] == ["1f3a"]


async def test_undoing_the_drain_of_a_released_node_brings_its_shard_back(fleet):
    with pytest.raises(Refusal, match="It will take chunks again when it is back"):
        await CacheControl(fleet, None).drain("1f", undo=True)
    fleet.supervisor.within(None).place_drain.assert_awaited_once_with("1f3a", False)
