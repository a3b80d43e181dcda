"""Makes PyTorch and vLLM believe that this process has H100s. Importing this module imports neither."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

from kvgrid.engine.environment import prepare_process
from kvgrid.engine.without_gpu.driver_stub import load_driver_stub

_GPUS = 1024
"""More than any engine asks for."""
_H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=132,
    is_integrated=False,
    shared_memory_per_block_optin=232448,
    L2_cache_size=50 << 20,
)


class _Idle:
    """Stands for a CUDA stream or event. Every method does nothing."""

    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    def __getattr__(self, name: str) -> object:
        return lambda *arguments, **options: None


def pretend(scratch: Path) -> None:
    """Call it once, before anything imports vLLM. It cannot be undone.

    vLLM's caches go to the folder `scratch`, since a real engine must not read what vLLM learns here.
    """
    if "vllm" in sys.modules:
        raise RuntimeError("vLLM is already imported, and has chosen its platform")
    prepare_process(on_gpu=True, threads=1)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a real GPU stays untouched
    os.environ["VLLM_CACHE_ROOT"] = str(scratch / "vllm")
    os.environ["FLASHINFER_WORKSPACE_BASE"] = str(scratch)
    os.environ["TRITON_CACHE_DIR"] = str(scratch / "triton")
    os.environ.pop("VLLM_TARGET_DEVICE", None)
    sys.modules["nixl_ep"] = None  # type: ignore[assignment]  # importing it needs a real driver

    import torch

    torch.cuda.is_available()  # CUDA's runtime looks for a driver only once, and must not find the stub
    load_driver_stub()
    torch.cuda.get_device_capability = lambda device=None: (_H100.major, _H100.minor)
    torch.cuda.get_device_properties = lambda device=None: _H100
    torch.cuda.get_device_name = lambda device=None: _H100.name
    torch.cuda.current_device = lambda: 0
    torch.accelerator.current_device_index = lambda: 0

    from kvgrid.engine.patches.without_gpu import choose_cuda_platform, inspect_models_in_process, pretend_one_node

    choose_cuda_platform(_GPUS, _H100.multi_processor_count)
    pretend_one_node()
    inspect_models_in_process()


def idle_streams() -> None:
    """Lets layers make streams and events. Call it after vLLM's imports, whose annotations need the real classes."""
    import torch

    torch.cuda.Stream = _Idle
    torch.cuda.Event = _Idle
    torch.Event = _Idle
