"""Remembers keys that have left the cache, to tell an evicted prefix from a new one."""

from array import array
from collections.abc import Iterable

_BUCKETS = 1 << 21
_FINGERPRINT_BITS = 32
_HASH_BYTES = 8


class Ghosts:
    """A ghost list of evicted keys, as 8 MiB of fingerprints. A newer key overwrites an older one in its bucket."""

    def __init__(self) -> None:
        self._fingerprints = array("I", [0]) * _BUCKETS

    def add(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            bucket, fingerprint = _bucket_and_fingerprint(key)
            self._fingerprints[bucket] = fingerprint

    def __contains__(self, key: bytes) -> bool:
        bucket, fingerprint = _bucket_and_fingerprint(key)
        return self._fingerprints[bucket] == fingerprint


def _bucket_and_fingerprint(key: bytes) -> tuple[int, int]:
    number = int.from_bytes(key[:_HASH_BYTES])
    fingerprint = (number >> _FINGERPRINT_BITS) | 1  # never 0, which marks an empty bucket
    return number % _BUCKETS, fingerprint
