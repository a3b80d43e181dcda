"""Estimates what an engine holds if it bypasses kvgrid's tiers, since no connector reports its evictions."""

from collections import OrderedDict
from collections.abc import Sequence


class RecentPrefixes:
    """Keeps the keys of the last prompts, as many as the engine has room for, and drops them in vLLM's order.

    The keys serve routing alone, so a wrong estimate costs a recompute at most.
    """

    def __init__(self, capacity: int) -> None:
        """`capacity` is in chunks."""
        self._capacity = capacity
        self._keys: OrderedDict[bytes, None] = OrderedDict()
        """The next to be dropped comes first."""

    def add(self, keys: Sequence[bytes]) -> list[tuple[bytes, bool]]:
        """Notes a prompt that has been prefilled. Returns each key that came or went, and whether it is held."""
        changes = []
        for key in reversed(keys[: self._capacity]):  # a prefix loses its tail first
            if key in self._keys:
                self._keys.move_to_end(key)
            else:
                self._keys[key] = None
                changes.append((key, True))
        while len(self._keys) > self._capacity:
            key, _ = self._keys.popitem(last=False)
            changes.append((key, False))
        return changes

    def clear(self) -> None:
        self._keys.clear()
