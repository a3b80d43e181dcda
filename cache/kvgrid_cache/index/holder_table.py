"""Who holds which fingerprint, in about 8 bytes for each pair."""

import heapq
import math
from collections.abc import Iterator
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from kvgrid_cache.index.fingerprints import Fingerprints
from kvgrid_cache.index.overflow import Overflow
from kvgrid_cache.index.rows import NO_HOLDER, Flags, Holders, Rows

HolderBits = NDArray[np.uint8]
"""A column for each of a list's keys. Bit `n % 8` of its row `n // 8` is set if holder `n` has the key."""

_ROW_BITS = 20
"""With the 32 bits of a cell, and 100 million pairs, one lookup in 40 million finds a key that nobody holds."""
_SMALL_TABLE_PAIRS = 50_000
"""The rows take at least 50 MB, so a table does without them until it has this many pairs."""
_SPARE_DEVIATIONS = 2.5
"""A row is this many standard deviations wider than the mean row is full. About 1 pair in 1,000 then overflows."""
_MIN_WIDTH_STEP = 8
_WIDTH_STEP_SHARE = 8
_MAX_CELLS_PER_KEY = 4
"""Further holders of a key go to the overflow, where they cost one bit each and crowd out no other key."""
_MAX_HOLDERS = 1 << 16
_MIN_RETIRED_HOLDERS = 256
_OVERFLOW_KEYS_PER_STEP = 1024
_BYTE_BITS = 8


def bits_of(mask: int) -> Iterator[int]:
    """Each bit that is set in `mask`, as a mask of its own, lowest first."""
    while mask:
        bit = mask & -mask
        yield bit
        mask ^= bit


class HolderTable:
    """A set of pairs of a fingerprint and a holder. A holder is a small number, which stands for one tier of one owner.

    Most pairs lie in `Rows`. Those that find no room there lie in the `Overflow`.

    A holder that leaves is only marked as gone. Its cells are reused when their rows fill up. Its number is not, until
    hundreds have left and `upkeep` erases them all together.
    """

    def __init__(self, row_bits: int = _ROW_BITS, small_table_pairs: int = _SMALL_TABLE_PAIRS) -> None:
        self._rows = Rows(row_bits)
        self._small_table_pairs = small_table_pairs
        self._overflow = Overflow()
        self._overflow_limit = small_table_pairs
        """When the overflow has more keys, some are likely to be dead or to have room in their rows by now."""
        self._is_live = np.zeros(_MAX_HOLDERS, np.bool_)
        self._bit_in_byte = np.zeros(_MAX_HOLDERS, np.uint8)
        """By holder. It is 0 for one that is not live."""
        self._live_mask = 0
        self._pairs_by_holder = np.zeros(_MAX_HOLDERS, np.int64)
        self._last_holder = NO_HOLDER
        self._retired: list[int] = []
        self._reusable: list[int] = []
        self._upkeep: Iterator[None] | None = None

    @property
    def pairs(self) -> int:
        return int(self._pairs_by_holder[: self._last_holder + 1].sum())

    def new_holder(self) -> int:
        if self._reusable:
            holder = heapq.heappop(self._reusable)
        else:
            self._last_holder += 1
            holder = self._last_holder
        self._is_live[holder] = True
        self._bit_in_byte[holder] = 1 << holder % _BYTE_BITS
        self._live_mask |= 1 << holder
        return holder

    def retire(self, holder: int) -> None:
        """Hides all of a holder's pairs at once."""
        self._is_live[holder] = False
        self._bit_in_byte[holder] = 0
        self._live_mask &= ~(1 << holder)
        self._pairs_by_holder[holder] = 0
        self._retired.append(holder)

    def mask_of(self, fingerprint: int) -> int:
        """Bit `n` is set if holder `n` has the fingerprint."""
        mask = self._overflow.masks.get(fingerprint, 0)
        if self._rows.width:
            for holder in self._rows.holders_of(fingerprint):
                mask |= 1 << holder
        return mask & self._live_mask

    def bits_of_all(self, fingerprints: Fingerprints, columns: int) -> HolderBits:
        """The columns after those of the fingerprints are 0."""
        height = self._last_holder // _BYTE_BITS + 1
        bits = np.zeros((height, columns), np.uint8)
        items = self._overflow.likely(fingerprints)
        if len(items):
            masks = map(self._overflow.masks.get, fingerprints[items].tolist(), repeat(0))
            joined = b"".join(map(int.to_bytes, map(self._live_mask.__and__, masks), repeat(height)))
            bits[::-1, items] = np.frombuffer(joined, np.uint8).reshape(-1, height).T
        if self._rows.width:
            found = self._rows.match(fingerprints)
            holders = found.holders.astype(np.intp)
            places = holders // _BYTE_BITS * columns + found.items
            np.bitwise_or.at(bits.ravel(), places, self._bit_in_byte.take(holders))
        return bits

    def change(self, fingerprints: Fingerprints, holders: Holders, held: Flags) -> None:
        """Adds or removes each pair, as if in order. A pair may be there already, or be gone already."""
        counts = self._is_live[holders]
        if not held.all():
            counts &= _is_last_of_its_pair(fingerprints, holders)
            removed = counts & ~held
            self._remove(fingerprints[removed], holders[removed])
        added = counts & held
        self._add(fingerprints[added], holders[added])

    def upkeep(self) -> bool:
        """Takes one short step of growing or tidying. Call it after each change, until it returns False."""
        self._upkeep = self._upkeep or self._due_upkeep()
        if self._upkeep is None:
            return False
        try:
            next(self._upkeep)
        except StopIteration:
            self._upkeep = None
        return True

    def distinct_keys(self) -> int:
        """It is exact for a small table. For a large one, the pairs for each key are taken from a sample."""
        if not self._rows.width:
            return sum(map(bool, map(self._live_mask.__and__, self._overflow.masks.values())))
        limit, in_rows = self._rows.sample(self._is_live)
        overflowing = np.fromiter(self._overflow.masks, np.uint64, len(self._overflow.masks))
        sampled = overflowing[overflowing <= limit - 1]
        holder_counts = [(self._overflow.masks[key] & self._live_mask).bit_count() for key in sampled.tolist()]
        in_overflow = self._rows.stored_bits(sampled[np.flatnonzero(holder_counts)])
        sampled_pairs = len(in_rows) + sum(holder_counts)
        if not sampled_pairs:
            return self.pairs
        ordered = np.sort(np.concatenate([in_rows, in_overflow]))
        sampled_keys = 1 + np.count_nonzero(np.diff(ordered))
        return round(self.pairs * int(sampled_keys) / sampled_pairs)

    def _add(self, fingerprints: Fingerprints, holders: Holders) -> None:
        if self._rows.width and len(fingerprints):
            fingerprints, holders = self._add_to_rows(fingerprints, holders)
        added = []
        for fingerprint, holder in zip(fingerprints.tolist(), holders.tolist(), strict=True):
            mask = self._overflow.masks.get(fingerprint, 0)
            if not mask >> holder & 1:
                self._overflow.set(fingerprint, mask | 1 << holder)
                added.append(holder)
        self._count(np.array(added, np.uint16), 1)

    def _add_to_rows(self, fingerprints: Fingerprints, holders: Holders) -> tuple[Fingerprints, Holders]:
        """Returns the pairs that must go to the overflow."""
        order = fingerprints.argsort()
        fingerprints = fingerprints[order]
        holders = holders[order]
        found = self._rows.match(fingerprints)
        is_missing = np.ones(len(fingerprints), np.bool_)
        is_missing[found.items[found.holders == holders[found.items]]] = False
        cells_taken = np.bincount(found.items[self._is_live[found.holders]], minlength=len(fingerprints))
        items = np.flatnonzero(is_missing & (cells_taken < _MAX_CELLS_PER_KEY))
        placed = items[self._rows.put(fingerprints[items], holders[items], self._is_live)]
        self._count(holders[placed], 1)
        is_missing[placed] = False
        return fingerprints[is_missing], holders[is_missing]

    def _remove(self, fingerprints: Fingerprints, holders: Holders) -> None:
        if self._rows.width:
            found = self._rows.match(fingerprints)
            is_same_holder = found.holders == holders[found.items]
            self._rows.free(found.cells[is_same_holder])
            self._count(found.holders[is_same_holder], -1)
        removed = []
        items = self._overflow.likely(fingerprints)
        for fingerprint, holder in zip(fingerprints[items].tolist(), holders[items].tolist(), strict=True):
            mask = self._overflow.masks.get(fingerprint, 0)
            if mask >> holder & 1:
                self._overflow.set(fingerprint, mask ^ 1 << holder)
                removed.append(holder)
        self._count(np.array(removed, np.uint16), -1)

    def _count(self, holders: Holders, change: int) -> None:
        if len(holders):
            np.add.at(self._pairs_by_holder, holders, change)

    def _due_upkeep(self) -> Iterator[None] | None:
        pairs = self.pairs
        mean_fill = pairs / self._rows.count
        needed_width = mean_fill + _SPARE_DEVIATIONS * math.sqrt(mean_fill)
        if pairs > self._small_table_pairs and needed_width > self._rows.width:
            return self._widen()
        if len(self._retired) > max(_MIN_RETIRED_HOLDERS, self._live_mask.bit_count()):
            return self._reclaim_holders()
        if len(self._overflow.masks) > self._overflow_limit:
            return self._tidy_overflow()
        return None

    def _widen(self) -> Iterator[None]:
        width = self._rows.width
        yield from self._rows.widen(width + max(_MIN_WIDTH_STEP, width // _WIDTH_STEP_SHARE))
        yield from self._tidy_overflow()

    def _reclaim_holders(self) -> Iterator[None]:
        retired = self._retired
        self._retired = []
        yield from self._rows.compact_all(self._is_live)
        yield from self._tidy_overflow()
        self._reusable = sorted(self._reusable + retired)

    def _tidy_overflow(self) -> Iterator[None]:
        keys = list(self._overflow.masks)
        for start in range(0, len(keys), _OVERFLOW_KEYS_PER_STEP):
            self._tidy(keys[start : start + _OVERFLOW_KEYS_PER_STEP])
            yield
        self._overflow_limit = 2 * len(self._overflow.masks) + self._small_table_pairs

    def _tidy(self, overflowing: list[int]) -> None:
        """Erases retired holders from these keys' masks, and moves the keys with few holders to their rows."""
        fingerprints = []
        holders = []
        for fingerprint in overflowing:
            mask = self._overflow.masks.get(fingerprint, 0) & self._live_mask
            if self._rows.width and mask.bit_count() <= _MAX_CELLS_PER_KEY:
                for bit in bits_of(mask):
                    fingerprints.append(fingerprint)
                    holders.append(bit.bit_length() - 1)
                mask = 0
            self._overflow.set(fingerprint, mask)
        moving = np.array(holders, np.uint16)
        self._count(moving, -1)
        self._add(np.array(fingerprints, np.uint64), moving)


def _is_last_of_its_pair(fingerprints: Fingerprints, holders: Holders) -> Flags:
    order = np.lexsort((holders, fingerprints))  # it is stable, so equal pairs keep their order
    is_repeated = (np.diff(fingerprints[order]) == 0) & (np.diff(holders[order]) == 0)
    is_last = np.ones(len(order), np.bool_)
    is_last[order[:-1][is_repeated]] = False
    return is_last
