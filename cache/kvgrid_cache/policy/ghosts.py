"""Remembers keys that have left the cache, to tell an evicted prefix from a new one."""

from array import array
from collections.abc import Iterable

import numpy as np

from kvgrid_cache.types.keys import KEY_BYTES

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

    def add_joined(self, keys: bytes) -> None:
        """Does what `add` does for keys that are concatenated, many times faster."""
        numbers = np.frombuffer(keys, ">u8")[:: KEY_BYTES // _HASH_BYTES]
        np.frombuffer(self._fingerprints, np.uint32)[numbers % _BUCKETS] = (numbers >> _FINGERPRINT_BITS) | 1

    def __contains__(self, key: bytes) -> bool:
        bucket, fingerprint = _bucket_and_fingerprint(key)
        return self._fingerprints[bucket] == fingerprint


def _bucket_and_fingerprint(key: bytes) -> tuple[int, int]:
    number = int.from_bytes(key[:_HASH_BYTES])
    fingerprint = (number >> _FINGERPRINT_BITS) | 1  # never 0, which marks an empty bucket
    return number % _BUCKETS, fingerprint
