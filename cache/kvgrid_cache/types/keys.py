"""How chunks are named. Stored chunks are found by these digests, so changing one needs a new KEY_FORMAT."""

import hashlib
import json
from collections.abc import Mapping

KEY_FORMAT = 1
KEY_BYTES = 32
NO_PARENT = bytes(KEY_BYTES)
DEFAULT_TENANT = "default"


def _digest(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).digest()


def namespace_digest(identity: Mapping[str, object]) -> bytes:
    """Names everything, tokens aside, that decides a chunk's bytes."""
    return _digest([KEY_FORMAT, identity])


def chunk_key(namespace: bytes, block_hash: bytes, group: int) -> bytes:
    """`block_hash` is the engine's chained hash of the chunk's last block, so it covers the whole prefix."""
    return hashlib.sha256(namespace + block_hash + group.to_bytes(4, "big")).digest()


def engine_salt(tenant: str, client_salt: str | None, adapter: str | None = None) -> str:
    """The salt that starts the engine's hash chain. No choice of `client_salt` reaches another tenant's chain.

    `adapter` is the digest of a LoRA adapter's content.
    """
    return _digest([tenant, client_salt, adapter] if adapter else [tenant, client_salt]).hex()


def tenant_tag(tenant: str) -> bytes:
    return _digest(tenant)[:8]


def model_tag(namespace: bytes) -> bytes:
    return namespace[:8]


def split_keys(joined: bytes) -> list[bytes]:
    return [joined[start : start + KEY_BYTES] for start in range(0, len(joined) - KEY_BYTES + 1, KEY_BYTES)]
