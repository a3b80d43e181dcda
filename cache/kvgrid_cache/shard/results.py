"""What the shard actor's methods return."""

from typing import NamedTuple

from kvgrid_cache.index.publisher import FeedMark
from kvgrid_cache.shard.pins import Pin
from kvgrid_cache.types.protocol import Staged


class FlushResult(NamedTuple):
    """What became of a shard's writes."""

    dropped: int
    """The writes that reached no disk since the shard started."""
    mark: FeedMark | None
    """How far a mirror must get to show the other writes. None if the index cannot be reached."""


class SurveyResult(NamedTuple):
    """Where one shard would find the chunks of a prefix."""

    node: str
    staged: Staged


class ForgetResult(NamedTuple):
    """What a shard has removed."""

    chunks: int
    """How many of the chunks the shard held."""
    mark: FeedMark | None
    """How far a mirror must get to show that they are gone. None if the index cannot be reached."""


class PinResult(NamedTuple):
    """The effect of setting or removing a pin on one shard."""

    previous: Pin | None
    """The pin that had this name before."""
    pinned: list[bool]
    """For each key of the new pin, whether this shard holds the chunk and has pinned it."""
