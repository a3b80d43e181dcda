"""The bytes on disk, as docs/architecture.md describes them. Released formats must stay readable."""

import os
import secrets
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from kvgrid_cache.types.chunk import PAGE_BYTES, Chunk, page_aligned
from kvgrid_cache.types.epochs import Epochs
from kvgrid_cache.types.errors import SetupError

FORMAT = 1
SLOT_FILE = "chunks.kvg"
MANIFEST_FILE = "manifest.kvg"
SHARD_ID_BYTES = 6

_FILE_MAGIC = b"KVGRID\r\n"
_FILE_HEADER = struct.Struct("<8sI")
_RECORD = struct.Struct("<32s32sIQ8s8sQQQQ")
_CHECKSUM_BYTES = 8
_SALT_BITS = 63
RECORD_BYTES = _RECORD.size + _CHECKSUM_BYTES
RECORD_ARRAY = np.dtype(
    [
        ("key", "V32"),
        ("parent", "V32"),
        ("depth", "<u4"),
        ("traits", "V32"),  # size, tenant, model and epoch
        ("sequence", "<u8"),
        ("used_at", "<u8"),
        ("checksum", "<u8"),
        ("trailing_checksum", ">u8"),
    ]
)
"""The same layout, for many records at once."""


class Record(NamedTuple):
    """The header of one slot."""

    chunk: Chunk
    sequence: int
    """Of two records with one key, the one with the higher number is the newer."""
    used_at: int
    checksum: int
    """Of the payload."""


class Manifest(msgspec.Struct, frozen=True):
    """What a drive needs to find and believe its records after a restart."""

    shard: str
    salt: int
    """Seeds the checksum of every record header, so records that outlive their manifest are never believed."""
    epochs: Epochs = {}
    extents: list[tuple[int, int, int]] = []
    """Start, slot size and slot count."""
    erased: int = 0
    """The sum of the tenants' clear epochs when the free space was last erased."""
    forgotten: list[bytes] = []
    """Keys that were evicted for good while the drive was reopening, and whose records may not be erased yet."""

    @classmethod
    def fresh(cls) -> "Manifest":
        return cls(shard=secrets.token_hex(SHARD_ID_BYTES), salt=secrets.randbits(_SALT_BITS))


def slot_bytes_for(chunk: Chunk) -> int:
    """A slot is one page of header, and then the payload in whole pages."""
    return PAGE_BYTES + page_aligned(chunk.size)


def payload_checksum(payload: memoryview) -> int:
    return xxhash.xxh3_64_intdigest(payload)


def payload_hasher() -> xxhash.xxh3_64:
    """Computes `payload_checksum` piece by piece."""
    return xxhash.xxh3_64()


def _with_checksum(body: bytes, seed: int = 0) -> bytes:
    return body + xxhash.xxh3_64_digest(body, seed)


def _verified(stored: bytes, seed: int = 0) -> bytes | None:
    body = stored[:-_CHECKSUM_BYTES]
    return body if _with_checksum(body, seed) == stored else None


def file_header() -> bytes:
    return _with_checksum(_FILE_HEADER.pack(_FILE_MAGIC, FORMAT))


def check_file_header(head: bytes, path: Path) -> None:
    """Refuses a file of another format. A damaged header passes, because everything behind it has its own checksum."""
    header_bytes = _FILE_HEADER.size + _CHECKSUM_BYTES
    body = _verified(head[:header_bytes].ljust(header_bytes))
    if body:
        _, version = _FILE_HEADER.unpack(body)
        if version != FORMAT:
            raise SetupError(
                f"{path} has format {version}, and this kvgrid reads format {FORMAT}. "
                "Upgrade kvgrid or choose another cache directory. The file was not changed."
            )


def pack_record(record: Record, salt: int, offset: int) -> bytes:
    body = _RECORD.pack(*msgspec.structs.astuple(record.chunk), record.sequence, record.used_at, record.checksum)
    return _with_checksum(body, seed=salt ^ offset)


def unpack_record(header: memoryview, salt: int, offset: int) -> Record | None:
    body = _verified(bytes(header[:RECORD_BYTES]), seed=salt ^ offset)
    return None if body is None else _record_of(body)


def verify_records(headers: bytes, salt: int, offsets: Sequence[int]) -> list[bool]:
    """Tells which of the concatenated headers, read from these offsets, pass their trailing checksum."""
    stored = np.frombuffer(headers, RECORD_ARRAY)["trailing_checksum"].tolist()
    starts = range(0, len(headers), RECORD_BYTES)
    return [
        xxhash.xxh3_64_intdigest(headers[start : start + _RECORD.size], salt ^ offset) == checksum
        for start, offset, checksum in zip(starts, offsets, stored, strict=True)
    ]


def record_at(records: NDArray[Any], position: int) -> Record:
    """One of an array of RECORD_ARRAY."""
    return _record_of(records[position].tobytes())


def _record_of(header: bytes) -> Record:
    *chunk_fields, sequence, used_at, checksum = _RECORD.unpack_from(header)
    return Record(Chunk(*chunk_fields), sequence, used_at, checksum)


def check_manifest_format(directory: Path) -> None:
    """Raises `SetupError` if the directory has another format. It reads only the manifest's start."""
    path = directory / MANIFEST_FILE
    with suppress(FileNotFoundError), path.open("rb") as file:
        check_file_header(file.read(PAGE_BYTES), path)


def load_manifest(directory: Path) -> Manifest | None:
    """None if it is missing or damaged, which makes the drive an empty one."""
    path = directory / MANIFEST_FILE
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return None
    check_file_header(content, path)
    body = _verified(content[len(file_header()) :])
    try:
        return msgspec.json.decode(body or b"", type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def save_manifest(directory: Path, manifest: Manifest) -> None:
    content = file_header() + _with_checksum(msgspec.json.encode(manifest))
    replace_file(directory / MANIFEST_FILE, content)


def replace_file(path: Path, content: bytes) -> None:
    """Writes atomically and durably. Only the file's owner can read it."""
    draft = path.with_name(f"{path.name}.new")
    with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    fd = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
