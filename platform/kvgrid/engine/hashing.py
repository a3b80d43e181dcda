"""Derives the block hashes and chunk keys that the engine will derive, more quickly than vLLM's own code."""

from array import array
from collections.abc import Iterable, Sequence
from hashlib import sha256
from itertools import repeat
from typing import NamedTuple

import cbor2
import numpy as np
from numpy.typing import NDArray
from vllm.utils.hashing import sha256_cbor
from vllm.v1.core.kv_cache_utils import DEFAULT_NONE_HASH_SEED, hash_block_tokens

from kvgrid.engine.token_cache import Memo
from kvgrid.messages import Geometry
from kvgrid_cache.types.keys import split_keys


class Media(NamedTuple):
    """An image, and the tokens that stand for it in a prompt."""

    start: int
    end: int
    name: str


class _CborInteger(NamedTuple):
    """One of CBOR's encodings of an unsigned integer: a marker byte, and then the value in big-endian order."""

    min_value: int
    length: int
    marker: int


class _EncodedTokens(NamedTuple):
    """Token ids as CBOR integers, one after another."""

    data: bytes
    ends: NDArray[np.int64]
    """The offset at which each id ends."""


FEW_BLOCKS = 16
"""For fewer, vLLM's own code is quicker than `plain_block_hashes`."""
_RUN_BLOCKS = 64
"""The gateway remembers block hashes in runs of this many."""
_CBOR_INTEGERS = (
    _CborInteger(min_value=24, length=2, marker=0x18),
    _CborInteger(min_value=1 << 8, length=3, marker=0x19),
    _CborInteger(min_value=1 << 16, length=5, marker=0x1A),
)
"""Below 24, an integer is its own single byte."""
_MAX_LENGTH = _CBOR_INTEGERS[-1].length
_USED_COLUMNS = np.arange(_MAX_LENGTH) >= _MAX_LENGTH - np.arange(_MAX_LENGTH + 1)[:, None]
"""By an integer's length, which of five right-aligned bytes it takes."""
_ROOT_HASH = sha256_cbor(DEFAULT_NONE_HASH_SEED)


def block_hashes(
    token_ids: Sequence[int],
    block_tokens: int,
    salt: str,
    memo: Memo | None = None,
    media: Sequence[Media] = (),
    lookahead: int = 0,
) -> list[bytes]:
    """The engine's chained hash of each full block. A hash also covers, and needs, the `lookahead` next tokens.

    `memo` must be one for this salt, block size and look-ahead alone, and is not for prompts with `media`.
    """
    hashes: list[bytes] = []
    run_tokens = _RUN_BLOCKS * block_tokens
    for run_start in range(0, len(token_ids), run_tokens):
        run = token_ids[run_start : run_start + run_tokens + lookahead]
        parent = hashes[-1] if hashes else _ROOT_HASH
        if memo is None or len(run) < run_tokens + lookahead:
            hashes += _hash_run(parent, run, run_start, block_tokens, salt, media, lookahead)
            continue
        key = memo.key(b"hash", parent + array("I", run).tobytes())
        if remembered := memo.get(key):
            hashes += split_keys(remembered)
        else:
            run_hashes = _hash_run(parent, run, run_start, block_tokens, salt, media, lookahead)
            memo.put(key, b"".join(run_hashes))
            hashes += run_hashes
    return hashes


def chunk_keys(hashes: Sequence[bytes], geometry: Geometry) -> list[bytes]:
    """The keys of the full chunks, given the hash of each block."""
    blocks_per_chunk = geometry.chunk_tokens // geometry.block_tokens
    last_blocks = hashes[blocks_per_chunk - 1 :: blocks_per_chunk]
    return geometry.groups.chunk_keys(geometry.namespace, last_blocks)


def plain_block_hashes(parent: bytes, token_ids: Sequence[int], block_tokens: int, lookahead: int = 0) -> list[bytes]:
    """vLLM's `sha256_cbor` hashes of the full blocks in `token_ids`, for blocks that have no extra keys.

    vLLM encodes `(parent, tokens, None)` anew for each block, which takes ten times as long as the hash.
    This encodes all the tokens at once. With `lookahead`, `(None, *next_tokens)` takes the place of the None.
    """
    # A None takes one byte, so this sample shows what CBOR puts around the parent and the tokens.
    sample = cbor2.dumps((parent, [None] * block_tokens, None))
    before_parent, _, after_parent = sample.partition(parent)
    before_tokens = after_parent[: -block_tokens - 1]
    tokens, token_ends = _encode_tokens(token_ids)
    block_ends = token_ends[block_tokens - 1 :: block_tokens].tolist()
    encoded_extras: Iterable[bytes] = repeat(cbor2.dumps(None))
    if lookahead:
        before_next_tokens = cbor2.dumps([None] * (1 + lookahead))[:-lookahead]
        lookahead_ends = token_ends[block_tokens - 1 + lookahead :: block_tokens].tolist()
        spans = zip(block_ends, lookahead_ends, strict=False)  # the last block may lack its next tokens
        encoded_extras = [before_next_tokens + tokens[start:end] for start, end in spans]
    hashes = []
    start = 0
    for end, extra in zip(block_ends, encoded_extras, strict=False):
        parent = sha256(b"".join((before_parent, parent, before_tokens, tokens[start:end], extra))).digest()
        hashes.append(parent)
        start = end
    return hashes


def with_lookahead(extra_keys: object, next_tokens: Sequence[int]) -> object:
    """What vLLM hashes beside a block's tokens, given the next tokens that the hash covers."""
    return (extra_keys, *next_tokens) if next_tokens else extra_keys


def _hash_run(
    parent: bytes,
    run: Sequence[int],
    run_start: int,
    block_tokens: int,
    salt: str,
    media: Sequence[Media],
    lookahead: int,
) -> list[bytes]:
    """Hashes the tokens that begin at `run_start`. Blocks that may have extra keys go through vLLM's own code."""
    is_short = len(run) < FEW_BLOCKS * block_tokens
    media_end = max((item.end for item in media), default=0)
    hashes: list[bytes] = []
    for offset in range(0, len(run) - lookahead - block_tokens + 1, block_tokens):
        block_start = run_start + offset
        rest_is_plain = block_start > 0 and block_start >= media_end
        if rest_is_plain and not is_short:
            return hashes + plain_block_hashes(parent, run[offset:], block_tokens, lookahead)
        end = offset + block_tokens
        extra_keys = _extra_keys(block_start, block_tokens + lookahead, salt, media)
        extra = with_lookahead(extra_keys, run[end : end + lookahead])
        parent = hash_block_tokens(sha256_cbor, parent, run[offset:end], extra)
        hashes.append(parent)
    return hashes


def _extra_keys(block_start: int, hashed_tokens: int, salt: str, media: Sequence[Media]) -> tuple[object, ...] | None:
    """A block's extra keys: the images among the tokens that its hash covers, and in the first block the salt."""
    hashed_end = block_start + hashed_tokens
    keys: list[object] = [
        ("mm", item.name, item.start - block_start)
        for item in media
        if item.start < hashed_end and block_start < item.end
    ]
    if block_start == 0:
        keys.append(("cache_salt", salt))
    return tuple(keys) or None


def _encode_tokens(token_ids: Sequence[int]) -> _EncodedTokens:
    ids = np.asarray(token_ids, np.uint32)
    rows = np.empty((len(ids), _MAX_LENGTH), np.uint8)  # each id's bytes end at its row's end
    rows[:, 1:] = ids.astype(">u4").view(np.uint8).reshape(-1, ids.itemsize)
    lengths = np.ones(len(ids), np.uint8)
    for encoding in _CBOR_INTEGERS:
        lengths[ids >= encoding.min_value] = encoding.length
    for encoding in _CBOR_INTEGERS:
        np.putmask(rows[:, -encoding.length], lengths == encoding.length, encoding.marker)
    is_used = _USED_COLUMNS.take(lengths, axis=0)
    return _EncodedTokens(np.compress(is_used.ravel(), rows).tobytes(), lengths.cumsum(dtype=np.int64))
