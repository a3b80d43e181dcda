"""The platform: eager float32 execution, with no compiled extension."""

import os
from typing import TYPE_CHECKING

import torch
from vllm.platforms.cpu import CpuPlatform

from kvgrid.engine.portable_cpu.defaults import install_defaults
from kvgrid.engine.portable_cpu.interpreter import is_interpreting, set_interpreting
from kvgrid.engine.portable_cpu.paced_config import WORKER_CLASS, check_paced_config
from kvgrid.paced.pace import read_pace

# Resolving vllm.config needs the platform, so this module cannot import it while it loads.
if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

_PLAIN_KV_DTYPES = (None, "auto", "bfloat16", "float16")
_FP8_KV_DTYPES = ("fp8", "fp8_e4m3", "fp8_e5m2")


class PortablePlatform(CpuPlatform):
    """Tells vLLM how to run on a CPU without its compiled extension. `detect_platform` names it in every process."""

    def __init__(self) -> None:
        super().__init__()
        # vLLM turns its Triton kernels on if it sees a GPU, and also if this variable is empty, as Ray can leave it.
        # They must be on for the interpreter, and off otherwise.
        os.environ["CUDA_VISIBLE_DEVICES"] = "" if is_interpreting() else "-1"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        """What `--dtype auto` may pick. Many CPUs only emulate the 16-bit types, slowly."""
        return [torch.float32]

    @classmethod
    def import_kernels(cls) -> None:
        """The CUDA wheel has no CPU extension to import; the worker installs stand-ins."""

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """The parent makes tiles smaller for a compiler's sake. The interpreter is faster with large ones."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return not is_interpreting()

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: "AttentionBackendEnum | None",
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        if attn_selector_config.use_sparse:
            raise NotImplementedError("The portable CPU platform has no sparse attention")
        if attn_selector_config.use_mm_prefix:
            raise NotImplementedError(
                "The portable CPU platform has no bidirectional attention over images: pass --language-model-only"
            )
        if attn_selector_config.use_non_causal:
            raise NotImplementedError("The portable CPU platform has only causal attention")
        if attn_selector_config.use_per_head_quant_scales:
            raise NotImplementedError("The portable CPU platform has no FP8 KV cache with a scale for each head")
        kv_dtypes = _PLAIN_KV_DTYPES if attn_selector_config.use_mla else _PLAIN_KV_DTYPES + _FP8_KV_DTYPES
        if (kv_dtype := attn_selector_config.kv_cache_dtype) not in kv_dtypes:
            raise NotImplementedError(
                f"The portable CPU platform has no {kv_dtype} KV cache for this model: pass --kv-cache-dtype auto"
            )
        if attn_selector_config.use_mla:
            return "vllm.v1.attention.backends.mla.cpu_mla.CPUMLABackend"
        return f"{__package__}.attention.PagedBackend"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return f"{__package__}.communicator.GlooCommunicator"

    @classmethod
    def pre_register_and_update(cls, parser: object = None) -> None:
        install_defaults()

    @classmethod
    def check_and_update_config(cls, config: "VllmConfig") -> None:
        """Replaces the parent's checks, which demand Triton on x86 and add a worker process to every engine."""
        from vllm.config import CompilationMode

        worker_class = f"{__package__}.worker.PortableWorker"
        if config.model_config is not None and read_pace(config.model_config.model):
            check_paced_config(config)
            worker_class = WORKER_CLASS
        set_interpreting(config.speculative_config is not None)
        if config.parallel_config.worker_cls == "auto":
            config.parallel_config.worker_cls = worker_class
        config.compilation_config.mode = CompilationMode.NONE
        config.compilation_config.cudagraph_capture_sizes = []
        config.compilation_config.custom_ops = ["none"]
        config.kernel_config.enable_jit_warmup = False
        if gibibytes := os.environ.get("VLLM_CPU_KVCACHE_SPACE"):
            config.cache_config.kv_cache_memory_bytes = int(gibibytes) << 30
        # Engines that share a machine would all bind to the same cores.
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
