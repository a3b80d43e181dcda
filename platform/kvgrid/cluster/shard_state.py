"""What the supervisor knows of one node's shard, and what it wants of it."""

from dataclasses import dataclass
from enum import IntEnum

from kvgrid_cache.shard.report import ShardReport

STARTING = "starting"
"""The problem of a shard that has neither started nor failed."""


class Phase(IntEnum):
    """How far a node has got on its way out of the cluster."""

    STAYS = 0
    DRAINS = 1
    RELEASED = 2
    """It has no shard, so that Ray's autoscaler can remove it."""


@dataclass(slots=True)
class ShardState:
    """It outlives the node's keeper, which a redeploy replaces."""

    # The keeper sets these.

    problem: str | None = STARTING
    """None while the shard runs."""
    last_arena_bytes: int = 0
    """The size of the last arena that the shard had."""
    report: ShardReport | None = None
    """The shard's last report, also while it is down."""

    # `ScaleDown` sets these, and the keeper follows them.

    phase: Phase = Phase.STAYS
    may_leave: frozenset[str] = frozenset()
    """The nodes that are idle and free to go. No drain sends chunks to them."""
