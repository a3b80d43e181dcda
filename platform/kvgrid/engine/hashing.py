"""The engine's chained block hashes."""

from array import array
from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

import cbor2
from vllm.utils.hashing import sha256_cbor
from vllm.v1.core.kv_cache_utils import DEFAULT_NONE_HASH_SEED, hash_block_tokens

from kvgrid.engine.token_cache import Memo
from kvgrid.messages import Geometry
from kvgrid_cache.keys import chunk_key, split_keys

_RUN_BLOCKS = 64
_MAX_REMEMBERED_ID = 1 << 19
_ROOT_HASH = sha256_cbor(DEFAULT_NONE_HASH_SEED)


class Media(NamedTuple):
    start: int
    end: int
    name: str


class _TokenEncodings(dict[int, bytes]):
    """The CBOR bytes of each token id, remembered for ids as high as any vocabulary's."""

    def __missing__(self, token_id: int) -> bytes:
        encoded = cbor2.dumps(token_id)
        if token_id < _MAX_REMEMBERED_ID:
            self[token_id] = encoded
        return encoded


_encode_token = _TokenEncodings().__getitem__


def plain_block_hashes(parent: bytes, token_ids: Sequence[int], block_tokens: int) -> list[bytes]:
    """vLLM's `sha256_cbor` hashes of the whole blocks in `token_ids`, for blocks that have no extra keys.

    vLLM encodes `(parent, tokens, None)` anew for each block, which takes several times as long as the hash.
    This joins the same bytes from remembered pieces.
    """
    sample = cbor2.dumps((parent, [None] * block_tokens, None))
    before_parent, _, after_parent = sample.partition(parent)
    before_tokens = after_parent[: -block_tokens - 1]
    after_tokens = after_parent[-1:]
    tokens = list(map(_encode_token, token_ids))
    hashes = []
    for start in range(0, len(tokens) - block_tokens + 1, block_tokens):
        block = b"".join(tokens[start : start + block_tokens])
        parent = sha256(b"".join((before_parent, parent, before_tokens, block, after_tokens))).digest()
        hashes.append(parent)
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
        while start + block_tokens <= len(run) and (first + start == 0 or first + start < media_end):
            at = first + start
            extra: list[object] = [("mm", m.name, m.start - at) for m in media if m.start - block_tokens < at < m.end]
            extra += [] if at else [("cache_salt", salt)]
            block = run[start : start + block_tokens]
            hashes.append(hash_block_tokens(sha256_cbor, hashes[-1], block, tuple(extra) or None))
            start += block_tokens
        hashes += plain_block_hashes(hashes[-1], run[start:], block_tokens)
        if memo and key:
            memo.put(key, b"".join(hashes[-_RUN_BLOCKS:]))
    return hashes[1:]


def chunk_keys(hashes: Sequence[bytes], geometry: Geometry) -> list[bytes]:
    stride = geometry.chunk_tokens // geometry.block_tokens
    groups = range(geometry.groups.count)
    return [chunk_key(geometry.namespace, last, group) for last in hashes[stride - 1 :: stride] for group in groups]
