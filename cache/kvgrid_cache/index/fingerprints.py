"""The index stores a key as 8 bytes. They digest the whole key, because twin keys differ only in their last byte."""

from collections.abc import Iterable

import numpy as np
import xxhash
from numpy.typing import NDArray

FINGERPRINT_BYTES = 8
Fingerprints = NDArray[np.uint64]

fingerprint = xxhash.xxh3_64_intdigest


def packed_fingerprints(keys: Iterable[bytes]) -> bytes:
    """The keys' fingerprints, big-endian and concatenated."""
    return b"".join(map(xxhash.xxh3_64_digest, keys))


def unpack_fingerprints(packed: bytes) -> Fingerprints:
    """Ignores a partial fingerprint at the end."""
    return np.frombuffer(packed, ">u8", count=len(packed) // FINGERPRINT_BYTES).astype(np.uint64)
