"""One authenticated TCP connection between two shards, which carries ranges of the holder's arena.

After the handshake the reader sends requests, one at a time. A request is a random tag, a count, and then that many
pairs of an offset and a size. The answer is the bytes of those ranges and then the tag. The tag shows that the stream
is still in step, and the caller's checksums show that the bytes are right.
"""

import asyncio
import os
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from kvgrid_cache.disk.format import payload_hasher
from kvgrid_cache.types.handshake import Endpoint, exchange_proofs

HOLDER = b"shard holder"
READER = b"shard reader"
_TAG_BYTES = 8
_HASH_STEP_BYTES = 512 << 10
"""So many bytes are still in the core's cache when they are hashed, which is then three times as fast."""
_HEAD = struct.Struct(f"<{_TAG_BYTES}sH")
_RANGE = struct.Struct("<QQ")
_TIMEVAL = struct.Struct("ll")


class Piece(NamedTuple):
    """A range of the holder's arena, and the reader's memory that it goes into."""

    offset: int
    buffer: memoryview
    on_checksum: Callable[[int], None] | None = None
    """If it is set, the piece is hashed as it arrives, and the reading thread calls it with the result."""


class Stream:
    """Either end of a connection. Whoever makes one must close it, once no thread uses it.

    The event loop makes the handshake, so a stranger never costs a thread. `read` and `serve` then block a thread, in
    system calls that release the GIL. All methods but `interrupt` and `close` raise OSError if the connection fails.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._socket.setblocking(False)

    async def connect(self, endpoint: Endpoint) -> None:
        await asyncio.get_running_loop().sock_connect(self._socket, (endpoint.host, endpoint.port))

    async def authenticate(self, secret: bytes, own_role: bytes, other_role: bytes, silence_s: float) -> None:
        """Afterwards, the connection fails whenever the other end keeps this one waiting for `silence_s`."""
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        send = partial(asyncio.get_running_loop().sock_sendall, self._socket)
        await exchange_proofs(send, self._receive_on_loop, secret, own_role, other_role)
        # With a timeout of Python's, each call would return after one packet, and take the GIL again.
        self._socket.setblocking(True)
        timeout = _TIMEVAL.pack(*divmod(round(silence_s * 1e6), 1_000_000))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, timeout)

    def read(self, pieces: Sequence[Piece]) -> None:
        """The reader's side of one request."""
        ranges = [_RANGE.pack(piece.offset, len(piece.buffer)) for piece in pieces]
        tag = os.urandom(_TAG_BYTES)
        self._socket.sendall(b"".join([_HEAD.pack(tag, len(ranges)), *ranges]))
        for piece in pieces:
            if piece.on_checksum is None:
                self._fill(piece.buffer)
            else:
                piece.on_checksum(self._fill_and_hash(piece.buffer))
        if self._receive(_TAG_BYTES) != tag:
            raise ConnectionAbortedError("the stream is out of step")

    def serve(self, arena_fd: int, arena_bytes: int) -> None:
        """The holder's side of one request. The kernel sends the arena's own pages, without copying them."""
        tag, count = _HEAD.unpack(self._receive(_HEAD.size))
        for offset, size in _RANGE.iter_unpack(self._receive(count * _RANGE.size)):
            end = offset + size
            if end > arena_bytes:
                raise ConnectionAbortedError("the reader asked for bytes outside the arena")
            while offset < end:
                offset += os.sendfile(self._socket.fileno(), arena_fd, offset, end - offset)
        self._socket.sendall(tag)

    def interrupt(self) -> None:
        """Makes `read` or `serve` fail soon in the thread that runs it."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    async def _receive_on_loop(self, size: int) -> bytes:
        received = b""
        while len(received) < size:
            more = await asyncio.get_running_loop().sock_recv(self._socket, size - len(received))
            if not more:
                raise ConnectionResetError("the other end closed the connection")
            received += more
        return received

    def _receive(self, size: int) -> bytearray:
        received = bytearray(size)
        self._fill(memoryview(received))
        return received

    def _fill_and_hash(self, buffer: memoryview) -> int:
        hasher = payload_hasher()
        for start in range(0, len(buffer), _HASH_STEP_BYTES):
            step = buffer[start : start + _HASH_STEP_BYTES]
            self._fill(step)
            hasher.update(step)
        return hasher.intdigest()

    def _fill(self, buffer: memoryview) -> None:
        while buffer:
            try:
                count = self._socket.recv_into(buffer, len(buffer), socket.MSG_WAITALL)
            except BlockingIOError:
                raise TimeoutError("the other end has stalled") from None
            if not count:
                raise ConnectionResetError("the other end closed the connection")
            buffer = buffer[count:]
