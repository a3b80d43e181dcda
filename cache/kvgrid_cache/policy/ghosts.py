"""Remembers keys that have left the cache, to tell an evicted prefix from a new one."""

from array import array
from collections.abc import Iterable

_PLACES = 1 << 21


class Ghosts:
    """A table of fingerprints with a fixed size, in which a newer key takes an older one's place."""

    def __init__(self) -> None:
        self._prints = array("I", bytes(4 * _PLACES))

    def add(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            place, fingerprint = _locate(key)
            self._prints[place] = fingerprint

    def __contains__(self, key: bytes) -> bool:
        place, fingerprint = _locate(key)
        return self._prints[place] == fingerprint


def _locate(key: bytes) -> tuple[int, int]:
    number = int.from_bytes(key[:8])
    return number % _PLACES, number >> 32 | 1
