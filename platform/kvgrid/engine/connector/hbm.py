"""Tracks which whole chunks the engine's own cache holds, for the index."""

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.kv_offload.base import get_offload_block_hash, get_offload_group_idx

from kvgrid.engine.patches.scheduler import watch_evictions


class HbmTracker:
    """Collects the chunks that enter and leave the engine's own cache, until the replica polls for them.

    vLLM evicts a prefix from its tail, so a chunk is whole for as long as its last block is cached. A block is named by
    its hash followed by its KV group's number, as in vLLM. Only the scheduler's thread calls this class.
    """

    _pool: BlockPool
    """Set by `watch`."""

    def __init__(self, kv_groups: list[int]) -> None:
        self._kv_groups = kv_groups
        self._keys_by_last_block: dict[bytes, bytes] = {}
        self.changes: dict[bytes, bool] = {}
        """By chunk key, whether the engine holds the chunk."""

    @property
    def blocks_in_use(self) -> int:
        usable_blocks = self._pool.num_gpu_blocks - 1  # one is the null block
        return int(usable_blocks - self._pool.get_num_free_blocks())

    def watch(self, pool: BlockPool) -> None:
        """Call it once, before any request arrives."""
        self._pool = pool
        watch_evictions(pool, self._on_evicted)

    def computed(self, last_block: bytes, key: bytes) -> None:
        """Notes a chunk that the engine has computed or loaded."""
        if last_block not in self._keys_by_last_block and self._is_cached(last_block):
            self._keys_by_last_block[last_block] = key
            self.changes[key] = True

    def evict(self, block_hashes: list[bytes]) -> None:
        for block_hash in block_hashes:
            for group in self._kv_groups:
                while blocks := self._pool.get_cached_block(block_hash, [group]):  # there can be copies
                    self._pool.evict_blocks({blocks[0].block_id})

    def take_changes(self) -> list[tuple[bytes, bool]]:
        changes = list(self.changes.items())
        self.changes = {}
        return changes

    def forget(self) -> None:
        self._keys_by_last_block.clear()
        self.changes.clear()

    def _on_evicted(self, blocks: list[bytes]) -> None:
        for block in blocks:
            if block in self._keys_by_last_block and not self._is_cached(block):
                key = self._keys_by_last_block.pop(block)
                self.changes[key] = False

    def _is_cached(self, block: bytes) -> bool:
        block_hash = get_offload_block_hash(block)
        return self._pool.get_cached_block(block_hash, [get_offload_group_idx(block)]) is not None
