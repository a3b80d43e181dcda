"""The running replicas of each deployment, as this process's Serve handles know them.

This is not part of serve_adapter.py, because Serve pickles that module by value, and it would then get its own copy.
"""

from typing import Any, Generic, NamedTuple, TypeVar

from kvgrid_router.cost import Candidate

Metadata = TypeVar("Metadata")


class Roster(NamedTuple, Generic[Metadata]):
    """One deployment's running replicas."""

    candidates: list[Candidate]
    metadata: dict[str, Metadata]
    """What each replica has published through Serve, by its id. The router does not read it."""


_rosters: dict[str, Roster[Any]] = {}


def get_roster(deployment: str) -> Roster[Any]:
    """Empty until Serve has told this process of the deployment's replicas."""
    return _rosters.get(deployment) or Roster([], {})


def set_roster(deployment: str, roster: Roster[Any]) -> None:
    _rosters[deployment] = roster
