import asyncio
from types import MappingProxyType, SimpleNamespace
from unittest.mock import Mock

import pytest
from ray.exceptions import RayActorError

from kvgrid.config.settings import Settings
from kvgrid.gateway.admin import status
from kvgrid.gateway.admin.fleet import Replies
from kvgrid.gateway.admin.status_warnings import (
    device_warnings,
    drain_warnings,
    gateway_warnings,
    tier_warnings,
    transport_warnings,
)
from kvgrid.gateway.usage.ledger import Ledger

GIB = 1 << 30


def shard(node, dram, disk):
    return {"node": node, "dram": {"capacity_bytes": dram * GIB}, "disk": {"capacity_bytes": disk * GIB}}


def replica(node, hbm):
    return {"node": node, "hbm_bytes": hbm * GIB}


@pytest.mark.parametrize(
    ("replicas", "shards", "copies", "expected"),
    [
        ([replica("a", 60)], [shard("a", 100, 1000)], 1, []),
        ([replica("a", 60)], [shard("a", 100, 0)], 1, []),
        ([{"node": "a"}, {"node": "a", "hbm_bytes": None}], [shard("a", 2, 20)], 1, []),
        ([replica("a", 60)], [shard("a", 2, 20)], 1, ["node a (2 GiB)", "20 GiB, no more than the engines' own"]),
        ([replica("a", 60)] * 2, [shard("a", 100, 1000), shard("b", 1, 0)], 1, ["own KV cache (120 GiB)"]),
        ([replica("a", 60)], [shard("a", 100, 80)], 1, ["80 GiB, no more than the DRAM tier (100 GiB)"]),
        ([replica("a", 60)], [shard("a", 100, 1), shard("b", 1, 1000)], 1, []),
        ([], [shard("a", 100, 150), shard("b", 100, 150)], 2, ["holds 150 GiB"]),
        ([], [shard("a", 100, 150)], 3, []),
        ([replica("a", 120) | {"nodes": ["a", "b"]}], [shard("a", 100, 0), shard("b", 50, 0)], 1, ["node b (50 GiB)"]),
    ],
)
def test_a_tier_that_is_no_larger_than_one_above_it_is_named(replicas, shards, copies, expected):
    for warning, words in zip(tier_warnings(replicas, shards, copies), expected, strict=True):
        assert words in warning


def test_a_shard_that_has_fallen_back_to_a_slower_transport_is_named_once():
    errors = {"a": ["refused", None, "timed out"], "b": [None]}
    shards = [{"node": node, "peers": [{"transport_error": error} for error in errors[node]]} for node in errors]
    (warning,) = transport_warnings(shards)
    assert warning.startswith("Node a cannot use its fastest transport to 2 other node(s): refused.")


def test_only_a_model_that_auto_left_on_the_cpu_is_named():
    models = [{"model": "late"}, {"model": "chosen", "device": "cpu"}, {"model": "fine"}, {"model": "silent"}]
    replicas = [{"model": name, "on_gpu": name == "fine"} for name in ("late", "chosen", "fine")]
    (warning,) = device_warnings([*replicas, {"model": "silent"}], Settings.parse({"models": models}))
    assert warning.startswith("late runs on the CPU")


def test_a_pool_whose_disks_are_all_drained_is_named():
    drained = shard("a", 1, 8) | {"draining": True}
    (warning,) = drain_warnings([drained, shard("b", 1, 0) | {"draining": False}])
    assert "`kvgrid cache drain a --undo`" in warning
    assert not list(drain_warnings([drained, shard("b", 1, 8) | {"draining": False}]))


class NoChunks(list):
    """Stands in for an empty mirror."""

    lag_s = 0
    error = None
    owners = MappingProxyType({})


@pytest.mark.parametrize(("answer", "proxy"), [(True, "haproxy"), (False, "python"), (RayActorError(), None)])
async def test_the_status_warns_if_serve_says_that_it_runs_its_python_proxy(monkeypatch, answer, proxy):
    async def controller():
        if isinstance(answer, Exception):
            raise answer
        return answer

    def nobody(*_):
        return asyncio.sleep(0, Replies([], []))

    monkeypatch.setattr(status, "ask_for_haproxy", controller)
    monkeypatch.setattr(status, "_proxy", None)
    fleet = SimpleNamespace(
        ask_replicas=nobody, ask_shards=nobody, mirror=NoChunks(), backends=[], supervisor_error=None
    )
    fleet.supervisor = SimpleNamespace(within=Mock(side_effect=ConnectionError))
    usage = SimpleNamespace(total=nobody, last_total=Ledger(since=0.0))
    found = await status.gather_status(fleet, Settings.parse({"models": [{"model": "m"}]}), usage)
    assert (found["proxy"], found["degraded"]) == (proxy, [])
    assert ["RAY_SERVE_ENABLE_HA_PROXY=1" in warning for warning in found["warnings"]] == [True] * (proxy == "python")


def test_gateways_on_one_node_are_named_only_if_another_machine_serves():
    two_machines = [{"address": "10.0.0.1"}, {"address": "10.0.0.2"}]
    (warning,) = gateway_warnings(["a", "a"], two_machines)
    assert warning.startswith("All 2 gateways run on node a")
    for nodes, replicas in ((["a", "b"], two_machines), (["a"], two_machines), (["a", "a"], two_machines[:1])):
        assert not list(gateway_warnings(nodes, replicas))
