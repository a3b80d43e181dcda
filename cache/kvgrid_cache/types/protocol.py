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

ID_BITS = 62
"""The size of the random numbers that name arenas, engines, leases and boots. They fit a signed 64-bit integer."""
_WIRE_FORMAT = 4
_LENGTH_BYTES = 4
_ADDRESS_DIGITS = 32
_CREDENTIALS = struct.Struct("iII")
"""Linux's `struct ucred`: pid, uid and gid."""

Offset = int | tuple[tuple[int, int], ...]
"""Where a slot lies. A shard gives a number. A `SpannedLink` gives an arena's id and a number for each node."""


class Shortfall(StrEnum):
    """Why a request got fewer chunks than the cache held for it."""

    ARENA_FULL = "arena_full"
    DEADLINE = "deadline"
    LOST = "lost"
    CORRUPT = "corrupt"
    QUOTA = "quota"
    CHEAPER_TO_RECOMPUTE = "cheaper_to_recompute"
    SPLIT = "split"
    SHARD_UNAVAILABLE = "shard_unavailable"


class ArenaRef(msgspec.Struct, frozen=True):
    """Tells another process on the node how to map the arena."""

    id: int
    """New with every shard boot. An offset means nothing without it."""
    path: str
    inode: int
    size: int


class _Message(msgspec.Struct, frozen=True, tag=True):
    """The base of all messages. The class's name is its tag on the wire."""


class Hello(_Message, frozen=True):
    """Opens a connection. All processes of one engine give the same number. Answered by Welcome."""

    engine: int


class Welcome(_Message, frozen=True):
    """Tells an engine which arena this shard has."""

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
    """If it is given, the shard restores only what is faster than recomputing."""
    concurrent_requests: int = 0
    """The engine's other requests, which recomputing would delay."""
    may_split: bool = False
    groups: Groups = Groups()
    limit: int | None = None
    """The greatest depth that the engine can use, if that is not the last."""
    tenant: bytes | None = None
    pipelined: bool = False
    """The shard then waits for no read. It leases only the leading chunks that are in the arena: see `Pipeline`."""


class Plan(msgspec.Struct, frozen=True):
    """The depth to which to restore, and for how long the engine should wait for room, and again for the reads."""

    end: int
    timeout_s: float


class Pipeline(msgspec.Struct, frozen=True):
    """The restore is open, and the shard reads ahead for it. The engine leases the rest with StagePiece."""

    plan: Plan
    queued_plan: Plan
    """For a request that has to wait for the engine. It restores at least as much."""
    window: int
    """How many chunks the restore may lease at a time."""
    ahead: int
    """How many chunks all of the engine's waiting requests may lease."""


class Split(msgspec.Struct, frozen=True):
    """Nothing is staged yet. Compute the chunks from `first` to `split_point`, and meanwhile ask for the rest."""

    first: int
    split_point: int
    deadline_s: float


class Staged(_Message, frozen=True):
    """Says where a prefix lay, and which of its chunks are leased. They stay leased until Release."""

    lease: int
    arena: int
    epoch: int
    """The newest clear when the request arrived. The chunks that it stores carry this."""
    used_at: int
    """The time with which the prefix was stamped, in nanoseconds since 1970."""
    tiers: list[Tier | None]
    """Where each key lay when the request arrived."""
    first: int
    matched_length: int
    """The depth to which the cache could have taken the engine."""
    evicted: int
    """How many depths after the held ones the cache once had."""
    positions: list[int] = []
    """The positions of the keys whose chunks are leased."""
    offsets: list[Offset] = []
    """Where in the arena each of those chunks lies."""
    shortfall: Shortfall | None = None
    split: Split | None = None
    pipeline: Pipeline | None = None
    persists: bool = False
    """Whether a tier below the arena would keep this tenant's new chunks."""
    room: int = 0
    """How many of these chunks fit in the arena, and in the tenant's quota there."""

    @property
    def needs_release(self) -> bool:
        return bool(self.offsets) or self.pipeline is not None


class StagePiece(_Message, frozen=True):
    """Leases some chunks of an open restore, and waits for their reads. Answered by StagedPiece."""

    lease: int
    restore: int
    """The lease number of the Stage that opened the restore."""
    positions: list[int]
    deadline_s: float
    is_due: bool
    """Whether the request's turn has come. Its pieces then take over from the shard's reading ahead."""


class StagedPiece(_Message, frozen=True):
    """The leading chunks of a piece that arrived, and why there are no more. They stay leased until Release."""

    arena: int
    offsets: list[Offset]
    tiers: list[Tier | None]
    """Where each of them lay when the piece was asked for."""
    shortfall: Shortfall | None


class Release(_Message, frozen=True):
    """Ends a lease or the staging for it, and the restore of the same number. Repeating it is harmless."""

    lease: int
    keeps_restore: bool = False


class Grant(_Message, frozen=True):
    """Asks for slots to write into. Answered by Granted, with as many as could be had."""

    count: int
    chunk_bytes: int
    needed: int
    """How many may evict anything. The others evict only chunks last used before `used_at`."""
    used_at: int
    paced: bool = False
    """For a prefix that does not fit in the arena. Slots then come only as fast as the tiers below take the chunks."""


class Granted(_Message, frozen=True):
    """Slots that the engine holds until it hands them back with Commit."""

    offsets: list[Offset]


class Stored(msgspec.Struct, frozen=True, array_like=True):
    """A granted slot, and the chunk that the engine has copied into it."""

    offset: Offset
    chunk: Chunk
    used_at: int


class Commit(_Message, frozen=True):
    """Hands granted slots back, filled by every rank or unused."""

    stored: list[Stored] = []
    unused: list[Offset] = []


class Ping(_Message, frozen=True):
    """Answered by Ping, once all earlier commits have taken effect."""


Message = Hello | Welcome | Stage | Staged | StagePiece | StagedPiece | Release | Grant | Granted | Commit | Ping
_decoder = msgspec.msgpack.Decoder(tuple[int, Message])


def socket_address(scope: str, node: str) -> str:
    """In Linux's abstract namespace, so that a killed shard leaves no file."""
    digest = hashlib.sha256(f"{scope}/{node}".encode()).hexdigest()
    return f"\0kvgrid-{_WIRE_FORMAT}-{digest[:_ADDRESS_DIGITS]}"


def is_same_user(connection: socket.socket) -> bool:
    """Abstract sockets have no file permissions, so both ends check."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(credentials)
    return bool(user == os.geteuid())


def require_same_user(writer: asyncio.StreamWriter) -> None:
    if not is_same_user(writer.get_extra_info("socket")):
        raise ConnectionRefusedError("the other end belongs to another user")


def send(writer: asyncio.StreamWriter, call: int, message: Message) -> None:
    """`call` is a number that the answer repeats."""
    if not writer.is_closing():
        frame = msgspec.msgpack.encode((call, message))
        writer.write(len(frame).to_bytes(_LENGTH_BYTES) + frame)


async def receive(reader: asyncio.StreamReader) -> tuple[int, Message]:
    """The next call number and message. Raises ConnectionResetError at the end of the stream, or on a bad frame."""
    try:
        length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
        return _decoder.decode(await reader.readexactly(length))
    except (asyncio.IncompleteReadError, msgspec.DecodeError) as error:
        raise ConnectionResetError(str(error)) from error
