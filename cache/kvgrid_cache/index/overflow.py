"""The part of a holder table for the keys that have many holders, or that found their row full."""

import numpy as np

from kvgrid_cache.index.fingerprints import Fingerprints
from kvgrid_cache.index.rows import Indices

_BUCKETS = 1 << 22
_MAX_COUNT = 255


class Overflow:
    """Maps a fingerprint to a mask, in which bit `n` is set if holder `n` has it.

    Few fingerprints are in it. It counts them in buckets, so that `likely` can rule out most others all at once.
    """

    def __init__(self) -> None:
        self.masks: dict[int, int] = {}
        """Only `set` may change it."""
        self._counts = np.zeros(_BUCKETS, np.uint8)
        self._count_of = self._counts.data  # for one item, it is several times faster than numpy

    def likely(self, fingerprints: Fingerprints) -> Indices:
        """The indices of all fingerprints that are in it, and of a few more."""
        buckets = fingerprints.view(np.int64) & _BUCKETS - 1
        return self._counts.take(buckets).nonzero()[0]

    def set(self, fingerprint: int, mask: int) -> None:
        size_before = len(self.masks)
        if mask:
            self.masks[fingerprint] = mask
        else:
            self.masks.pop(fingerprint, None)
        bucket = fingerprint % _BUCKETS
        if self._count_of[bucket] < _MAX_COUNT:  # a count that has reached its limit stays there
            self._count_of[bucket] += len(self.masks) - size_before
