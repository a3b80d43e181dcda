"""Lets vLLM build a model for CUDA with no GPU and no other ranks. No serving process calls these.

Each function imports what it needs when it is called, since the platform must be chosen before most of vLLM loads.
"""

from typing import TYPE_CHECKING
from unittest.mock import MagicMock, patch

if TYPE_CHECKING:
    from vllm.config import ParallelConfig, VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig


def choose_cuda_platform(gpus: int, multiprocessors: int) -> None:
    """vLLM would ask NVML whether there is a GPU. The platform chosen here asks PyTorch instead, which can be told."""
    from vllm import platforms

    platforms.builtin_platform_plugins["cuda"] = lambda: "vllm.platforms.cuda.NonNvmlCudaPlatform"
    _replace(platforms, "_current_platform", None)
    platform = type(platforms.current_platform)
    _replace(platform, "device_count", classmethod(lambda cls: gpus))
    _replace(platform, "num_compute_units", classmethod(lambda cls, device_id=0: multiprocessors))


def inspect_models_in_process() -> None:
    """vLLM inspects a model's class in a new process, which would find no GPU and see another class."""
    from vllm.model_executor.models import registry

    _replace(registry, "_run_in_subprocess", lambda function: function())


def pretend_one_node() -> None:
    """vLLM asks the other ranks where they are. Call this early, since other modules import that function by name."""
    from vllm.distributed import parallel_state

    _replace(parallel_state, "in_the_same_node_as", lambda group, source_rank=0: [True] * group.size())


def pretend_ranks(parallel: "ParallelConfig", stage: int) -> None:
    """Makes this process the first rank of a pipeline stage. vLLM's real process groups would wait for the others."""
    from vllm.distributed import parallel_state

    ranks = parallel.tensor_parallel_size
    groups = {
        "_WORLD": _group(parallel.world_size, stage * ranks),
        "_TP": _group(ranks),
        "_ETP": _group(ranks),
        "_EP": _group(ranks),
        "_PP": _group(parallel.pipeline_parallel_size, stage),
        "_PP_SINGLE_STAGE": _group(1),
        "_DP": _group(1),
        "_DCP": _group(1),
        "_PCP": _group(1),
    }
    for name, group in groups.items():
        _replace(parallel_state, name, group)


def kernel_block_sizes(config: "VllmConfig", kv_cache_config: "KVCacheConfig") -> list[int]:
    """Each KV group's block size in the kernels. vLLM finds it in a function that goes on to prepare the kernels."""
    import torch
    from vllm.v1.worker.gpu import attn_utils

    with (
        patch.object(attn_utils.AttentionGroup, "create_metadata_builders"),
        patch.object(attn_utils, "get_attn_cg_support"),
    ):
        sizes: list[int] = attn_utils.init_attn_backend(kv_cache_config, config, torch.device("meta"))[-1]
    return sizes


def _group(size: int, rank: int = 0) -> MagicMock:
    group = MagicMock(
        world_size=size,
        ranks=list(range(size)),
        rank=rank,
        rank_in_group=rank,
        local_rank=rank,
        is_first_rank=rank == 0,
        is_last_rank=rank == size - 1,
        device_communicator=None,
    )
    for process_group in (group.device_group, group.cpu_group):
        process_group.size.return_value = size
        process_group.rank.return_value = rank
    return group


def _replace(owner: object, name: str, value: object) -> None:
    """Raises AttributeError if vLLM no longer has the name."""
    getattr(owner, name)
    setattr(owner, name, value)
