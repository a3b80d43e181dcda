"""A model of Ray's PrefixCacheAffinityRouter at its defaults, for the simulation's baseline."""

from collections.abc import Sequence

_MIN_MATCHED_SHARE = 0.1


class SimulatedAffinity:
    """Routes a prompt to the replica that was sent its prefix. It knows nothing of queues or of evictions."""

    def __init__(self, replicas: Sequence[str]) -> None:
        self._replica_by_key: dict[bytes, str] = {}
        self._chunks_sent = dict.fromkeys(replicas, 0)

    def choose(self, keys: Sequence[bytes]) -> str:
        """The replica that was sent the longest prefix. Below a 10% match, the one that was sent the fewest chunks."""
        unseen_depths = (depth for depth, key in enumerate(keys) if key not in self._replica_by_key)
        matched = next(unseen_depths, len(keys))
        if matched and matched >= _MIN_MATCHED_SHARE * len(keys):
            replica = self._replica_by_key[keys[matched - 1]]
        else:
            replica = min(self._chunks_sent, key=self._chunks_sent.__getitem__)
        self._replica_by_key.update(dict.fromkeys(keys[matched:], replica))
        self._chunks_sent[replica] += max(1, len(keys) - matched)
        return replica
