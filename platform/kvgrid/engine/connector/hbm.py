"""Tracks which whole chunks the engine's own cache holds, for the index."""

from typing import Any

from vllm.v1.kv_offload.base import get_offload_block_hash

from kvgrid_cache.types.groups import Groups


class HbmTracker:
    """vLLM evicts a prefix from its tail, so a chunk is whole for as long as its last block is cached."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._pool: Any = None
        self._chunks: dict[bytes, bytes] = {}
        self.changes: dict[bytes, bool] = {}

    @property
    def blocks_in_use(self) -> int:
        return int(self._pool.num_gpu_blocks - 1 - self._pool.get_num_free_blocks())  # one is the null block

    def watch(self, pool: Any) -> None:
        """Listens to evictions directly. vLLM's public events would copy every token, and can be dropped."""
        self._pool = pool
        emit = pool._emit_block_removed_events

        def on_evicted(blocks: list[bytes]) -> None:
            emit(blocks)
            for block in blocks:
                if block in self._chunks and not self._is_cached(block):
                    self.changes[self._chunks.pop(block)] = False

        pool._emit_block_removed_events = on_evicted

    def computed(self, last_block: bytes, key: bytes) -> None:
        if last_block not in self._chunks and self._is_cached(last_block):
            self._chunks[last_block] = key
            self.changes[key] = True

    def evict(self, block_hashes: list[bytes]) -> None:
        for block_hash in block_hashes:
            for group in range(self._groups.count):
                while blocks := self._pool.get_cached_block(block_hash, [group]):  # there can be copies
                    self._pool.evict_blocks({blocks[0].block_id})

    def take_changes(self) -> list[tuple[bytes, bool]]:
        changes = list(self.changes.items())
        self.changes = {}
        return changes

    def forget(self) -> None:
        self._chunks.clear()
        self.changes.clear()

    def _is_cached(self, block: bytes) -> bool:
        return (
            self._pool.get_cached_block(get_offload_block_hash(block), [self._groups.full_attention_group]) is not None
        )
