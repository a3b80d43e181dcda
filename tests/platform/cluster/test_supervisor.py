"""The supervisor and its keepers, on a cluster of fake nodes and shards."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
import ray
from ray.exceptions import GetTimeoutError

from kvgrid.cluster import epoch_log, shard_keeper, supervisor
from kvgrid.cluster.deployed import Deployed
from kvgrid.cluster.supervisor import ShardSupervisor
from kvgrid.config.settings import Settings
from kvgrid_cache.index.address import IndexAddress
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.shard.report import ShardReport
from kvgrid_cache.types.errors import SetupError
from tests.support import eventually

ARENA_BYTES = 1 << 30


class Shard:
    """Like the real actor, it starts at its first `ensure`, and asks to be replaced if its config changes."""

    def __init__(self, cluster):
        self._cluster = cluster
        self.config = None
        self.hints = None
        self.epochs = {}
        self.stopped = False

    async def ensure(self, config, index, code_version, epochs, quotas, hints):
        if self._cluster.start_errors:
            raise self._cluster.start_errors.pop(0)
        if self.config is None:
            self.config = config
            self.hints = hints
        if self.config != config:
            return None
        self.quotas = quotas
        self.epochs = self.epochs | epochs
        return self.epochs

    async def check_in(self, is_leaving, may_leave):
        return ShardReport("id", has_disk=True, orders_digest=0, drain=None)

    async def arena_bytes(self):
        return ARENA_BYTES if self.config else 0

    async def stop(self):
        self.stopped = True


class Cluster:
    """Stands in for `RayCluster`, and holds the application's supervisor and its Redis."""

    def __init__(self):
        self.nodes = {}
        self.shards = {}
        self.start_errors = []
        """The next calls of any shard's `ensure` raise these."""
        self.has_application = True
        self.kill_supervisor = Mock()
        self.redis = EmbeddedFeed()
        self.supervisor = ShardSupervisor("app", self)

    def add_node(self, name, machine=None, **labels):
        self.nodes[name] = {
            "NodeID": name,
            "Labels": labels,
            "Resources": {"object_store_memory": 1 << 30},
            "NodeManagerHostname": machine or name,
            "NodeManagerAddress": "127.0.0.1",
        }

    async def deploy(self, generation=1, redis_url="redis://fake", **cache):
        """Returns each node's problem, once no shard is starting."""
        settings = Settings.parse({"models": [{"model": "m"}], "cache": cache})
        await self.supervisor.configure(Deployed(settings, generation, IndexAddress("app", "cluster", redis_url)))
        for node in self.nodes:
            await self.supervisor.wait_for_shards(node)
        return await self.supervisor.shards()

    def runs_shard(self, node):
        return node in self.shards and self.shards[node].config is not None

    async def alive_nodes(self):
        return list(self.nodes.values())

    async def managed_nodes(self):
        return {}

    async def application_exists(self):
        return self.has_application

    async def nodes_with_shards(self):
        return set(self.shards)

    async def kill_shard(self, node):
        self.shards.pop(node, None)

    def shard(self, node):
        def within(timeout_s):
            if node not in self.shards:
                raise ConnectionError(f"{node} is not running")
            return self.shards[node]

        return SimpleNamespace(within=within)

    def shard_creator(self, node):
        async def create():
            await asyncio.sleep(0)
            self.shards.setdefault(node, Shard(self))

        return create


@pytest.fixture
async def cluster(monkeypatch):
    monkeypatch.setattr(supervisor, "_ROUND_S", 0.001)
    monkeypatch.setattr(supervisor, "version", lambda package: "1.0")
    monkeypatch.setattr(shard_keeper, "_CHECK_INTERVAL_S", 0.001)
    monkeypatch.setattr(IndexAddress, "open", lambda address: cluster.redis)
    cluster = Cluster()
    cluster.add_node("a")
    yield cluster
    await cluster.supervisor._background.close()


async def test_each_selected_node_gets_a_shard_that_knows_who_shares_its_machine(cluster):
    for name, machine in (("b", "one"), ("c", "one"), ("d", "two")):
        cluster.add_node(name, machine, role="cache")
    assert await cluster.deploy(node_selector={"role": "cache"}) == {"b": None, "c": None, "d": None}
    assert {node: shard.hints.shards_on_machine for node, shard in cluster.shards.items()} == {"b": 2, "c": 2, "d": 1}


async def test_a_node_that_joins_gets_a_shard_and_one_that_leaves_is_forgotten(cluster):
    await cluster.deploy()
    cluster.add_node("b")
    await eventually(lambda: cluster.runs_shard("b"))
    del cluster.nodes["a"]
    await eventually(lambda: "a" not in cluster.shards)
    assert await cluster.supervisor.shards() == {"b": None}


async def test_a_second_node_needs_redis(cluster):
    cluster.add_node("b")
    problems = await cluster.deploy(redis_url=None)
    assert ["needs Redis" in problem for problem in problems.values()] == [True, True]
    assert not cluster.shards


async def test_a_dead_shard_is_replaced_and_told_of_its_arena_and_of_the_clears_that_it_missed(cluster):
    await cluster.deploy()
    del cluster.shards["a"]
    epochs = await cluster.supervisor.begin_clear(["disk"])
    await eventually(lambda: cluster.runs_shard("a"))
    assert (cluster.shards["a"].hints.last_arena_bytes, cluster.shards["a"].epochs) == (ARENA_BYTES, epochs)
    assert await cluster.supervisor.shards() == {"a": None}


@pytest.mark.parametrize(("failures", "problem"), [(4, None), (5, "the name is taken")])
async def test_only_the_fifth_failed_start_is_reported(cluster, failures, problem):
    cluster.start_errors = [ConnectionError("the name is taken")] * failures
    assert await cluster.deploy() == {"a": problem}
    await eventually(lambda: cluster.runs_shard("a"))


async def test_a_bad_setting_is_reported_at_once_and_leaves_no_actor(cluster):
    cluster.start_errors = [SetupError("the directory is not writable")]
    assert await cluster.deploy() == {"a": "the directory is not writable"}
    assert not cluster.shards


async def test_a_redeploy_replaces_a_shard_only_if_its_config_has_changed(cluster):
    await cluster.deploy(generation=1, dram="1GiB")
    first = cluster.shards["a"]
    await cluster.deploy(generation=2, dram="1GiB")
    assert (cluster.shards["a"], first.stopped) == (first, False)
    await cluster.deploy(generation=3, dram="2GiB")
    assert (cluster.shards["a"].config.dram_bytes, first.stopped) == (2 << 30, True)


async def test_a_change_outside_the_cache_leaves_the_keepers_running_and_reaches_the_shards(cluster):
    await cluster.deploy(generation=1)
    settings = Settings.parse({"models": [{"model": "m"}], "tenants": {"acme": {"disk": "1GiB"}}})
    await cluster.supervisor.configure(Deployed(settings, 2, IndexAddress("app", "cluster", "redis://fake")))
    assert await cluster.supervisor.shards() == {"a": None}
    await eventually(lambda: cluster.shards["a"].quotas)


async def test_an_older_generation_changes_nothing(cluster):
    await cluster.deploy(generation=2, dram="2GiB")
    await cluster.deploy(generation=1, dram="1GiB")
    assert cluster.shards["a"].config.dram_bytes == 2 << 30


async def test_a_shard_of_a_release_that_lacks_a_method_is_replaced(cluster):
    old = Shard(cluster)
    old.arena_bytes = AsyncMock(side_effect=AttributeError)
    cluster.shards["a"] = old
    assert await cluster.deploy() == {"a": None}
    assert (old.stopped, old.config) == (True, None)


async def test_a_shard_that_cannot_check_in_is_replaced(cluster):
    old = cluster.shards["a"] = Shard(cluster)
    old.check_in = AsyncMock(side_effect=AttributeError)
    assert (await cluster.deploy(), old.stopped) == ({"a": None}, True)


async def test_a_supervisor_exits_when_newer_code_is_deployed(cluster, monkeypatch):
    await cluster.deploy(generation=1)
    monkeypatch.setattr(supervisor, "version", lambda package: "2.0")
    monkeypatch.setattr(supervisor, "os", SimpleNamespace(_exit=Mock(side_effect=InterruptedError)))
    await cluster.deploy(generation=1)
    with pytest.raises(InterruptedError):
        await cluster.deploy(generation=2)


async def test_a_clear_reaches_redis_and_the_shards_and_its_epoch_rises_though_the_clock_goes_back(
    cluster, monkeypatch
):
    await cluster.deploy()
    first = await cluster.supervisor.begin_clear(["dram", "disk"])
    monkeypatch.setattr(epoch_log, "time", SimpleNamespace(time_ns=lambda: 0))
    second = await cluster.supervisor.begin_clear(["dram"])
    assert second == {"dram": first["dram"] + 1, "disk": first["disk"]}
    assert await cluster.redis.merge_epochs({}) == second
    await eventually(lambda: cluster.shards["a"].epochs == second)


async def test_a_clear_works_while_redis_is_down(cluster):
    cluster.redis = SimpleNamespace(merge_epochs=AsyncMock(side_effect=ConnectionError))
    await cluster.deploy()
    epochs = await cluster.supervisor.begin_clear(["disk"])
    assert list(epochs) == ["disk"]
    await eventually(lambda: cluster.shards["a"].epochs == epochs)


async def test_a_clear_that_redis_has_lost_is_written_again(cluster, monkeypatch):
    monkeypatch.setattr(epoch_log, "_COPY_INTERVAL_S", 0.001)
    cluster.supervisor = ShardSupervisor("app", cluster)
    try:
        await cluster.deploy()
        epochs = await cluster.supervisor.begin_clear(["disk"])
        cluster.redis._epochs.clear()
        await eventually(lambda: cluster.redis._epochs == epochs, timeout_s=60)
    finally:
        await cluster.supervisor._background.close()


async def test_a_new_supervisor_learns_of_earlier_clears_from_redis_and_from_the_shards(cluster):
    await cluster.redis.merge_epochs({"dram": 5})
    cluster.shards["a"] = Shard(cluster)
    cluster.shards["a"].epochs = {"disk": 7}
    await cluster.deploy()
    assert cluster.shards["a"].epochs == await cluster.redis.merge_epochs({}) == {"dram": 5, "disk": 7}


async def test_a_restarted_supervisor_does_not_say_that_there_are_no_shards(cluster):
    with pytest.raises(ConnectionError, match="restarted"):
        await cluster.supervisor.shards()
    assert await cluster.deploy() == {"a": None}


async def test_a_head_that_is_away_is_a_connection_error_so_that_gateways_go_on_reminding(monkeypatch):
    actor_class = SimpleNamespace(remote=Mock(side_effect=GetTimeoutError("no answer from the GCS")))
    monkeypatch.setattr(ray, "remote", lambda **options: lambda cls: actor_class)
    deployed = Deployed(Settings.parse({"models": [{"model": "m"}]}), 1, IndexAddress("app", "cluster", None))
    with pytest.raises(ConnectionError, match="no answer from the GCS"):
        await supervisor.ensure_supervisor(deployed)


async def test_without_redis_the_supervisor_is_the_index(cluster):
    await cluster.deploy(redis_url=None)
    epochs = await cluster.supervisor.begin_clear(["disk"])
    assert await cluster.supervisor.feed("merge_epochs", {}) == epochs
    assert await cluster.redis.merge_epochs({}) == {}


async def test_a_deleted_application_takes_all_its_shards_and_its_supervisor_along(cluster):
    await cluster.deploy()
    cluster.shards["of an earlier supervisor"] = Shard(cluster)
    shards = list(cluster.shards.values())
    cluster.kill_supervisor.side_effect = asyncio.CancelledError
    cluster.has_application = False
    await eventually(lambda: cluster.kill_supervisor.called)
    assert (cluster.shards, [shard.stopped for shard in shards]) == ({}, [True, True])
