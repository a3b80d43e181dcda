"""The OffloadingSpec that vLLM loads by name, and the connector that adds what a spec is not told."""

from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.kv_offload.base import OffloadingSpec

from kvgrid.engine.connector.control import Control
from kvgrid.engine.connector.manager import ArenaManager
from kvgrid.engine.connector.options import ConnectorOptions, SlotLayout
from kvgrid.engine.connector.worker import ArenaWorker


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
        return ArenaManager(self._options, self.layout)

    def get_worker(self, kv_caches: Any) -> ArenaWorker:
        return ArenaWorker(self._options, self.layout, self.config.parallel.rank, kv_caches)


@dataclass
class _PageFormat(KVConnectorHandshakeMetadata):
    """How a worker arranges the bytes within a page, which only the worker knows."""

    description: list[str]
    slot: SlotLayout


class ArenaConnector(OffloadingConnector):
    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        super().register_kv_caches(kv_caches)
        backends = {backend.get_name() for backend in get_current_attn_backends(self._vllm_config)}
        pages = {f"{tuple(pages.shape[1:])} {pages.stride()[1:]} {pages.dtype}" for pages in kv_caches.values()}
        self._page_format = _PageFormat(sorted(backends | pages), self.connector_worker.spec.layout)

    def get_handshake_metadata(self) -> _PageFormat:
        return self._page_format

    def set_xfer_handshake_metadata(self, metadata: dict[int, _PageFormat]) -> None:
        config, manager = self._vllm_config, self.scheduler.manager
        groups = self._kv_cache_config.kv_cache_groups
        specs = [spec for group in groups for spec in group.kv_cache_specs.values()]
        plain = [group.manager_cls for group in groups] == [FullAttentionManager] and all(
            type(spec) is AttentionSpec for spec in specs
        )
        agreed = all(page_format.slot == manager.layout for page_format in metadata.values())
        kv_dtype = config.cache_config.cache_dtype
        layout = {
            "slot": list(manager.layout),
            "plain_attention": plain and agreed and config.speculative_config is None,
            "kv_dtype": str(config.model_config.dtype if kv_dtype == "auto" else kv_dtype).removeprefix("torch."),
            "order": str(config.cache_config.kv_cache_layout),
            "pages": metadata[0].description,
        }
        Control(manager, layout).install()

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        self.scheduler.manager.hbm.watch(gpu_block_pool)

    def on_new_request(self, request: Any) -> None:
        self.scheduler.manager.admit(request)
        super().on_new_request(request)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        if not num_external_tokens:
            self.scheduler.manager.on_running(request.request_id)
