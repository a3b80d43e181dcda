"""What the replica tells the connector at start-up, and how a chunk lies in its slot."""

from typing import NamedTuple, TypedDict

PARAMS_FIELD = "kvgrid"
ADAPTER_FIELD = "kvgrid_adapter_in_salt"
CONTROL_METHOD = "kvgrid_control"


class ConnectorOptions(NamedTuple):
    address: str
    engine: int
    deadline_s: float
    chunk_tokens: int
    """As configured. The model decides what a chunk really holds."""
    tokens_per_step: int
    arena_wait_s: float
    """Pinning hundreds of GiB for a GPU takes minutes. After this long the engine serves meanwhile, and misses."""


class SlotLayout(NamedTuple):
    """A slot is ordered by rank, then layer, then block, so that neighbouring blocks move in one copy."""

    block_tokens: int
    blocks_per_chunk: int
    block_bytes: int
    """One block of a KV group's layers, on one rank. vLLM pads all groups to one size."""
    ranks: int

    @property
    def chunk_tokens(self) -> int:
        return self.block_tokens * self.blocks_per_chunk

    @property
    def rank_bytes(self) -> int:
        return self.block_bytes * self.blocks_per_chunk

    @property
    def chunk_bytes(self) -> int:
        return self.rank_bytes * self.ranks


class KvLayout(TypedDict):
    """How a running engine has laid out its KV cache.

    The namespace hashes all of it, the members' names included. Any change here empties every user's cache.
    """

    regular: bool
    """Whether the connector can copy this engine's blocks: see `ArenaConnector`."""
    kinds: list[str]
    """The class names of vLLM's cache managers and cache specs."""
    slot: list[int]
    """The fields of a `SlotLayout`."""
    windows: list[int | None]
    """As in `Groups`."""
    layers: list[list[str]]
    """The layers' names, by KV group."""
    kv_dtype: str
    order: str
    """vLLM's `kv_cache_layout`."""
    pages: list[str]
    """The attention backends' names, and the shape, strides and dtype of their pages."""
