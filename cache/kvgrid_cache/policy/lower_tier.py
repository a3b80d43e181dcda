"""What a tier below DRAM must offer, so that a shard can restore from it."""

from typing import Protocol

from kvgrid_cache.types.chunk import Chunk, Tier
from kvgrid_cache.types.rates import Meter


class Source(Protocol):
    """The local disk, or another node's shard."""

    name: str
    tier: Tier
    meter: Meter

    async def read(self, key: bytes, size: int, buffer: memoryview) -> tuple[Chunk, int] | None:
        """Fills `buffer` with verified bytes, and returns their chunk and checksum.

        Whether it returns, raises or is cancelled, it ends only once nothing can write to `buffer` any more.
        """
