"""The OffloadingSpec that vLLM loads by name, and the connector that adds what a spec is not told."""

import math
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.core.kv_cache_utils import is_mamba_group
from vllm.v1.kv_offload.base import OffloadingSpec

from kvgrid.engine.connector import hooks
from kvgrid.engine.connector.control import Control
from kvgrid.engine.connector.manager import ArenaManager
from kvgrid.engine.connector.options import ConnectorOptions, KvLayout, SlotLayout
from kvgrid.engine.connector.paced_copier import paced_copier
from kvgrid.engine.connector.worker import ArenaWorker
from kvgrid_cache.types.groups import Groups


class ArenaSpec(OffloadingSpec):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._options = ConnectorOptions(*self.extra_config["kvgrid"])
        self.layout = SlotLayout(
            block_tokens=self.tokens_per_block[0],
            blocks_per_chunk=self.blocks_per_chunk,
            block_bytes=config.worker_kv_bytes_per_block,
            ranks=config.parallel.world_size,
        )

    def get_manager(self) -> ArenaManager:
        groups = Groups(tuple(group.sliding_window_size_in_chunks for group in self.config.groups))
        return ArenaManager(self._options, self.layout, groups)

    def get_worker(self, kv_caches: Any) -> ArenaWorker:
        return ArenaWorker(self._options, self.layout, self.config.parallel.rank, kv_caches, paced_copier())


@dataclass
class _PageFormat(KVConnectorHandshakeMetadata):
    """What only a worker knows: above all, how it arranges the bytes within a page."""

    description: list[str]
    slot: SlotLayout
    usable: bool


class ArenaConnector(OffloadingConnector):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        extra, groups = vllm_config.kv_transfer_config.kv_connector_extra_config, kv_cache_config.kv_cache_groups
        block, wanted = groups[0].block_size, ConnectorOptions(*extra["kvgrid"]).chunk_tokens
        # vLLM hands a recurrent state over as one block, and makes such a model's blocks large.
        extra["blocks_per_chunk"] = 1 if any(map(is_mamba_group, groups)) else math.lcm(wanted, block) // block
        super().__init__(vllm_config, role, kv_cache_config)

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        super().register_kv_caches(kv_caches)
        backends = {backend.get_name() for backend in get_current_attn_backends(self._vllm_config)}
        pages = {f"{tuple(pages.shape[1:])} {pages.stride()[1:]} {pages.dtype}" for pages in kv_caches.values()}
        usable = hooks.fence_block_reuse(self.handle_preemptions) and self.connector_worker.worker.pages_fit
        self._page_format = _PageFormat(sorted(backends | pages), self.connector_worker.spec.layout, usable)

    def get_handshake_metadata(self) -> _PageFormat:
        return self._page_format

    def set_xfer_handshake_metadata(self, metadata: dict[int, _PageFormat]) -> None:
        config, manager, offloading = self._vllm_config, self.scheduler.manager, self.scheduler.config
        groups, kv_dtype = self._kv_cache_config.kv_cache_groups, config.cache_config.cache_dtype
        block_sizes = [group.tokens_per_block for group in offloading.kv_group_configs]
        regular = (
            block_sizes == [offloading.tokens_per_hash] * len(groups)
            and not offloading.supports_partial_tail
            and all(worker.usable and worker.slot == manager.layout for worker in metadata.values())
        )
        kinds = {group.manager_cls.__name__ for group in groups}
        kinds.update(type(spec).__name__ for group in groups for spec in group.kv_cache_specs.values())
        layout: KvLayout = {
            "regular": regular,
            "kinds": sorted(kinds),
            "slot": list(manager.layout),
            "windows": list(manager.groups.windows),
            "layers": [list(group.layer_names) for group in groups],
            "kv_dtype": str(config.model_config.dtype if kv_dtype == "auto" else kv_dtype).removeprefix("torch."),
            "order": str(config.cache_config.kv_cache_layout),
            "pages": metadata[0].description,
        }
        hooks.add_control_call(Control(manager, layout).dispatch)
        hooks.hash_adapters_by_salt()
        hooks.hash_text_quickly()
        hooks.look_for_stores_at_chunk_ends(self.scheduler)

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        self.scheduler.manager.hbm.watch(gpu_block_pool)

    def on_new_request(self, request: Any) -> None:
        self.scheduler.manager.admit(request)
        super().on_new_request(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> Any:
        """Has vLLM keep the windows and states where this prompt parts from earlier ones, as after a system prompt."""
        loadable, is_async = super().get_num_new_matched_tokens(request, num_computed_tokens)
        shared = self.scheduler.manager.shared_tokens(request)
        if loadable is not None and shared > num_computed_tokens + loadable:
            request.shared_prefix_boundary = max(request.shared_prefix_boundary, shared)
        return loadable, is_async

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        if not num_external_tokens:
            self.scheduler.manager.on_running(request.request_id)
