"""The worker: vLLM's CPU worker, with PyTorch functions standing in for its missing kernels."""

from typing import Any

import psutil
import torch
from vllm import _cpu_ops
from vllm.utils.cpu_resource_utils import get_visible_memory_node
from vllm.v1.core import kv_cache_planning
from vllm.v1.worker import cpu_worker
from vllm.v1.worker.gpu.sample import logprob

from kvgrid.engine.portable_cpu import batch_kernels, experts, gated_delta, linear, model_kernels, sampling_kernels

DEFAULT_KV_CACHE_BYTES = 1 << 30
_AUTO_LENGTH = -1
"""How vLLM holds `--max-model-len auto`."""


class PortableWorker(cpu_worker.CPUWorker):
    """Runs a model on any CPU. vLLM makes one for each rank, by the name that the platform gives."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _install_kernels()
        # vLLM's sampler and some layers use torch.compile, which would need a C++ compiler in mid-request.
        torch.compiler.set_stance("force_eager")
        # vLLM wants a NUMA node for each data-parallel rank. Here they share all nodes.
        cpu_worker.get_worker_memory_nodes = lambda assigned_nodes: get_visible_memory_node()
        super().__init__(*args, **kwargs)
        if self.speculative_config is not None:
            self._check_speculation()

    def determine_available_memory(self) -> int:
        """Bytes for the KV cache. Left alone, vLLM takes 92% of the machine's memory and a second engine cannot fit."""
        cache = self.cache_config
        if cache.kv_cache_memory_bytes is not None or cache.gpu_memory_utilization is not None:
            return int(super().determine_available_memory())
        # A block count overrides this answer, and `--max-model-len auto` fits the length to it.
        if cache.num_gpu_blocks_override is not None or self.model_config.original_max_model_len == _AUTO_LENGTH:
            return DEFAULT_KV_CACHE_BYTES

        size = max(DEFAULT_KV_CACHE_BYTES, self._bytes_for_longest_sequence())
        if size > psutil.virtual_memory().available:
            raise ValueError(
                f"The KV cache needs {size / 2**30:.1f} GiB, more memory than is free: "
                f"lower --max-model-len from {self.model_config.max_model_len} or set --kv-cache-memory-bytes"
            )
        return size

    def _check_speculation(self) -> None:
        """The stand-ins for these layers' kernels take one new token a sequence, and cannot undo a rejected one."""
        for model in (self.model_config, self.speculative_config.draft_model_config):
            if model is not None and (model.is_hybrid or model.is_attention_free or model.use_mla):
                raise NotImplementedError(
                    "The portable CPU platform has no speculative decoding with recurrent layers or latent attention"
                )

    def _bytes_for_longest_sequence(self) -> int:
        """Asks the planner that will check the answer, since it pads the layer groups of hybrid models."""
        config = self.vllm_config
        builder = kv_cache_planning.get_kv_cache_config_builder(config)
        groups = kv_cache_planning.get_global_kv_cache_groups(config, [self.get_kv_cache_layer_configs()])
        null_block_bytes = kv_cache_planning._pool_bytes_per_block_from_builder(builder, config, groups)
        sequence_bytes = kv_cache_planning._max_memory_usage_bytes_from_groups(builder, config, groups)
        return int(null_block_bytes + sequence_bytes)


def _install_kernels() -> None:
    # Model layers must be imported after cpu_worker, which replaces the CUDA streams and events they refer to.
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    for module in (batch_kernels, experts, model_kernels, sampling_kernels):
        for name, kernel in module.KERNELS.items():
            setattr(torch.ops._C, name, kernel)
    CPUUnquantizedExperts.apply = experts.with_local_numbers(CPUUnquantizedExperts.apply)
    logprob.compute_token_logprobs = sampling_kernels.token_logprobs
    _cpu_ops._supports_onednn = True
    _cpu_ops.create_onednn_mm = linear.prepare
    _cpu_ops.onednn_mm = linear.apply
    torch.ops._C.init_cpu_memory_env = lambda numa_nodes: None
    torch.ops._C.gelu_quick = None  # CLIP looks this up but takes its PyTorch path.
    gdn_attention.cpu_gdn_attention_core = gated_delta.gated_delta_core
    # Saving state in mid-prefill needs Triton; without it the scheduler splits the prefill there.
    MambaMixer2.get_cache_checkpoint_alignment = lambda layer: None
