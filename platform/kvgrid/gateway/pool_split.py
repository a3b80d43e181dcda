"""Notices that a model's replicas have different namespaces, and so cannot use each other's chunks."""

import logging
from collections import defaultdict
from collections.abc import Sequence

from kvgrid.messages import Geometry
from kvgrid.replica.api import ReplicaMetadata
from kvgrid_router.roster import Roster

_MAX_NAMES = 5
_NODE_ID_DIGITS = 12
logger = logging.getLogger("ray.serve")


def short_node_id(node: str) -> str:
    """The start of a Ray node's id, as messages show it."""
    return node[:_NODE_ID_DIGITS]


def describe_split(model: str, roster: Roster[ReplicaMetadata]) -> str | None:
    """Says how the other replicas differ from the largest group. None if all have one namespace."""
    geometries: dict[bytes, Geometry] = {}
    nodes: defaultdict[bytes, list[str]] = defaultdict(list)
    for candidate in roster.candidates:
        geometry = roster.metadata.get(candidate.replica, {}).get("geometry")
        if geometry is not None:
            geometries[geometry.namespace] = geometry
            nodes[geometry.namespace].append(short_node_id(candidate.node))
    if len(geometries) < 2:
        return None
    largest, *others = sorted(nodes, key=lambda namespace: (-len(nodes[namespace]), namespace))
    sentences = [f"The pool of {model} is split: its replicas have {len(nodes)} namespaces, which share no hits."]
    for namespace in others:
        differences = _differences(geometries[namespace], geometries[largest])
        sentences.append(
            f"Unlike on node {_some(nodes[largest])}, the model on node {_some(nodes[namespace])} {differences}."
        )
    sentences.append("Unless an update is under way, make the nodes alike, and raise the model's `restart`.")
    return " ".join(sentences)


class SplitLog:
    """Logs each split once, and again when it changes."""

    def __init__(self) -> None:
        self._rosters: dict[str, Roster[ReplicaMetadata]] = {}
        self._splits: dict[str, str | None] = {}

    def check(self, model: str, roster: Roster[ReplicaMetadata]) -> bool:
        """Returns whether the model's pool is split."""
        if roster is not self._rosters.get(model):  # Serve's router replaces the roster when anything changes
            self._rosters[model] = roster
            split = describe_split(model, roster)
            if split is not None and split != self._splits.get(model):
                logger.warning(split)
            self._splits[model] = split
        return self._splits[model] is not None


def _differences(geometry: Geometry, usual: Geometry) -> str:
    own = dict(geometry.identity)
    others = dict(usual.identity)
    names_by_verb = {
        "has": [name for name in own if name not in others],
        "lacks": [name for name in others if name not in own],
        "differs in": [name for name in own if name in others and own[name] != others[name]],
    }
    clauses = [f"{verb} {_some(names)}" for verb, names in names_by_verb.items() if names]
    return ", and ".join(clauses) or "differs"


def _some(names: Sequence[str]) -> str:
    distinct = sorted(set(names))
    shown = ", ".join(distinct[:_MAX_NAMES])
    return shown if len(distinct) <= _MAX_NAMES else f"{shown} and {len(distinct) - _MAX_NAMES} more"
