"""How chunks are named. Stored chunks are found by these digests, so changing one needs a new KEY_FORMAT."""

import hashlib
import json
from collections.abc import Mapping
from functools import cache

KEY_FORMAT = 1
KEY_BYTES = 32
_TAG_BYTES = 8
_GROUP_BYTES = 4
NO_PARENT = bytes(KEY_BYTES)
DEFAULT_TENANT = "default"


def _digest(value: object) -> bytes:
    canonical = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).digest()


def namespace_digest(identity: Mapping[str, object]) -> bytes:
    """Names everything, tokens aside, that decides a chunk's bytes."""
    return _digest([KEY_FORMAT, identity])


def chunk_key(namespace: bytes, block_hash: bytes, group: int) -> bytes:
    """`block_hash` is the engine's chained hash of the chunk's last block, so it covers the whole prefix."""
    return hashlib.sha256(namespace + block_hash + group.to_bytes(_GROUP_BYTES, "big")).digest()


def twin_key(key: bytes) -> bytes:
    """Turns the key of a chunk with every rank's copy into the key of the same chunk with one copy, and back.

    The two differ in size, so they must not share a key. They share its start, by which a pin is named.
    """
    return key[:-1] + bytes([key[-1] ^ 0xFF])


def part_key(key: bytes, part: int) -> bytes:
    """The key of one node's part of a chunk, for an engine that spans nodes. Part 0 has the chunk's own key."""
    return (int.from_bytes(key) ^ _part_mask(part)).to_bytes(KEY_BYTES)


@cache
def _part_mask(part: int) -> int:
    return int.from_bytes(_digest(["part", part])) if part else 0


def engine_salt(tenant: str, client_salt: str | None, adapter: str | None = None) -> str:
    """The salt that starts the engine's hash chain. No choice of `client_salt` reaches another tenant's chain.

    `adapter` is the digest of a LoRA adapter's content.
    """
    parts = [tenant, client_salt]
    if adapter:
        parts.append(adapter)
    return _digest(parts).hex()


def tenant_tag(tenant: str) -> bytes:
    return _digest(tenant)[:_TAG_BYTES]


def model_tag(namespace: bytes) -> bytes:
    return namespace[:_TAG_BYTES]


def split_keys(joined: bytes) -> list[bytes]:
    """Cuts concatenated keys apart, and ignores a partial key at the end."""
    return [joined[start : start + KEY_BYTES] for start in range(0, len(joined) - KEY_BYTES + 1, KEY_BYTES)]
