"""What `python -m kvgrid.engine.without_gpu` prints. Importing this module does not import vLLM."""

from typing import Literal, TypedDict

from kvgrid.engine.connector.options import KvLayout

GroupKind = Literal["full", "window", "recurrent"]
"""`window` covers sliding windows and chunked attention."""
Attention = Literal["MHA", "GQA", "MLA"]


class GroupReport(TypedDict):
    """One of vLLM's KV groups. Sizes are summed over all ranks."""

    kind: GroupKind
    manager: str
    """The class name of vLLM's cache manager."""
    specs: list[str]
    """The class names of the layers' cache specs."""
    layers: int
    block_tokens: int
    window_tokens: int | None
    """How far back attention reads, for the kind `window`."""
    engine_block_bytes: int
    """The pages of one block in the engine, with the copies that ranks hold of each other's KV."""
    chunk_tokens: int | None
    chunk_bytes: int | None
    """The slot that one chunk of `chunk_tokens` takes, with its padding. Both are None if the group is never stored."""


class KvReport(TypedDict):
    """A model's KV cache as vLLM lays it out and as the connector stores it."""

    bypass: str | None
    """Why a replica with these flags would bypass the cache. None if it would be cached."""
    attention: Attention
    hidden_size: int
    kv_dtype: str
    chunk_tokens: int
    groups: list[GroupReport]
    bytes_per_token: dict[GroupKind, float]
    """By kind, the sum of the stored groups' `chunk_bytes / chunk_tokens`.

    Every token of a prefix costs the `full` figure. The other kinds are stored only where a hit can end.
    """
    layout: KvLayout
