"""What a shard tells the supervisor each second."""

from typing import NamedTuple

from kvgrid_cache.shard.drain import DrainReport


class ShardReport(NamedTuple):
    """What the supervisor needs to keep a shard's orders current, and to decide whether its node may go."""

    shard: str
    has_disk: bool
    orders_digest: int
    drain: DrainReport | None
    """None unless the shard is draining."""
