"""Lays the chunks of KV groups that differ in block size into one prefix of equal slots."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from kvgrid.engine.connector.options import SlotLayout
from kvgrid_cache.types.groups import Groups

if TYPE_CHECKING:
    from vllm.v1.kv_offload.config import OffloadingGroupConfig


class _KvGroup(NamedTuple):
    """How one of vLLM's KV groups is divided."""

    slot_tokens: int
    """The tokens that one slot holds of this KV group."""
    window: int | None
    """How many slots before a hit's end the KV group needs. None for all."""
    numbers: list[int | None]
    """For each of its slots within a depth, the group's number in `Groups`. None if no hit needs that slot."""


class Subgroups:
    """Maps vLLM's chunks to positions in `Groups`.

    vLLM puts the same number of blocks into a chunk of any KV group, and all blocks take the same room. So each of its
    chunks fills one slot, but those of a KV group with small blocks span fewer tokens. A depth spans the same tokens in
    all KV groups, and such a KV group therefore has several slots at each depth. Each counts as a group of its own in
    `Groups`. Hits end only where a depth does, so the slots before a short window are left out.

    With one block in a chunk, and 256 tokens in a depth:

        KV group          block   slots in a depth   `Groups.windows`
        full attention      256                  1   None
        window of 384       128                  2   1, 2
        window of 8           4        last 2 of 64   1, 1

    If all KV groups have one block size, each is one group.
    """

    def __init__(self, kv_groups: Sequence["OffloadingGroupConfig"], layout: SlotLayout) -> None:
        self._kv_groups: dict[int, _KvGroup] = {}
        windows: list[int | None] = []
        for kv_group in kv_groups:
            slot_tokens = kv_group.tokens_per_block * layout.blocks_per_chunk
            slots = layout.chunk_tokens // slot_tokens
            window = kv_group.sliding_window_size_in_chunks
            numbers: list[int | None] = []
            for later_slots in reversed(range(slots)):
                if window is not None and later_slots >= window:
                    numbers.append(None)
                    continue
                numbers.append(len(windows))
                windows.append(None if window is None else math.ceil((window - later_slots) / slots))
            self._kv_groups[kv_group.group_id] = _KvGroup(slot_tokens, window, numbers)
        self.groups = Groups(tuple(windows), layout.shared_by)
        full_attention = [number for number, group in self._kv_groups.items() if group.window is None]
        self.full_attention_kv_group = min(full_attention, default=None)
        """The KV group that `Groups.full_attention_group` is part of."""

    @property
    def kv_groups(self) -> list[int]:
        """vLLM's numbers of the KV groups."""
        return list(self._kv_groups)

    def position(self, kv_group: int, end_token: int) -> int | None:
        """Of vLLM's chunk that ends after so many tokens. None if no hit needs that chunk."""
        slot_tokens, _, numbers = self._kv_groups[kv_group]
        depth, slot = divmod(end_token // slot_tokens - 1, len(numbers))
        number = numbers[slot]
        return None if number is None else self.groups.position(depth, number)

    def chunk_index(self, kv_group: int, end_token: int) -> int:
        """How many of vLLM's chunks in this KV group precede the one that ends after so many tokens."""
        return end_token // self._kv_groups[kv_group].slot_tokens - 1

    def slot_count(self, kv_group: int) -> int:
        """How many slots this KV group fills at a depth where it is stored."""
        return sum(number is not None for number in self._kv_groups[kv_group].numbers)

    def window(self, kv_group: int) -> int | None:
        """How many of vLLM's chunks before a hit's end this KV group needs. None for all."""
        return self._kv_groups[kv_group].window
