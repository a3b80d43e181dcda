"""Which nodes give up their shard and when, on a clock that the test turns."""

import pytest

from kvgrid.cluster import autoscaler, node_roles, ray_compat
from kvgrid.cluster.autoscaler import Autoscaler, ManagedNode
from kvgrid.cluster.ray_compat import NodeActivity, head_node_resources
from kvgrid.cluster.scale_down import ScaleDown
from kvgrid.cluster.shard_state import STARTING, Phase, ShardState
from kvgrid.config.settings import CacheSettings
from kvgrid.replica.followers import EngineFollower
from kvgrid_cache.shard.drain import DrainReport
from kvgrid_cache.shard.report import ShardReport

REPLICA = "ServeReplica:app:Replica-llama"
HOUR = 3600


class World:
    """A head and a group of workers. Unless a test sets `drain`, a shard that is told to drain finishes at once."""

    def __init__(self, *workers, head_disk=True, **cache):
        self.now = 0.0
        self.cache = CacheSettings.parse(cache)
        self.nodes = {}
        self.managed = {}
        self.states = {}
        self.drain = DrainReport(False, moved=7, left=0, finished=True, blocked=False)
        self.releases = 0
        self.plan = ScaleDown("app", self.states, lambda: self.now)
        self.add("head", has_disk=head_disk)
        self.nodes["head"]["Resources"] = head_node_resources()
        for name in workers:
            self.add(name)

    def add(self, name, has_disk=True):
        self.nodes[name] = {"Labels": {}, "Resources": {}}
        self.managed[name] = ManagedNode("head" if name == "head" else "gpu", [], False, 0.0)
        self.states[name] = ShardState(problem=None, report=ShardReport(name, has_disk, 0, None))

    def remove(self, name):
        del self.nodes[name], self.managed[name], self.states[name]

    def set(self, name, **facts):
        self.managed[name] = self.managed[name]._replace(**facts)

    def wait(self, seconds, step=10):
        for _ in range(0, seconds, step):
            released = self.in_phase(Phase.RELEASED)
            self.plan.update(self.cache, self.nodes, self.managed)
            self.releases += len(self.in_phase(Phase.RELEASED) - released)
            self.now += step
            for name, state in self.states.items():
                state.report = state.report._replace(drain=self.drain if state.phase else None)
                if name in self.managed:
                    self.set(name, idle_s=self.managed[name].idle_s + step if state.phase is Phase.RELEASED else 0)
        return self

    def in_phase(self, phase):
        return {name for name, state in self.states.items() if state.phase is phase}

    def note(self, name):
        return next((f"{note['state']}: {note['detail']}" for note in self.plan.notes() if note["node"] == name), None)


def test_an_idle_node_drains_after_five_minutes_and_is_then_released():
    world = World("a").wait(300)
    assert (world.note("a"), world.note("head")) == ("idle: it has no work, and drains in 0 s", None)
    assert world.wait(10).note("a") == "draining: it is idle, and goes within 10 min: 7 chunks moved, 0 left"
    assert world.wait(10).in_phase(Phase.RELEASED) == {"a"}
    world.remove("a")
    assert world.wait(10).note("a") == "gone: 7 chunks were moved, and none was left behind"
    assert world.wait(2 * HOUR, step=600).note("a") is None


@pytest.mark.parametrize(
    ("labels", "cache", "facts", "note"),
    [
        ({}, {}, {"actors": [REPLICA]}, None),
        ({}, {}, {"actors": ["EngineFollower"]}, None),
        ({}, {}, {"actors": ["ServeReplica:app:Gateway"]}, "kept: it runs ServeReplica:app:Gateway"),
        ({}, {}, {"uses_resources": True}, "kept: a task or a placement group"),
        ({}, {}, {"min_workers": 1}, "kept: the group gpu has min_workers: 1"),
        ({"kvgrid/storage": "True"}, {}, {}, "kept: it has the label kvgrid/storage=true"),
        ({"kvgrid/storage": "no"}, {}, {}, "kept: its label kvgrid/storage is 'no', which is neither"),
        ({"kvgrid/disk": "30TB"}, {}, {}, "kept: its label kvgrid/disk marks it for storage"),
        ({"x": "y"}, {"node_selector": {"x": "y"}}, {}, "kept: cache.node_selector selects it"),
        ({}, {"scale_down": {"enabled": False}}, {}, "kept: cache.scale_down.enabled is false"),
    ],
)
def test_a_node_that_is_in_use_or_meant_for_storage_stays(labels, cache, facts, note):
    world = World("a", **cache)
    world.nodes["a"]["Labels"] = labels
    world.set("a", **facts)
    assert (world.wait(HOUR, step=100).releases, world.states["head"].may_leave) == (0, frozenset())
    assert world.note("a") is None if note is None else world.note("a").startswith(note)


def test_a_label_lets_a_selected_node_go():
    world = World("a", node_selector={"x": "y"})
    world.nodes["a"]["Labels"] = {"x": "y", "kvgrid/disk": "1TB", "kvgrid/storage": "false"}
    assert world.wait(400).in_phase(Phase.RELEASED) == {"a"}


def test_without_an_autoscaler_nothing_goes_and_nothing_is_said():
    world = World("a", "b")
    world.managed = {}
    assert (world.wait(HOUR, step=100).releases, world.plan.notes()) == (0, [])


def test_only_the_nodes_above_min_workers_go_and_the_longest_idle_first():
    world = World("a").wait(50)
    for name in "bc":
        world.add(name)
        world.wait(50)
    for name in "abc":
        world.set(name, min_workers=1)
    assert world.wait(600).in_phase(Phase.RELEASED) == {"a", "b"}


def test_a_drain_avoids_the_nodes_that_will_go_later():
    world = World("a", "busy").wait(200)
    world.set("busy", actors=[REPLICA])
    world.add("b")
    world.wait(110)
    assert (world.in_phase(Phase.DRAINS), world.states["a"].may_leave) == ({"a"}, {"a", "b"})


def test_the_last_disk_stays_and_takes_the_chunks_of_the_others():
    world = World("a", "b", head_disk=False).wait(600)
    (kept,) = world.in_phase(Phase.STAYS) - {"head"}
    assert world.note(kept) == "kept: no other node that stays has a disk"


def test_a_drain_that_is_too_long_is_cut_off_but_not_by_an_outage():
    world = World("a")
    world.drain = DrainReport(False, moved=0, left=9000, finished=False, blocked=True)
    assert "no other disk can be reached" in world.wait(800).note("a")
    world.drain = DrainReport(False, moved=1000, left=8000, finished=False, blocked=False)
    assert world.wait(580).in_phase(Phase.DRAINS) == {"a"}
    assert "1,000 chunks were moved, and cache.scale_down.drain_s left no time for 8,000" in world.wait(40).note("a")


def test_a_drain_that_stays_blocked_is_given_up_so_that_the_node_takes_chunks_again():
    world = World("a")
    world.drain = DrainReport(False, moved=0, left=9000, finished=False, blocked=True)
    assert world.wait(1000).note("a").startswith("kept: its drain could reach no other disk. The next try")
    assert (world.releases, world.in_phase(Phase.DRAINS)) == (0, set())


def test_chunks_that_were_only_in_dram_are_not_called_safe():
    world = World("a")
    world.drain = DrainReport(False, 0, 0, finished=True, blocked=False, only_in_dram=9, pinned_only_in_dram=4)
    assert "0 chunks were moved, and 9 in its DRAM were on no disk (4 pinned)." in world.wait(320).note("a")


@pytest.mark.parametrize("after_s", [290, 310, 400])
def test_a_node_that_gets_a_replica_keeps_its_shard_or_gets_it_back(after_s):
    world = World("a").wait(after_s)
    was_released = world.states["a"].phase is Phase.RELEASED
    world.plan.keep("a")
    assert (world.states["a"].phase, world.states["a"].problem) == (Phase.STAYS, STARTING if was_released else None)
    assert world.wait(290).in_phase(Phase.STAYS) == {"head", "a"}


@pytest.mark.parametrize(("timeout_s", "wait_s"), [(None, 900), (60, 180)])
def test_a_shard_returns_to_a_node_that_the_autoscaler_keeps_and_seldom_tries_again(timeout_s, wait_s):
    world = World("a")
    world.set("a", idle_timeout_s=timeout_s)
    assert world.wait(320 + wait_s).in_phase(Phase.RELEASED) == {"a"}
    assert world.wait(10).note("a").startswith("kept: the autoscaler did not take the group gpu below 1")
    assert world.wait(HOUR - 100, step=100).releases == 1
    assert world.wait(72 * HOUR, step=600).releases == 4


def test_a_group_that_has_grown_beyond_what_the_autoscaler_kept_loses_a_node_again():
    world = World("a").wait(1500)
    world.add("b")
    world.set("b", actors=[REPLICA])
    assert (world.releases, world.wait(30).in_phase(Phase.RELEASED)) == (1, {"a"})


def test_other_peoples_work_that_comes_and_goes_does_not_make_a_node_flap():
    world = World("a")
    for _ in range(6):
        world.wait(400).set("a", actors=["Training"])
        assert world.wait(10).in_phase(Phase.STAYS) == {"head", "a"}
        world.set("a", actors=[])
    assert world.releases == 1


def test_a_shard_returns_to_a_node_that_is_busy_with_work_that_ray_does_not_list():
    world = World("a").wait(320)
    for _ in range(20):
        world.set("a", idle_s=0)
        world.wait(100, step=100)
    assert (world.releases, world.in_phase(Phase.RELEASED)) == (1, set())


@pytest.mark.parametrize(
    ("version", "only_watches", "has_file", "managed"),
    [
        (None, False, False, {}),
        (2, True, False, {}),
        (2, False, False, {"typed": (0, None)}),
        (2, False, True, {"typed": (2, 30)}),
        (1, False, True, {"typed": (2, 30), "plain": (0, 240)}),
    ],
)
def test_only_a_real_autoscaler_manages_nodes(monkeypatch, tmp_path, version, only_watches, has_file, managed):
    config = tmp_path / "config.yaml"
    config.write_text("{idle_timeout_minutes: 4, available_node_types: {gpu: {min_workers: 2, idle_timeout_s: 30}}}")
    nodes = [NodeActivity("typed", "gpu", False, 0), NodeActivity("plain", "", False, 0)]
    monkeypatch.setattr(autoscaler.ray, "get_runtime_context", lambda: type("Context", (), {"gcs_address": "gcs"}))
    monkeypatch.setattr(ray_compat, "autoscaler_config_file", lambda _: config if has_file else None)
    monkeypatch.setattr(ray_compat, "autoscaler_only_watches", lambda _: only_watches)
    monkeypatch.setattr(ray_compat, "autoscaler_state", lambda: (version, nodes))
    monkeypatch.setattr(ray_compat, "actor_classes_by_node", lambda: {"typed": ["CacheShard"]})
    found = Autoscaler().managed_nodes()
    assert {name: (node.min_workers, node.idle_timeout_s) for name, node in found.items()} == managed
    assert not any(node.actors for node in found.values())


def test_an_engines_other_nodes_are_known_by_the_class_of_their_actors():
    assert node_roles.runs_engine(ManagedNode("gpu", [EngineFollower.__name__], False, 0), "app")
