"""The engine's chained block hashes."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from vllm.utils.hashing import sha256_cbor
from vllm.v1.core.kv_cache_utils import DEFAULT_NONE_HASH_SEED, hash_block_tokens

from kvgrid.engine.token_cache import Memo
from kvgrid.messages import Geometry
from kvgrid_cache.keys import chunk_key, split_keys

_RUN_BLOCKS = 64


class Media(NamedTuple):
    start: int
    end: int
    name: str


def block_hashes(
    token_ids: Sequence[int], block_tokens: int, salt: str, memo: Memo | None = None, media: Sequence[Media] = ()
) -> list[bytes]:
    """`memo` must be one for this salt and block size alone, and is not for prompts with `media`."""
    hashes, run_tokens = [sha256_cbor(DEFAULT_NONE_HASH_SEED)], _RUN_BLOCKS * block_tokens
    for first in range(0, len(token_ids), run_tokens):
        run = token_ids[first : first + run_tokens]
        key = memo.key(b"hash", hashes[-1] + array("I", run).tobytes()) if memo and len(run) == run_tokens else None
        if memo and key and (known := memo.get(key)):
            hashes += split_keys(known)
            continue
        for start in range(0, len(run) - block_tokens + 1, block_tokens):
            at, block = first + start, run[start : start + block_tokens]
            extra: list[object] = [("mm", m.name, m.start - at) for m in media if m.start - block_tokens < at < m.end]
            extra += [] if at else [("cache_salt", salt)]
            hashes.append(hash_block_tokens(sha256_cbor, hashes[-1], block, tuple(extra) or None))
        if memo and key:
            memo.put(key, b"".join(hashes[-_RUN_BLOCKS:]))
    return hashes[1:]


def chunk_keys(hashes: Sequence[bytes], geometry: Geometry) -> list[bytes]:
    stride = geometry.chunk_tokens // geometry.block_tokens
    groups = range(geometry.groups.count)
    return [chunk_key(geometry.namespace, last, group) for last in hashes[stride - 1 :: stride] for group in groups]
