"""The engine's chained block hashes."""

from array import array
from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

import cbor2
import numpy as np
from numpy.typing import NDArray
from vllm.utils.hashing import sha256_cbor
from vllm.v1.core.kv_cache_utils import DEFAULT_NONE_HASH_SEED, hash_block_tokens

from kvgrid.engine.token_cache import Memo
from kvgrid.messages import Geometry
from kvgrid_cache.types.keys import chunk_key, split_keys

FEW_BLOCKS = 16
"""For fewer, vLLM's own code is quicker than `plain_block_hashes`."""
_RUN_BLOCKS = 64
_CBOR_INTEGERS = ((24, 2, 0x18), (1 << 8, 3, 0x19), (1 << 16, 5, 0x1A))
"""From which value on an integer takes so many bytes, and the first of them. Below 24 it is its own one byte."""
_USED_COLUMNS = np.arange(5) >= 5 - np.arange(6)[:, None]
"""By an integer's length, which of five right-aligned bytes it takes."""
_ROOT_HASH = sha256_cbor(DEFAULT_NONE_HASH_SEED)


class Media(NamedTuple):
    start: int
    end: int
    name: str


def _encode_tokens(token_ids: Sequence[int]) -> tuple[bytes, NDArray[np.int64]]:
    """The ids as CBOR integers, one after another, and the offset at which each ends."""
    ids = np.asarray(token_ids, np.uint32)
    lengths = np.ones(len(ids), np.uint8)
    rows = np.empty((len(ids), 5), np.uint8)  # each id's bytes end at its row's end
    rows[:, 1:] = ids.astype(">u4").view(np.uint8).reshape(-1, 4)
    for least, length, _ in _CBOR_INTEGERS:
        lengths[ids >= least] = length
    for _, length, marker in _CBOR_INTEGERS:
        np.putmask(rows[:, -length], lengths == length, marker)
    used = _USED_COLUMNS.take(lengths, axis=0)
    return np.compress(used.ravel(), rows).tobytes(), lengths.cumsum(dtype=np.int64)


def plain_block_hashes(parent: bytes, token_ids: Sequence[int], block_tokens: int) -> list[bytes]:
    """vLLM's `sha256_cbor` hashes of the whole blocks in `token_ids`, for blocks that have no extra keys.

    vLLM encodes `(parent, tokens, None)` anew for each block, which takes ten times as long as the hash.
    This encodes all the tokens at once.
    """
    sample = cbor2.dumps((parent, [None] * block_tokens, None))
    before_parent, _, after_parent = sample.partition(parent)
    before_tokens = after_parent[: -block_tokens - 1]
    after_tokens = after_parent[-1:]
    tokens, ends = _encode_tokens(token_ids)
    hashes = []
    start = 0
    for end in ends[block_tokens - 1 :: block_tokens].tolist():
        parent = sha256(b"".join((before_parent, parent, before_tokens, tokens[start:end], after_tokens))).digest()
        hashes.append(parent)
        start = end
    return hashes


def block_hashes(
    token_ids: Sequence[int], block_tokens: int, salt: str, memo: Memo | None = None, media: Sequence[Media] = ()
) -> list[bytes]:
    """`memo` must be one for this salt and block size alone, and is not for prompts with `media`."""
    hashes = [_ROOT_HASH]
    run_tokens = _RUN_BLOCKS * block_tokens
    media_end = max((item.end for item in media), default=0)
    for first in range(0, len(token_ids), run_tokens):
        run = token_ids[first : first + run_tokens]
        key = memo.key(b"hash", hashes[-1] + array("I", run).tobytes()) if memo and len(run) == run_tokens else None
        if memo and key and (known := memo.get(key)):
            hashes += split_keys(known)
            continue
        start = 0
        is_short = len(run) < FEW_BLOCKS * block_tokens
        while start + block_tokens <= len(run) and (is_short or first + start == 0 or first + start < media_end):
            at = first + start
            extra: list[object] = [("mm", m.name, m.start - at) for m in media if m.start - block_tokens < at < m.end]
            extra += [] if at else [("cache_salt", salt)]
            block = run[start : start + block_tokens]
            hashes.append(hash_block_tokens(sha256_cbor, hashes[-1], block, tuple(extra) or None))
            start += block_tokens
        if start + block_tokens <= len(run):
            hashes += plain_block_hashes(hashes[-1], run[start:], block_tokens)
        if memo and key:
            memo.put(key, b"".join(hashes[-_RUN_BLOCKS:]))
    return hashes[1:]


def chunk_keys(hashes: Sequence[bytes], geometry: Geometry) -> list[bytes]:
    stride = geometry.chunk_tokens // geometry.block_tokens
    groups = range(geometry.groups.count)
    return [chunk_key(geometry.namespace, last, group) for last in hashes[stride - 1 :: stride] for group in groups]
