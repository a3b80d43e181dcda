"""How the two ends of a TCP connection come to trust each other."""

import asyncio
import hmac
import os
import secrets
import ssl
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

HANDSHAKE_S = 10.0
SECRET_BYTES = 32
_NONCE_BYTES = 32
_PROOF_BYTES = 32


class Endpoint(NamedTuple):
    """Where a server listens, and the secret that both ends must know. It travels only in Ray's own calls."""

    host: str
    port: int
    secret: bytes

    def __repr__(self) -> str:
        return f"{self.host}:{self.port}"


async def exchange_proofs(
    send: Callable[[bytes], Awaitable[None]],
    receive: Callable[[int], Awaitable[bytes]],
    secret: bytes,
    own_role: bytes,
    other_role: bytes,
) -> None:
    """Raises PermissionError unless the other end knows `secret`, which never crosses the connection.

    Each proof names its sender's role, so that a stranger cannot send this end's own proof back to it.
    """
    own_nonce = secrets.token_bytes(_NONCE_BYTES)
    await send(own_nonce)
    other_nonce = await receive(_NONCE_BYTES)
    await send(hmac.digest(secret, own_role + other_nonce + own_nonce, "sha256"))
    expected = hmac.digest(secret, other_role + own_nonce + other_nonce, "sha256")
    proof = await receive(_PROOF_BYTES)
    if not hmac.compare_digest(proof, expected):
        raise PermissionError("the other end does not know the secret")


async def authenticate(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, secret: bytes, own_role: bytes, other_role: bytes
) -> None:
    """`exchange_proofs` over asyncio's streams."""

    async def send(data: bytes) -> None:
        writer.write(data)

    await exchange_proofs(send, partial(read_exactly, reader), secret, own_role, other_role)


async def read_exactly(reader: asyncio.StreamReader, size: int) -> bytes:
    """Raises an OSError if the connection ends first."""
    try:
        return await reader.readexactly(size)
    except asyncio.IncompleteReadError:
        raise ConnectionResetError("the other end closed the connection") from None


def ray_uses_tls() -> bool:
    return os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true")


def tls_context(purpose: ssl.Purpose) -> ssl.SSLContext | None:
    """A cluster that encrypts Ray's connections gets kvgrid's encrypted too, with the same certificates."""
    if not ray_uses_tls():
        return None
    context = ssl.create_default_context(purpose, cafile=os.environ["RAY_TLS_CA_CERT"])
    context.load_cert_chain(os.environ["RAY_TLS_SERVER_CERT"], os.environ["RAY_TLS_SERVER_KEY"])
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13 would refuse certificates that Ray accepts
    return context
