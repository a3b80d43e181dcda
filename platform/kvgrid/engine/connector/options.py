"""What the replica and the connector tell each other at start-up. Importing this module does not import vLLM."""

from typing import NamedTuple, TypedDict

OPTIONS_FIELD = "kvgrid"
"""The member of `kv_connector_extra_config` that holds the `ConnectorOptions`, as a list."""
PARAMS_FIELD = "kvgrid"
"""The member of a request's `kv_transfer_params` that holds its `CacheParams`, as MessagePack."""
ADAPTER_FIELD = "kvgrid_adapter_in_salt"
"""The member of a request's `kv_transfer_params` that is True if its salt holds the digest of its adapter."""
CONTROL_METHOD = "kvgrid_control"
"""The utility call of vLLM's engine core that carries all calls to `Control`."""


class ConnectorOptions(NamedTuple):
    """The settings that the connector gets in each of the engine's processes."""

    address: str
    """The socket of the node's shard."""
    engine: int
    """The number by which the shard knows this engine."""
    deadline_s: float
    """How long the shard may take to stage a prefix."""
    chunk_tokens: int
    """As configured. The model decides what a chunk really holds."""
    tokens_per_step: int
    arena_wait_s: float
    """Pinning hundreds of GiB for a GPU takes minutes. After this long the engine serves meanwhile, and misses."""


class SlotLayout(NamedTuple):
    """How a chunk lies in its slot.

    A slot is ordered by rank, then layer, then block, so that neighbouring blocks move in one copy.
    """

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
    """Whether all KV groups have one block size and match whole blocks, and every worker can copy its pages."""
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
