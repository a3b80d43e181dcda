"""The engine's chained block hashes, for text with no LoRA adapter."""

from collections.abc import Sequence

from vllm.utils.hashing import sha256_cbor
from vllm.v1.core.kv_cache_utils import DEFAULT_NONE_HASH_SEED, hash_block_tokens

from kvgrid.messages import Geometry
from kvgrid_cache.keys import chunk_key


def block_hashes(token_ids: Sequence[int], block_tokens: int, salt: str) -> list[bytes]:
    hashes = [sha256_cbor(DEFAULT_NONE_HASH_SEED)]
    for start in range(0, len(token_ids) - block_tokens + 1, block_tokens):
        extra = None if start else (("cache_salt", salt),)
        hashes.append(hash_block_tokens(sha256_cbor, hashes[-1], token_ids[start : start + block_tokens], extra))
    return hashes[1:]


def chunk_keys(hashes: Sequence[bytes], geometry: Geometry) -> list[bytes]:
    stride = geometry.chunk_tokens // geometry.block_tokens
    return [chunk_key(geometry.namespace, last) for last in hashes[stride - 1 :: stride]]
