"""What the replica and the connector tell each other at start-up. Importing this module does not import vLLM."""

from collections.abc import Sequence
from typing import NamedTuple, NotRequired, TypedDict

from kvgrid_cache.types.groups import Groups
from kvgrid_cache.types.handshake import Endpoint

OPTIONS_FIELD = "kvgrid"
"""The member of `kv_connector_extra_config` that holds the `ConnectorOptions`, as a list."""
PARAMS_FIELD = "kvgrid"
"""The member of a request's `kv_transfer_params` that holds its `CacheParams`, as MessagePack.

In those of its first output, it holds the `RestoreOutcome`.
"""
ADAPTER_FIELD = "kvgrid_adapter_in_salt"
"""The member of a request's `kv_transfer_params` that is True if its salt holds the digest of its adapter."""
CONTROL_METHOD = "kvgrid_control"
"""The utility call of vLLM's engine core that carries all calls to `Control`."""


class ConnectorOptions(NamedTuple):
    """The settings that the connector gets in each of the engine's processes."""

    address: str
    """The socket of the node's shard."""
    engine: int
    """The number by which the shard knows this engine. Each data-parallel rank adds its own number to it."""
    deadline_s: float
    """How long the shard may take to stage a prefix."""
    chunk_tokens: int
    """As configured. The model decides what a chunk really holds."""
    tokens_per_step: int
    arena_wait_s: float
    """Pinning hundreds of GiB for a GPU takes minutes. After this long the engine serves meanwhile, and misses."""
    bridges: tuple[Endpoint, ...] = ()
    """To the shards of the other nodes on which this node's scheduler has workers."""


class SlotPart(NamedTuple):
    """The bytes of each slot that one worker fills and reads."""

    start: int
    size: int


class SlotLayout(NamedTuple):
    """How a chunk lies in its slot.

    A slot is ordered by tensor-parallel rank, then pipeline stage, then layer, then block, so that neighbouring blocks
    move in one copy.
    """

    block_tokens: int
    """The tokens that one block hash covers."""
    blocks_per_chunk: int
    """How many of a KV group's blocks one slot holds."""
    block_bytes: int
    """One block of a KV group's layers, on one rank of every stage. vLLM pads all groups to one size."""
    ranks: int
    """The tensor-parallel size."""
    hashes_per_block: int = 1
    """If KV groups differ in block size: the fewest block hashes that cover whole blocks of every group."""
    shared_by: int = 1
    """`ranks` if all ranks have the same KV, as with latent attention. A slot then holds one copy, which all read."""

    @property
    def chunk_tokens(self) -> int:
        """The tokens at one depth of a prefix."""
        return self.block_tokens * self.hashes_per_block * self.blocks_per_chunk

    @property
    def rank_bytes(self) -> int:
        return self.block_bytes * self.blocks_per_chunk

    @property
    def chunk_bytes(self) -> int:
        return self.rank_bytes * self.ranks // self.shared_by

    @property
    def engine_block_bytes(self) -> int:
        """The room that one block takes in the engine's own cache, over all workers."""
        return self.block_bytes * self.ranks

    def part(self, worker: int, stage_block_bytes: Sequence[int]) -> SlotPart:
        """vLLM numbers its workers by stage, and then by rank. `stage_block_bytes` add up to `block_bytes`."""
        stage, rank = divmod(worker, self.ranks)
        stage_start = sum(stage_block_bytes[:stage]) * self.blocks_per_chunk
        rank_start = rank // self.shared_by * self.rank_bytes
        return SlotPart(rank_start + stage_start, stage_block_bytes[stage] * self.blocks_per_chunk)

    def as_list(self) -> list[int]:
        """The fields for `KvLayout`. Those that release f25a8d7 lacked are left out where they have their default."""
        fields = [self.block_tokens, self.blocks_per_chunk, self.block_bytes, self.ranks]
        if self.hashes_per_block != 1 or self.shared_by != 1:
            fields.append(self.hashes_per_block)
        if self.shared_by != 1:
            fields.append(self.shared_by)
        return fields


class StageLayout(TypedDict):
    """What one pipeline stage holds of a `KvLayout`."""

    block_bytes: int
    layers: list[list[str]]
    pages: list[str]


class KvLayout(TypedDict):
    """How a running engine has laid out its KV cache.

    The namespace hashes its `hashed_layout`, the members' names included. Any change here empties every user's cache.
    """

    regular: bool
    """Whether vLLM offers every KV group in whole blocks, and every worker can copy its pages."""
    kinds: list[str]
    """The class names of vLLM's cache managers and cache specs."""
    slot: list[int]
    """The leading fields of a `SlotLayout`."""
    windows: list[int | None]
    """As in `Groups`. A KV group with smaller blocks than the others has several entries: see `Subgroups`."""
    layers: list[list[str]]
    """The layers' names, by KV group."""
    kv_dtype: str
    order: str
    """vLLM's `kv_cache_layout`."""
    pages: list[str]
    """The attention backends' names, and the shape, strides and dtype of their pages."""
    stages: NotRequired[list[StageLayout]]
    """Only with pipeline parallelism."""
    parts: NotRequired[list[int]]
    """The bytes of a chunk that each node stores. Only if a scheduler's workers have different KV on several nodes."""


def groups_of(layout: KvLayout) -> Groups:
    return Groups(tuple(layout["windows"]), SlotLayout(*layout["slot"]).shared_by)


def hashed_layout(layout: KvLayout) -> KvLayout:
    """The layout as it enters the namespace, which is the same whether a chunk holds one copy or every rank's."""
    with_every_rank = SlotLayout(*layout["slot"])._replace(shared_by=1)
    return {**layout, "slot": with_every_rank.as_list()}
