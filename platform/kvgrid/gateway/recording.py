"""The lines of a recording, as docs/traces.md describes them. Released formats must stay readable."""

from typing import Annotated

import msgspec
from msgspec import Meta

RECORDING_FORMAT = 1

TokenCount = Annotated[int, Meta(ge=0, le=1 << 31)]
BlockSize = Annotated[int, Meta(ge=1, le=1 << 31)]
Timestamp = Annotated[float, Meta(ge=0, le=1e15)]


class RecordingHeader(msgspec.Struct):
    """The first line of a recording."""

    kvgrid_trace: int
    """The format's number."""
    block_size: BlockSize
    """How many tokens each of a row's `hash_ids` stands for."""
    model: str


class Row(msgspec.Struct, omit_defaults=True):
    """One request of a recording."""

    timestamp: Timestamp
    """In milliseconds."""
    input_length: TokenCount
    output_length: TokenCount
    hash_ids: list[int]
    session: str | None = None
