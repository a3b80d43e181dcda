"""Where each chunk stands in a prefix, and which chunks a hit needs, for a model with one or more KV groups."""

from collections.abc import Iterable, Sequence, Sized
from typing import TypeVar

import msgspec

from kvgrid_cache.types.keys import chunk_key, twin_key

T = TypeVar("T")


class Groups(msgspec.Struct, frozen=True):
    """A model's KV cache groups, and the only code that computes with a chunk's position.

    A prefix has one chunk for each depth and group. Its keys stand in one list, by depth and then by group, and a
    position is an index into that list. With two groups:

        position  0  1  2  3  4  5
        depth     0  0  1  1  2  2
        group     0  1  0  1  0  1

    Positions are plain integers, because the scheduler converts one for every chunk that it looks up.
    """

    windows: tuple[int | None, ...] = (None,)
    """Per group, how many chunks before a hit's end it needs: None for all, 1 for a recurrent state."""
    shared_by: int = 1
    """How many ranks have the same KV. If several have, a chunk holds one copy, and its key is a `twin_key`."""

    @property
    def count(self) -> int:
        return len(self.windows)

    @property
    def numbers(self) -> range:
        """The groups' numbers, which are vLLM's group indices if its KV groups have one block size."""
        return range(len(self.windows))

    @property
    def is_single(self) -> bool:
        """Whether there is one group, with full attention. Only then is the front of a restore of use alone."""
        return self.windows == (None,)

    @property
    def has_windows(self) -> bool:
        """Whether some group has a sliding window or a recurrent state."""
        return any(self.windows)

    @property
    def full_attention_group(self) -> int | None:
        """The first group with full attention, whose keys stand for the prefix in routing."""
        return self.windows.index(None) if None in self.windows else None

    @property
    def full_attention_count(self) -> int:
        """How many groups have full attention."""
        return self.windows.count(None)

    def position(self, depth: int, group: int) -> int:
        return depth * len(self.windows) + group

    def depth_of(self, position: int) -> int:
        return position // len(self.windows)

    def group_of(self, position: int) -> int:
        return position % len(self.windows)

    def window_of(self, position: int) -> int | None:
        """The entry of `windows` for the chunk's group."""
        return self.windows[position % len(self.windows)]

    def parent_of(self, position: int) -> int | None:
        """The position of the same group's chunk one depth earlier. None at depth 0."""
        parent = position - len(self.windows)
        return parent if parent >= 0 else None

    def chunks_in(self, depths: int) -> int:
        """How many chunks all groups together have in so many depths."""
        return depths * len(self.windows)

    def depths_in(self, by_position: Sized) -> int:
        """How many whole depths a list covers that has one item for each position, such as a prefix's keys."""
        return len(by_position) // len(self.windows)

    def chunk_keys(self, namespace: bytes, last_block_hashes: Iterable[bytes]) -> list[bytes]:
        """The keys in order of position, given the hash of the last block at each depth."""
        numbers = self.numbers
        keys = [chunk_key(namespace, block_hash, group) for block_hash in last_block_hashes for group in numbers]
        return keys if self.shared_by == 1 else list(map(twin_key, keys))

    def routing_keys(self, by_position: Sequence[T]) -> Sequence[T]:
        """One item for each depth: that of `full_attention_group`, or of group 0 if no group has full attention."""
        return self._of_group(by_position, self.full_attention_group or 0)

    def restorable(self, tokens: int, chunk_tokens: int) -> int:
        """The greatest depth that a prompt of so many tokens can restore.

        The engine always computes the last token. A window or state that already includes it is of no use for that.
        """
        usable_tokens = tokens - 1 if self.has_windows else tokens
        return usable_tokens // chunk_tokens

    def needed(self, first: int, end: int) -> Sequence[int]:
        """The positions that take an engine from depth `first` to depth `end`."""
        if self.is_single:
            return range(first, end)
        return [
            self.position(depth, group)
            for depth in range(first, end)
            for group, window in enumerate(self.windows)
            if window is None or depth >= end - window
        ]

    def unbroken(self, held: Sequence[object], first: int = 0) -> int:
        """The first depth, from `first` on, at which a full-attention group lacks its chunk.

        `held` has an item for each position, which is None where the chunk is missing.
        """
        depths = self.depths_in(held)
        start = min(first, depths)
        first_gaps = []
        for group, window in enumerate(self.windows):
            if window is None:
                ending_in_a_gap = [*self._of_group(held, group), None]
                first_gaps.append(ending_in_a_gap.index(None, start))
        return min(first_gaps, default=depths)

    def matched_length(self, held: Sequence[object], first: int, limit: int) -> int:
        """The greatest depth, up to `limit`, that the held chunks can take an engine to from `first`."""
        deepest = min(self.unbroken(held, first), limit)
        for end in range(deepest, first, -1):
            if self._holds_windows(held, first, end):
                return end
        return first

    def _of_group(self, by_position: Sequence[T], group: int) -> Sequence[T]:
        return by_position[group :: len(self.windows)]

    def _holds_windows(self, held: Sequence[object], first: int, end: int) -> bool:
        """Whether every window and state that ends at depth `end` is held."""
        for group, window in enumerate(self.windows):
            if window is None:
                continue
            for depth in range(max(first, end - window), end):
                if held[self.position(depth, group)] is None:
                    return False
        return True
