"""A model of Ray's PrefixCacheAffinityRouter at its defaults, for the simulation's baseline."""

from collections import Counter
from collections.abc import Sequence

_LEAST_MATCH = 0.1


class SimulatedAffinity:
    """It knows only what it has sent where. Queues do not count, and neither does what a replica has evicted."""

    def __init__(self, replicas: Sequence[str]) -> None:
        self._sent_to: dict[bytes, str] = {}
        self._chunks = Counter(dict.fromkeys(replicas, 0))

    def choose(self, keys: Sequence[bytes]) -> str:
        """The replica that was sent the longest prefix, or, if that is a small part, the one that was sent least."""
        matched = next((depth for depth, key in enumerate(keys) if key not in self._sent_to), len(keys))
        if matched and matched >= _LEAST_MATCH * len(keys):
            replica = self._sent_to[keys[matched - 1]]
        else:
            replica = min(self._chunks, key=self._chunks.__getitem__)
        self._sent_to.update(dict.fromkeys(keys[matched:], replica))
        self._chunks[replica] += max(1, len(keys) - matched)
        return replica
