"""All of a shard's tiers below DRAM, as one."""

from collections.abc import Collection, Sequence
from functools import partial

from kvgrid_cache.dram.tier import DramTier
from kvgrid_cache.policy.lower_tier import Locator, LowerTier, MissingKeys, Source
from kvgrid_cache.policy.slots import Slot
from kvgrid_cache.types.epochs import Epochs
from kvgrid_cache.types.protocol import Stage


class LowerTiers:
    """Reads a chunk from the nearest tier that holds it, and passes everything else on to each tier.

    A tier's lookup gets only the keys that the nearer tiers lack. So one that needs I/O to look a key up cannot stand
    in for a nearer copy that then fails to read.
    """

    def __init__(self, dram: DramTier, nearest_first: Sequence[LowerTier]) -> None:
        self._dram = dram
        self._tiers = nearest_first

    async def lookup(self, keys: Sequence[bytes], request: Stage | None = None) -> Locator:
        """A tier may wait for I/O here. So the caller must look at the arena after this call, and not before it.

        `request` is what the keys come from, unless a peer asks for them.
        """
        locators: list[Locator] = []
        for tier in self._tiers:
            is_missing = partial(self._is_missing, tuple(locators))
            locators.append(await tier.lookup(MissingKeys(keys, is_missing, request)))
        return _first_of(locators)

    def touch(self, key: bytes, used_at: int) -> None:
        for tier in self._tiers:
            tier.touch(key, used_at)

    def needs_write(self, key: bytes) -> bool:
        for tier in self._tiers:  # noqa: SIM110, since a generator would slow every hit
            if tier.needs_write(key):
                return True
        return False

    async def persist(self, slot: Slot) -> bool:
        """Whether some tier holds the slot's chunk afterwards."""
        buffer = self._dram.buffer(slot)
        persisted = False
        for tier in self._tiers:
            persisted |= await tier.persist(slot, buffer)
        return persisted

    def set_epochs(self, epochs: Epochs) -> None:
        for tier in self._tiers:
            tier.set_epochs(epochs)

    async def forget(self, keys: list[bytes]) -> None:
        for tier in self._tiers:
            await tier.forget(keys)

    def close(self) -> None:
        for tier in self._tiers:
            tier.close()

    def _is_missing(self, nearer: Sequence[Locator], key: bytes) -> bool:
        return key not in self._dram.published and not any(locate(key, ()) for locate in nearer)


def _first_of(locators: Sequence[Locator]) -> Locator:
    if len(locators) == 1:
        return locators[0]

    def locate_in_any(key: bytes, tried: Collection[str]) -> Source | None:
        for locate in locators:
            source = locate(key, tried)
            if source is not None:
                return source
        return None

    return locate_in_any
