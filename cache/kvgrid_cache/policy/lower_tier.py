"""The interface of a tier below DRAM.

`DiskTier` implements it for a node's own drives, and `PooledTier` for those together with the other nodes' shards.
`SharedTier` implements it for a folder or a bucket that many clusters use.

To add a tier:

1. Implement `LowerTier` and `Source` in a new package, and give that package a layer in pyproject.toml.
2. Add it to the list `lower_tiers` in `shard/node.py`.
3. Pass its settings from `config/cache_settings.py` through `cluster/shard_settings.py` into `ShardConfig`.

It then stores and restores. The router sees only what the index lists, and tenants' quotas and a flush's fsync apply
only to the drives. A tier that keeps chunks across restarts must be emptied by an operator's clear of `Tier.DISK`.

The shard's event loop calls every method but `close`, so none of the others may block.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from kvgrid_cache.policy.slots import Slot
from kvgrid_cache.types.chunk import Chunk, Tier
from kvgrid_cache.types.epochs import Epochs
from kvgrid_cache.types.protocol import Stage
from kvgrid_cache.types.rates import Meter


class VerifiedChunk(NamedTuple):
    """A chunk whose bytes have passed their checksum."""

    chunk: Chunk
    checksum: int


class Source(Protocol):
    """A place to read from that has a speed of its own: the node's drives, or one peer."""

    name: str
    """Unique among a shard's sources."""
    tier: Tier
    """What a hit from here counts as."""
    meter: Meter
    """The stager times each read with it, and the restore planner predicts from it."""

    async def read(self, key: bytes, size: int, buffer: memoryview) -> VerifiedChunk | None:
        """Fills `buffer`, which is an arena slot or, unless `tier` is REMOTE, any whole pages. The caller owns it.

        Returns None if the chunk has gone or was cleared since the lookup. Raises CorruptChunk if it is damaged, and
        another OSError if the source fails. Even if it is cancelled, it ends only once nothing can write to `buffer`.
        """


Locator = Callable[[bytes, Collection[str]], Source | None]
"""Given a key and the names of the sources already tried, returns the best other source, from memory.

It is not async, so that the stager can choose a source and take a slot with no other request running in between.
"""


@dataclass(frozen=True, slots=True)
class MissingKeys:
    """What a tier is asked to look up. Iterating gives, lazily, those of `keys` that no nearer tier holds."""

    keys: Sequence[bytes]
    is_missing: Callable[[bytes], bool]
    request: Stage | None
    """Tells where each key stands in its prefix. None if a peer is asking, which can reach far tiers by itself."""

    def __iter__(self) -> Iterator[bytes]:
        return filter(self.is_missing, self.keys)


class LowerTier(Protocol):
    """Somewhere that keeps chunks after the arena has evicted them."""

    async def lookup(self, keys: MissingKeys) -> Locator:
        """Called for each Stage, survey and peer's fetch, before any slot is taken. It reserves nothing.

        A tier whose index is in memory ignores `keys` and returns at once. One that needs I/O bounds its wait, and
        takes a failure as a miss. The call can be cancelled.
        """

    def touch(self, key: bytes, used_at: int) -> object:
        """The store calls it for each chunk that a request hits in any tier, so that this tier evicts it later."""

    def needs_write(self, key: bytes) -> bool:
        """Whether this tier lacks a copy, as far as it knows without I/O. It is asked at each commit and DRAM hit."""

    async def persist(self, slot: Slot, buffer: memoryview) -> bool:
        """Writes the chunk in an arena slot, unless this tier has it. Returns whether the tier has it afterwards.

        `WriteBehind` calls it if any tier needs the write, cancels it if writes fall behind, and releases the slot.
        Even if it is cancelled, it ends only once nothing reads `buffer`.
        """

    def set_epochs(self, epochs: Epochs) -> None:
        """The store calls it at start-up and after each clear. From then on, no read may return a cleared chunk."""

    async def forget(self, keys: list[bytes]) -> None:
        """Removes chunks for good. The store calls it when an operator evicts a prompt."""

    def close(self) -> None:
        """The store calls it last, on a worker thread, after all reads and writes have ended."""
