"""Decides which nodes give up their shard, so that Ray's autoscaler can remove them. It does no I/O.

Any actor keeps its node from the autoscaler, and Ray cannot be asked whether it would remove a node that has one. So a
node is released only if nothing that Ray shows speaks against its removal, and its shard returns if it is still there
after the autoscaler's idle timeout. A shard's disk is left as it is, so that mistake costs only what was in DRAM.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kvgrid.cluster.autoscaler import ManagedNode
from kvgrid.cluster.node_roles import is_head, other_work, runs_engine, storage_reason
from kvgrid.cluster.overview import NodeNote, NodeState
from kvgrid.cluster.ray_cluster import RayNode
from kvgrid.cluster.shard_state import STARTING, Phase, ShardState
from kvgrid.config.settings import CacheSettings, ScaleDownSettings
from kvgrid_cache.shard.drain import DrainReport

_WAIT_BEYOND_TIMEOUT_S = 120.0
_WAIT_FOR_UNKNOWN_TIMEOUT_S = 900.0
_FIRST_PAUSE_S = 3600.0
_PAUSE_FACTOR = 4
_SHOW_GONE_S = 3600.0
_OTHER_WORK = "other work came to it after it was drained"
logger = logging.getLogger("kvgrid.cluster.supervisor")


@dataclass(slots=True)
class _Pause:
    """A time without further tries, after one that was in vain. Each is longer than the one before."""

    until: float = 0.0
    length_s: float = _FIRST_PAUSE_S

    def begin(self, now: float) -> None:
        if now >= self.until:
            self.until = now + self.length_s
            self.length_s *= _PAUSE_FACTOR


@dataclass(slots=True)
class _Floor:
    """How many nodes of a group the autoscaler was seen to keep."""

    nodes: int
    pause: _Pause


@dataclass(slots=True)
class _Node:
    """One node's way out."""

    idle_since: float
    pause: _Pause
    paused_because: str = ""
    phase_since: float = 0.0
    blocked_s: float = 0.0
    """For how long its drain could reach no other disk."""
    is_free: bool = False
    """Nothing but time keeps it."""
    kept_because: str | None = None
    """None also if there is nothing to tell: it has a replica, is the head, or is not the autoscaler's."""


class ScaleDown:
    """Sets the `phase` and `may_leave` of each shard's state. Only the supervisor's event loop may call it."""

    def __init__(self, app: str, states: Mapping[str, ShardState], clock: Callable[[], float] = time.monotonic) -> None:
        """`states` is the supervisor's own dictionary, which changes as nodes come and go."""
        self._app = app
        self._states = states
        self._clock = clock
        self._settings = ScaleDownSettings()
        self._updated_at = clock()
        self._nodes: dict[str, _Node] = {}
        self._floors: dict[str, _Floor] = {}
        self._released: dict[str, str] = {}
        """What each released node's drain came to."""
        self._gone: dict[str, tuple[float, str]] = {}

    def keep(self, node: str) -> None:
        """Takes the node as busy just now. It stops draining, or gets its shard back."""
        if node in self._nodes and node in self._states:
            self._nodes[node].idle_since = self._clock()
            self._stay(node, None)

    def update(self, cache: CacheSettings, nodes: Mapping[str, RayNode], managed: Mapping[str, ManagedNode]) -> None:
        """`nodes` are all that are alive, and `managed` those of them that the autoscaler has started."""
        self._settings = cache.scale_down
        self._follow_nodes()
        group_sizes = Counter(node.group for node in managed.values())
        idle = []
        for node_id in self._nodes:
            if node_id not in nodes:  # it has just died
                continue
            if node_id not in managed or is_head(nodes[node_id]):
                self.keep(node_id)
                continue
            storage = storage_reason(nodes[node_id]["Labels"], cache.node_selector)
            if self._is_idle(node_id, storage, managed[node_id]):
                self._note_refusal(node_id, managed[node_id], group_sizes)
                idle.append(node_id)

        idle.sort(key=lambda node_id: (-self._states[node_id].phase, self._nodes[node_id].idle_since))
        free = [node_id for node_id in idle if self._can_be_spared(node_id, managed[node_id], group_sizes)]
        self._keep_the_last_shard(free)
        for node_id in free:
            self._advance(node_id)
        may_leave = frozenset(free)
        for state in self._states.values():
            state.may_leave = may_leave
        self._updated_at = self._clock()

    def notes(self) -> list[NodeNote]:
        notes = [NodeNote(node=node, state="gone", detail=outcome) for node, (_, outcome) in self._gone.items()]
        for node_id, state in self._states.items():
            if described := self._describe(node_id, state):
                notes.append(NodeNote(node=node_id, state=described[0], detail=described[1]))
        return notes

    def _follow_nodes(self) -> None:
        now = self._clock()
        for node_id in self._nodes.keys() - self._states.keys():
            del self._nodes[node_id]
            if node_id in self._released:
                self._gone[node_id] = (now, self._released.pop(node_id))
        for node_id in self._states.keys() - self._nodes.keys():
            self._nodes[node_id] = _Node(idle_since=now, pause=_Pause())
        self._gone = {node: gone for node, gone in self._gone.items() if now - gone[0] < _SHOW_GONE_S}

    def _is_idle(self, node_id: str, storage: str | None, managed: ManagedNode) -> bool:
        """Makes a node stay unless it is idle, and is not meant for storage."""
        node = self._nodes[node_id]
        now = self._clock()
        if runs_engine(managed, self._app):
            node.pause = _Pause()
            self.keep(node_id)
            return False
        work = other_work(managed)
        if work and self._states[node_id].phase is not Phase.STAYS:  # work that comes and goes would do this again
            self._pause(node, _OTHER_WORK)
        reason = (storage or work) if self._settings.enabled else "cache.scale_down.enabled is false"
        if reason:
            node.idle_since = now
            self._stay(node_id, reason)
        return not reason

    def _note_refusal(self, node_id: str, managed: ManagedNode, group_sizes: Counter[str]) -> None:
        """Notices that a released node should have gone by now."""
        if self._states[node_id].phase is not Phase.RELEASED:
            return
        node = self._nodes[node_id]
        now = self._clock()
        wait_s = self._wait_s(managed)
        if managed.idle_s > wait_s:
            floor = self._floors.setdefault(managed.group, _Floor(0, _Pause()))
            floor.nodes = group_sizes[managed.group]
            floor.pause.begin(now)
        # Ray does not see it idle. Another application's shard may still have been draining, so that time is allowed.
        elif now - node.phase_since > wait_s + self._settings.idle_s + self._settings.drain_s:
            self._pause(node, _OTHER_WORK)

    def _pause(self, node: _Node, reason: str) -> None:
        node.pause.begin(self._clock())
        node.paused_because = reason

    def _wait_s(self, managed: ManagedNode) -> float:
        if self._settings.wait_s is not None:
            return self._settings.wait_s
        if managed.idle_timeout_s is None:
            return _WAIT_FOR_UNKNOWN_TIMEOUT_S
        return managed.idle_timeout_s + _WAIT_BEYOND_TIMEOUT_S

    def _can_be_spared(self, node_id: str, managed: ManagedNode, staying: Counter[str]) -> bool:
        """Takes the node out of `staying`, which counts each group's nodes, or else makes it stay."""
        now = self._clock()
        pause = self._nodes[node_id].pause
        floor = self._floors.get(managed.group)
        group = f"the group {managed.group}" if managed.group else "its group"
        if now < pause.until:
            reason = f"{self._nodes[node_id].paused_because}. The next try is in {_duration(pause.until - now)}"
        elif staying[managed.group] <= managed.min_workers:
            reason = f"{group} has min_workers: {managed.min_workers}"
        elif floor and now < floor.pause.until and staying[managed.group] <= floor.nodes:
            reason = (
                f"the autoscaler did not take {group} below {floor.nodes} node(s). If that is not its minimum, "
                f"raise cache.scale_down.wait_s. The next try is in {_duration(floor.pause.until - now)}"
            )
        else:
            staying[managed.group] -= 1
            return True
        self._stay(node_id, reason)
        return False

    def _keep_the_last_shard(self, free: list[str]) -> None:
        """A drain needs a disk that stays, and a gateway needs a shard to start. Takes that node out of `free`."""
        reports = {node: state.report for node, state in self._states.items() if state.report}
        disks = {
            node
            for node, report in reports.items()
            if report.has_disk and not (report.drain and report.drain.by_operator)
        }
        needed = disks or reports.keys()
        if needed and needed <= set(free):
            last = next(node for node in reversed(free) if node in needed)
            free.remove(last)
            self._stay(last, "no other node that stays has a disk" if disks else "no other shard would stay")

    def _advance(self, node_id: str) -> None:
        node = self._nodes[node_id]
        state = self._states[node_id]
        now = self._clock()
        node.is_free = True
        node.kept_because = None
        drain = state.report.drain if state.report else None
        if state.phase is Phase.STAYS and now - node.idle_since >= self._settings.idle_s:
            logger.info("Node %s is idle, and begins to drain", node_id)
            state.phase = Phase.DRAINS
            node.blocked_s = 0.0
            node.phase_since = now
        elif state.phase is Phase.DRAINS:
            if state.problem is None and drain and drain.blocked:
                # An outage of Redis or of the network must not use up the time for the drain.
                node.phase_since += now - self._updated_at
                node.blocked_s += now - self._updated_at
                if node.blocked_s > self._settings.drain_s:  # the next update makes it stay, and take chunks again
                    self._pause(node, "its drain could reach no other disk")
            elif (drain and drain.finished) or now - node.phase_since >= self._settings.drain_s:
                self._released[node_id] = _outcome(drain)
                logger.warning("Node %s is left to the autoscaler: %s", node_id, self._released[node_id])
                state.phase = Phase.RELEASED
                node.phase_since = now

    def _stay(self, node_id: str, reason: str | None) -> None:
        state = self._states[node_id]
        if state.phase is not Phase.STAYS:
            logger.warning("Node %s keeps its shard after all: %s", node_id, reason or "it is needed")
        if state.phase is Phase.RELEASED:
            state.problem = STARTING
            del self._released[node_id]
        state.phase = Phase.STAYS
        self._nodes[node_id].is_free = False
        self._nodes[node_id].kept_because = reason

    def _describe(self, node_id: str, state: ShardState) -> tuple[NodeState, str] | None:
        node = self._nodes.get(node_id)
        drain = state.report.drain if state.report else None
        now = self._clock()
        if state.phase is Phase.RELEASED:
            return "released", f"{self._released[node_id]}. Its shard returns unless Ray's autoscaler removes it"
        if node and state.phase is Phase.DRAINS:
            left_s = node.phase_since + self._settings.drain_s - now
            return "draining", f"it is idle, and goes within {_duration(left_s)}: {_progress(drain)}"
        if drain and drain.by_operator:
            if drain.finished:
                return "drained", f"{_outcome(drain)}. `kvgrid cache drain --undo` lets it take chunks again"
            return "draining", f"on an operator's order: {_progress(drain)}"
        if node and node.is_free:
            return "idle", f"it has no work, and drains in {_duration(node.idle_since + self._settings.idle_s - now)}"
        if node and node.kept_because:
            return "kept", node.kept_because
        return None


def _progress(drain: DrainReport | None) -> str:
    if drain is None:
        return "its shard has not begun"
    waiting = ". It waits, because no other disk can be reached" if drain.blocked else ""
    return f"{drain.moved:,} chunks moved, {drain.left:,} left{waiting}"


def _outcome(drain: DrainReport | None) -> str:
    if drain is None:
        return "its shard was down, so no chunk was moved"
    moved = f"{drain.moved:,} chunks were moved"
    if not drain.left and not drain.only_in_dram:
        return f"{moved}, and none was left behind"
    outcomes = [moved]
    if drain.left:
        cause = "the other disks had no room for" if drain.finished else "cache.scale_down.drain_s left no time for"
        outcomes.append(f"{cause} {drain.left:,}")
    if drain.only_in_dram:
        outcomes.append(f"{drain.only_in_dram:,} in its DRAM were on no disk ({drain.pinned_only_in_dram:,} pinned)")
    return ", and ".join(outcomes)


def _duration(seconds: float) -> str:
    if seconds >= 2 * 3600:
        return f"{seconds / 3600:.0f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 2 * 60 else f"{max(0, seconds):.0f} s"
