"""What engines and their node's shard say to each other, and its framing on their Unix socket."""

import asyncio
import hashlib
import os
import socket
import struct
from enum import StrEnum

import msgspec

from kvgrid_cache.types.chunk import Chunk, Tier
from kvgrid_cache.types.groups import Groups
from kvgrid_cache.types.rates import PrefillCost

_WIRE_FORMAT = 3


class Shortfall(StrEnum):
    """Why a request got fewer chunks than the cache held for it."""

    ARENA_FULL = "arena_full"
    DEADLINE = "deadline"
    LOST = "lost"
    CORRUPT = "corrupt"
    QUOTA = "quota"
    CHEAPER_TO_RECOMPUTE = "cheaper_to_recompute"
    SPLIT = "split"


class ArenaRef(msgspec.Struct, frozen=True):
    """Tells another process on the node how to map the arena."""

    id: int
    """New with every shard boot. An offset means nothing without it."""
    path: str
    inode: int
    size: int


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Hello(_Message, frozen=True):
    """Opens a connection. All processes of one engine give the same number. Answered by Welcome."""

    engine: int


class Welcome(_Message, frozen=True):
    arena: ArenaRef


class Stage(_Message, frozen=True):
    """Marks a prefix as used, and leases what takes the engine on from depth `first`. Answered by Staged."""

    lease: int
    keys: list[bytes]
    first: int
    chunk_bytes: int
    chunk_tokens: int
    deadline_s: float
    prefill: PrefillCost | None = None
    """Given, only what beats recomputing is fetched."""
    concurrent_requests: int = 0
    """The engine's other requests, which recomputing would delay."""
    may_split: bool = False
    groups: Groups = Groups()
    limit: int | None = None
    """The greatest depth that the engine can use, if that is not the last."""
    tenant: bytes | None = None


class Split(msgspec.Struct, frozen=True):
    """Nothing is staged yet. Compute the chunks from `first` to `split_point`, and meanwhile ask for the rest."""

    first: int
    split_point: int
    deadline_s: float


class Staged(_Message, frozen=True):
    lease: int
    arena: int
    epoch: int
    used_at: int
    tiers: list[Tier | None]
    """Where each key lay when the request arrived."""
    first: int
    matched_length: int
    """The depth to which the cache could have taken the engine."""
    evicted: int
    """How many depths after the held ones the cache once had."""
    positions: list[int] = []
    """Of the keys whose chunks are leased."""
    offsets: list[int] = []
    shortfall: Shortfall | None = None
    split: Split | None = None


class Release(_Message, frozen=True):
    """Ends a lease, or the staging for it. Repeating it is harmless."""

    lease: int


class Grant(_Message, frozen=True):
    """Asks for slots to write into. Answered by Granted, with as many as could be had."""

    count: int
    chunk_bytes: int
    needed: int
    """How many may evict anything. The others evict only chunks last used before `used_at`."""
    used_at: int


class Granted(_Message, frozen=True):
    offsets: list[int]


class Stored(msgspec.Struct, frozen=True, array_like=True):
    offset: int
    chunk: Chunk
    used_at: int


class Commit(_Message, frozen=True):
    """Hands granted slots back, filled by every rank or unused."""

    stored: list[Stored] = []
    unused: list[int] = []


class Ping(_Message, frozen=True):
    """Answered by Ping, once all earlier commits have taken effect."""


Message = Hello | Welcome | Stage | Staged | Release | Grant | Granted | Commit | Ping
_decoder = msgspec.msgpack.Decoder(tuple[int, Message])


def socket_address(scope: str, node: str) -> str:
    """In Linux's abstract namespace, so that a killed shard leaves no file."""
    return f"\0kvgrid-{_WIRE_FORMAT}-{hashlib.sha256(f'{scope}/{node}'.encode()).hexdigest()[:32]}"


def require_same_user(writer: asyncio.StreamWriter) -> None:
    """Abstract sockets have no file permissions, so both ends check."""
    credentials = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    if struct.unpack("iII", credentials)[1] != os.geteuid():
        raise ConnectionRefusedError("the other end belongs to another user")


def send(writer: asyncio.StreamWriter, call: int, message: Message) -> None:
    if not writer.is_closing():
        frame = msgspec.msgpack.encode((call, message))
        writer.write(len(frame).to_bytes(4) + frame)


async def receive(reader: asyncio.StreamReader) -> tuple[int, Message]:
    try:
        return _decoder.decode(await reader.readexactly(int.from_bytes(await reader.readexactly(4))))
    except (asyncio.IncompleteReadError, msgspec.DecodeError) as error:
        raise ConnectionResetError(str(error)) from error
