"""Which chunks a prefix needs, for a model whose layers form several KV groups. Free of I/O."""

from collections.abc import Sequence

import msgspec


class Groups(msgspec.Struct, frozen=True):
    """A prefix's keys stand in one list, by depth and then by group. A position is an index into it."""

    windows: tuple[int | None, ...] = (None,)
    """Per group, how many chunks before a hit's end it needs: None for all, 1 for a recurrent state."""

    @property
    def count(self) -> int:
        return len(self.windows)

    @property
    def is_single(self) -> bool:
        """Only then is the front of a restore of use without its end."""
        return self.windows == (None,)

    @property
    def full_attention_group(self) -> int | None:
        """The first group with full attention, whose keys stand for the prefix in routing."""
        return self.windows.index(None) if None in self.windows else None

    def routing_keys(self, keys: Sequence[bytes]) -> Sequence[bytes]:
        return keys[self.full_attention_group or 0 :: self.count]

    def restorable(self, tokens: int, chunk_tokens: int) -> int:
        """The last token is always computed, and a window or state that already includes it is of no use for that."""
        return (tokens - 1 if any(self.windows) else tokens) // chunk_tokens

    def needed(self, first: int, end: int) -> Sequence[int]:
        """The positions that take an engine from depth `first` to depth `end`."""
        if self.is_single:
            return range(first, end)
        return [
            depth * self.count + group
            for depth in range(first, end)
            for group, window in enumerate(self.windows)
            if window is None or depth >= end - window
        ]

    def unbroken(self, held: Sequence[object], first: int = 0) -> int:
        """The depth up to which every group with full attention is held. `held` is None where a chunk is not."""
        rows = [[*held[group :: self.count], None] for group, window in enumerate(self.windows) if window is None]
        depths = len(held) // self.count
        return min((row.index(None, min(first, depths)) for row in rows), default=depths)

    def matched_length(self, held: Sequence[object], first: int, limit: int) -> int:
        """The greatest depth, up to `limit`, that the held chunks can take an engine to from `first`."""
        for end in range(min(self.unbroken(held, first), limit), first, -1):
            if all(
                held[depth * self.count + group] is not None
                for group, window in enumerate(self.windows)
                if window is not None
                for depth in range(max(first, end - window), end)
            ):
                return end
        return first

    def depths_within(self, slots: int) -> int | None:
        """How many depths a restore into so many slots can span; None if they set no limit."""
        full, windowed = self.windows.count(None), sum(filter(None, self.windows))
        return max(slots // self.count, (slots - windowed) // full) if full else None
