"""The changes that an owner has made and its publisher has not yet sent."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from itertools import compress
from operator import not_
from typing import NamedTuple

from kvgrid_cache.index.feed import Changes
from kvgrid_cache.index.fingerprints import packed_fingerprints
from kvgrid_cache.types.chunk import Tier

BATCH_KEYS = 4096
"""A batch is closed when it has this many changes. It then counts as bulk."""
_MIN_BULK_KEYS = 256
"""So many changes in one call mean that a whole tier is being opened or cleared, and that far more will follow."""


class Batch(NamedTuple):
    """The changes for one update."""

    changes: Changes
    keys: Changes | None
    """What all readers are sent, with whole keys. None for a bulk batch, which they must get from the owner's log."""


NO_CHANGES = Batch(Changes(), Changes())


class Backlog:
    """Cuts an owner's changes into batches, in order. A bulk batch takes 8 bytes for each key while it waits."""

    def __init__(self) -> None:
        self.batches: deque[Batch] = deque()
        self.waiting_keys = 0
        """The changes in `batches`."""
        self._open: defaultdict[Tier, dict[bytes, bool]] = defaultdict(dict)
        """By tier and key: whether the tier holds the key now."""
        self._open_count = 0
        self._is_bulk = False

    def add(self, tier: Tier, key: bytes, held: bool) -> None:
        self._open[tier][key] = held
        self._open_count += 1
        if self._open_count >= BATCH_KEYS:
            self.close_batch()

    def add_many(self, tier: Tier, keys: list[bytes], held: bool) -> None:
        for start in range(0, len(keys), BATCH_KEYS):
            part = keys[start : start + BATCH_KEYS]
            self._open[tier].update(dict.fromkeys(part, held))
            self._open_count += len(part)
            self._is_bulk |= len(keys) >= _MIN_BULK_KEYS
            if self._open_count >= BATCH_KEYS:
                self.close_batch()

    def close_batch(self) -> None:
        """Moves the latest changes to `batches`."""
        if not self._open_count:
            return
        is_bulk = self._is_bulk or self._open_count >= BATCH_KEYS
        self.append(Batch(self._encode(packed_fingerprints), None if is_bulk else self._encode(b"".join)))
        self._open.clear()
        self._open_count = 0
        self._is_bulk = False

    def append(self, batch: Batch) -> None:
        self.batches.append(batch)
        self.waiting_keys += batch.changes.count

    def drop_first(self) -> None:
        self.waiting_keys -= self.batches.popleft().changes.count

    def _encode(self, join: Callable[[Iterable[bytes]], bytes]) -> Changes:
        encoded = Changes(added={}, removed={})
        for tier, is_held in self._open.items():
            if added := join(compress(is_held, is_held.values())):
                encoded.added[tier] = added
            if removed := join(compress(is_held, map(not_, is_held.values()))):
                encoded.removed[tier] = removed
        return encoded
