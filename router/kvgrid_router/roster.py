"""The running replicas of each deployment, as this process's Serve handles know them.

Apart from the adapter, because Serve pickles that module by value and would give it a private copy.
"""

from typing import Any, NamedTuple

from kvgrid_router.cost import Candidate


class Roster(NamedTuple):
    candidates: list[Candidate]
    metadata: dict[str, dict[str, Any]]


_rosters: dict[str, Roster] = {}


def get_roster(deployment: str) -> Roster:
    return _rosters.get(deployment) or Roster([], {})


def set_roster(deployment: str, roster: Roster) -> None:
    _rosters[deployment] = roster
