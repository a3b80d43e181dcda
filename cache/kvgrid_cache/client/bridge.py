"""How an engine reaches a shard: by the shard's Unix socket, or from another node through a bridge to that socket."""

import asyncio
import secrets
import socket
import ssl
from contextlib import ExitStack, suppress

from kvgrid_cache.tasks import Background
from kvgrid_cache.types.handshake import HANDSHAKE_S, SECRET_BYTES, Endpoint, authenticate, tls_context
from kvgrid_cache.types.protocol import require_same_user

_PIECE_BYTES = 1 << 16
_ENGINE_ROLE = b"engine"
_BRIDGE_ROLE = b"bridge"


ShardAddress = str | Endpoint
"""A string is the socket of the shard on the caller's own node."""
_Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


async def connect_to_shard(address: ShardAddress) -> _Connection:
    """Raises OSError if the other end cannot be reached, or cannot be trusted."""
    with ExitStack() as on_failure:
        async with asyncio.timeout(HANDSHAKE_S):
            if isinstance(address, str):
                reader, writer = await _open_unix_connection(address)
                on_failure.callback(writer.close)
                require_same_user(writer)
            else:
                tls = tls_context(ssl.Purpose.SERVER_AUTH)
                reader, writer = await asyncio.open_connection(address.host, address.port, ssl=tls)
                on_failure.callback(writer.close)
                await authenticate(reader, writer, address.secret, _ENGINE_ROLE, _BRIDGE_ROLE)
        on_failure.pop_all()
    return reader, writer


class ShardBridge:
    """Lets the other nodes of one engine talk to this node's shard. It carries keys and offsets, and never KV."""

    def __init__(self, shard_socket: str) -> None:
        self._shard_socket = shard_socket
        self._secret = secrets.token_bytes(SECRET_BYTES)
        self._background = Background()

    async def start(self, host: str) -> Endpoint:
        """Listens on a free port of `host`."""

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._background.spawn(self._serve(reader, writer))

        self._server = await asyncio.start_server(accept, host, 0, ssl=tls_context(ssl.Purpose.CLIENT_AUTH))
        port = self._server.sockets[0].getsockname()[1]
        return Endpoint(host, port, self._secret)

    async def close(self) -> None:
        self._server.close()
        await self._background.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError), ExitStack() as connections:
            connections.callback(writer.close)
            async with asyncio.timeout(HANDSHAKE_S):
                await authenticate(reader, writer, self._secret, _BRIDGE_ROLE, _ENGINE_ROLE)
            shard_reader, shard_writer = await connect_to_shard(self._shard_socket)
            connections.callback(shard_writer.close)
            await asyncio.gather(_pass_on(reader, shard_writer), _pass_on(shard_reader, writer))


async def _pass_on(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Closes `writer` at the end, which also ends the other direction."""
    with suppress(OSError):
        while piece := await reader.read(_PIECE_BYTES):
            writer.write(piece)
            await writer.drain()
    writer.close()


async def _open_unix_connection(address: str) -> _Connection:
    with socket.socket(socket.AF_UNIX) as connection:  # by hand, because uvloop cannot dial an abstract address
        connection.setblocking(False)
        connection.connect(address)
        return await asyncio.open_unix_connection(sock=connection.dup())
