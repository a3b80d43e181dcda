"""An executor for vLLM's engine core whose ranks all live in this process, and keep their KV pages in host memory."""

import copy
import mmap
from collections.abc import Sequence

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata, KVConnectorRole
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig
from vllm.v1.worker.gpu import attn_utils, model_runner  # noqa: F401  # the connector looks for a known model runner
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from kvgrid.engine.patches.without_gpu import kernel_block_sizes, pretend_ranks
from kvgrid.engine.without_gpu.meta_model import build_stage

_MAP_NORESERVE = 0x4000


class MetaWorker(WorkerBase):
    """One rank. It has real KV pages and a real connector, and cannot compute.

    The ranks of a pipeline stage share one built model, since their layers have the same shapes.
    """

    kv_cache_config: KVCacheConfig
    kv_caches: dict[str, torch.Tensor]
    """By layer, the view of the pages that its attention would get."""
    memory: mmap.mmap
    """All pages. Only those that are touched take memory."""

    def __init__(self, stage_config: VllmConfig, rank: int) -> None:
        config = copy.copy(stage_config)
        config.parallel_config = copy.copy(stage_config.parallel_config)
        super().__init__(config, local_rank=rank, rank=rank, distributed_init_method="")
        self.stage, self.rank_in_stage = divmod(rank, config.parallel_config.tensor_parallel_size)

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        layers: dict[str, KVCacheLayerConfig] = attn_utils.get_kv_cache_layer_configs(self.vllm_config)
        return layers

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_configs: list[KVCacheConfig]) -> None:
        config = self.vllm_config
        self.kv_cache_config = kv_cache_configs[self.rank]
        self.cache_config.num_gpu_blocks = self.kv_cache_config.num_blocks
        self.cache_config.hash_block_size = self.kv_cache_config.hash_block_size
        self.cache_config.cache_hit_alignment_tokens = self.kv_cache_config.cache_hit_alignment_tokens
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, self.kv_cache_config)

        runner_config = copy.deepcopy(self.kv_cache_config)  # vLLM adds the layers that read another layer's KV to it
        block_sizes = kernel_block_sizes(config, runner_config)
        layout = self.cache_config.get_resolved_kv_cache_layout()
        self.kv_caches = allocate_kv_cache(runner_config, torch.device("cpu"), layout, block_sizes, self._allocate)
        for layer, source in attn_utils.get_shared_kv_cache_layers(config).items():
            self.kv_caches[layer] = self.kv_caches[source]
        self.connector.register_kv_caches(self.kv_caches)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def notify_kv_cache_ready(self) -> None:
        pass

    def get_kv_connector_handshake_metadata(self) -> dict[tuple[int, int], KVConnectorHandshakeMetadata]:
        return {(self.stage, self.rank_in_stage): self.connector.get_handshake_metadata()}

    def shutdown(self) -> None:
        if hasattr(self, "connector"):
            self.connector.shutdown()

    def _allocate(self, size: int) -> torch.Tensor:
        self.memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        return torch.frombuffer(self.memory, dtype=torch.int8)


class MetaExecutor(Executor):
    """Answers what the engine core asks while it starts, by calling each `MetaWorker` in turn."""

    supports_pp = True
    workers: list[MetaWorker]

    def _init_executor(self) -> None:
        self.workers = []
        ranks = self.parallel_config.tensor_parallel_size
        for stage in range(self.parallel_config.pipeline_parallel_size):
            config = self.vllm_config
            if self.parallel_config.world_size > 1:  # vLLM's workers then have processes and configs of their own
                config = copy.deepcopy(config)
            config.parallel_config.rank = stage * ranks
            build_stage(config, stage)
            self.workers += [MetaWorker(config, stage * ranks + rank) for rank in range(ranks)]

    def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> list[object]:
        results = []
        for worker in self.workers:
            pretend_ranks(self.parallel_config, worker.stage)
            with set_current_vllm_config(worker.vllm_config):
                results.append(getattr(worker, method)(*args, **(kwargs or {})))
        return results

    def determine_available_memory(self) -> list[int]:
        """Unless the flags give a number of blocks, there is room for one request of the greatest length."""
        if self.cache_config.num_gpu_blocks_override is None:
            groups = get_global_kv_cache_groups(self.vllm_config, self.get_kv_cache_layer_configs())
            blocks = sum(group.max_allocated_blocks_per_request(self.vllm_config) for group in groups)
            self.cache_config.num_gpu_blocks_override = blocks + 1  # vLLM keeps a null block
        return [0] * len(self.workers)

    def check_health(self) -> None:
        pass
