"""The supervisor over real shards in this process: pins and drains across restarts, and nodes that go."""

import asyncio
import secrets
import time
from types import SimpleNamespace

import pytest

from kvgrid.cluster import scale_down, shard_keeper, supervisor
from kvgrid.cluster.autoscaler import ManagedNode
from kvgrid.cluster.deployed import Deployed
from kvgrid.cluster.ray_compat import head_node_resources
from kvgrid.config.settings import Settings
from kvgrid_cache.index.address import IndexAddress
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.named_actor import proxy
from kvgrid_cache.shard import actor
from kvgrid_cache.shard.api import ShardApi
from kvgrid_cache.shard.orders import PinOrder
from tests.support import eventually, get, keys_of, put

KEYS = keys_of("prefix", 30)


class Cluster:
    """Stands in for `RayCluster`. A node's name is its folder, and its id is new each time that it starts."""

    def __init__(self, directory):
        self._app = secrets.token_hex()
        self._directory = directory
        self.now = 0.0
        self.redis = EmbeddedFeed()
        self.ids = {}
        self.actors = {}
        self.cut_off = set()
        self.idle = set()
        self.supervisor = None

    async def start(self, *names):
        self.ids |= {name: f"{name}-{secrets.token_hex(4)}" for name in names}
        if self.supervisor is None:
            await self.restart_supervisor()
        await eventually(lambda: all(self.runs(name) for name in names))
        await self.settle()

    async def stop(self, *names):
        for name in names:
            shard = self.actors.pop(self.ids.pop(name), None)
            if shard:
                await shard.stop()

    async def stop_all(self):
        await self.supervisor._background.close()
        self.supervisor = None
        await self.stop(*self.ids)
        self.redis = EmbeddedFeed()

    async def restart_supervisor(self):
        if self.supervisor:
            await self.supervisor._background.close()
        self.supervisor = supervisor.ShardSupervisor(self._app, self)
        self.supervisor._scale_down = scale_down.ScaleDown(self._app, self.supervisor._states, lambda: self.now)
        cache = {"dirs": str(self._directory), "dram": "1MiB", "disk": "2MiB", "io_threads": 1}
        settings = Settings.parse({"models": [{"model": "m"}], "cache": cache})
        await self.supervisor.configure(Deployed(settings, 1, IndexAddress(self._app, "cluster", "redis://fake")))

    def runs(self, name):
        state = self.supervisor._states.get(self.ids[name])
        return state and state.problem is None and self.ids[name] in self.actors

    def __getitem__(self, name):
        return self.actors[self.ids[name]]._running

    def notes(self):
        return {note["node"].split("-")[0]: note["state"] for note in self.supervisor._scale_down.notes()}

    async def settle(self):
        shards = [shard._running for shard in self.actors.values()]
        for _ in range(2):
            flushed = await asyncio.gather(*(shard.flush() for shard in shards))
        for shard in shards:
            shard.store.dram.discard_all()
            await shard.pool.wait_for([mark for _, mark in flushed])

    async def alive_nodes(self):
        return [
            {
                "NodeID": node,
                "Labels": {"kvgrid/subdir": name},
                "Resources": {"object_store_memory": 1 << 30} | (head_node_resources() if name == "head" else {}),
                "NodeManagerHostname": name,
                "NodeManagerAddress": "127.0.0.1",
            }
            for name, node in self.ids.items()
        ]

    async def managed_nodes(self):
        return {node: ManagedNode("gpu", [], name not in self.idle, 0) for name, node in self.ids.items()}

    async def application_exists(self):
        return True

    async def kill_shard(self, node):
        self.actors.pop(node, None)

    def shard(self, node):
        async def send(method, *arguments):
            if node not in self.actors or node in self.cut_off:
                raise ConnectionError(f"{node} is not running")
            return await getattr(self.actors[node], method)(*arguments)

        return SimpleNamespace(within=lambda timeout_s: proxy(ShardApi, send))

    def shard_creator(self, node):
        async def create():
            if node in self.ids.values() and node not in self.actors:
                self.actors[node] = actor.CacheShard()

        return create


@pytest.fixture
async def cluster(monkeypatch, tmp_path):
    cluster = Cluster(tmp_path)
    monkeypatch.setattr(supervisor, "_ROUND_S", 0.004)
    monkeypatch.setattr(supervisor, "version", lambda package: "1.0")
    monkeypatch.setattr(shard_keeper, "_CHECK_INTERVAL_S", 0.01)
    monkeypatch.setattr(IndexAddress, "open", lambda address: cluster.redis)
    monkeypatch.setattr(actor, "shard_actor", lambda app, node: cluster.shard(node))
    monkeypatch.setattr(actor, "gc", SimpleNamespace(freeze=lambda: None, set_threshold=lambda count: None))
    monkeypatch.setattr(actor, "_export_metrics", lambda shard: asyncio.sleep(0))
    yield cluster
    await cluster.stop_all()


def pins_of(shard):
    return set(shard.status()["pins"])


async def test_pins_and_their_ends_reach_shards_that_were_away_or_are_new_and_outlast_everything(cluster):
    await cluster.start("head", "away")
    for name in ("kept", "ended"):
        await cluster.supervisor.place_pin(name, PinOrder(keys=KEYS, until=time.time() + 600, tenant="acme"))
    await eventually(lambda: pins_of(cluster["away"]) == {"kept", "ended"})
    await cluster.stop("away")
    await cluster.supervisor.place_pin("ended", PinOrder(until=0))
    await cluster.supervisor.place_pin("missed", PinOrder(keys=KEYS, until=time.time() + 600, tenant="rival"))
    await eventually(lambda: pins_of(cluster["head"]) == {"kept", "missed"})
    await cluster["head"]._save_orders()

    await cluster.stop_all()
    await cluster.start("away")  # alone, it still believes in the pin that has ended
    await cluster.start("head", "new")
    await eventually(lambda: all(pins_of(cluster[name]) == {"kept", "missed"} for name in cluster.ids))
    details = (await cluster.supervisor.overview())["pin_details"]
    assert {name: pin["tenant"] for name, pin in details.items()} == {"kept": "acme", "missed": "rival"}

    await cluster.restart_supervisor()
    assert (await cluster.supervisor.place_pin("kept", PinOrder(until=0))).previous.tenant == "acme"


async def test_a_drain_reaches_a_shard_that_was_away_and_lasts_until_it_is_undone(cluster):
    await cluster.start("head", "a")
    await put(cluster["head"].store, KEYS)
    await cluster.settle()
    assert set(cluster["a"].store.disk)
    cluster.cut_off.add(cluster.ids["a"])
    await cluster.supervisor.place_drain(cluster.ids["a"], True)
    await eventually(lambda: cluster["head"].drain.orders.by_name)
    await cluster["head"]._save_orders()

    await cluster.stop_all()
    await cluster.start("head", "a")
    await eventually(lambda: cluster.notes().get("a") == "drained")
    assert set(cluster["head"].store.disk) == set(KEYS)

    await cluster["a"].set_draining(False)
    await cluster.restart_supervisor()  # the head still has the drain, and must not bring it back
    await eventually(lambda: not cluster["head"].drain.orders.in_force())
    assert not cluster["a"].status()["draining"]


async def test_nodes_that_go_drain_into_those_that_stay_and_one_returns_for_a_replica(cluster):
    await cluster.start("head", "first", "later")
    await put(cluster["head"].store, KEYS)
    await cluster.settle()
    held = set(cluster["later"].store.disk)
    assert held and set(cluster["first"].store.disk)
    cluster.idle.add("first")
    await eventually(lambda: cluster.notes().get("first") == "idle")
    cluster.now += 200
    await eventually(lambda: cluster.supervisor._scale_down._updated_at == 200)
    cluster.idle.add("later")
    await eventually(lambda: cluster.notes().get("later") == "idle")

    cluster.now += 100
    await eventually(lambda: cluster.ids["first"] not in cluster.actors)
    assert (set(cluster["later"].store.disk), cluster["later"].status()["draining"]) == (held, False)
    cluster.now += 200
    await eventually(lambda: list(cluster.actors) == [cluster.ids["head"]])
    assert await cluster.supervisor.shards() == {cluster.ids["head"]: None}
    assert len((await get(cluster["head"].store, KEYS)).offsets) == len(KEYS)

    assert await cluster.supervisor.wait_for_shards(cluster.ids["later"]) == {cluster.ids["later"]: None}
    assert (set(cluster["later"].store.disk), cluster["later"].status()["draining"]) == (held, False)
