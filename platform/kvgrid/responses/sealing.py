"""Encrypts a response under a key that comes from its id and its tenant. No secret has to be managed or kept.

Only the client holds the id. A record is named by a digest of that key, so the records alone decrypt nothing.
"""

import json
import secrets
import zlib
from typing import Any, Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

_ID_BYTES = 24
_KEY_BYTES = 32
_NAME_BYTES = 16
_NONCE_BYTES = 12
_FASTEST_LEVEL = 1

Part = Literal["turn", "response"]


class Unreadable(Exception):
    """The bytes were damaged, or were sealed under another key."""


def new_response_id() -> str:
    return f"resp_{secrets.token_hex(_ID_BYTES)}"


def response_key(tenant: str, response_id: str) -> bytes:
    return _derive(json.dumps([tenant, response_id]).encode(), b"kvgrid response key", _KEY_BYTES)


def record_name(key: bytes) -> str:
    return _derive(key, b"kvgrid response name", _NAME_BYTES).hex()


def seal(key: bytes, part: Part, value: object) -> bytes:
    """Compresses and encrypts a JSON value."""
    content = zlib.compress(json.dumps(value, separators=(",", ":")).encode(), _FASTEST_LEVEL)
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, content, part.encode())


def unseal(key: bytes, part: Part, sealed: bytes) -> Any:
    try:
        content = AESGCM(key).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], part.encode())
    except (InvalidTag, ValueError):
        raise Unreadable from None
    return json.loads(zlib.decompress(content))


def _derive(secret: bytes, purpose: bytes, length: int) -> bytes:
    return HKDF(SHA256(), length, salt=None, info=purpose).derive(secret)
