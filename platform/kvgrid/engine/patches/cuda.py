"""The private CUDA helpers of vLLM's own DRAM tier, which kvgrid uses on the arena.

Each function imports what it needs when it is called, since an engine on a CPU loads this module too.
"""

from collections.abc import Callable
from types import SimpleNamespace

from torch import Tensor

from kvgrid_cache.types.chunk import PAGE_BYTES


def register_host_memory(
    address: int, size: int, *, piece_bytes: int, pace: float, should_stop: Callable[[], bool]
) -> list[int]:
    """Registers memory with the current device, piece by piece, and returns the pieces' addresses.

    If a piece fails or `should_stop` turns true, no piece stays registered. After each piece it pauses for `pace` times
    as long as the piece took.
    """
    from vllm.platforms import current_platform
    from vllm.v1.kv_offload.cpu.gpu_worker import _relax_stream_capture, pin_mmap_region

    # vLLM's function takes its own kind of region. This one has a row for each piece.
    region = SimpleNamespace(
        rank=0,  # it shows only in the log
        _base=SimpleNamespace(data_ptr=lambda: address),
        total_size_bytes=size,
        _row_stride=piece_bytes,
        cpu_page_size=piece_bytes,
        page_size=PAGE_BYTES,
        pinned_addresses=[],
        is_pinned=False,
    )
    if current_platform.is_cuda():
        _relax_stream_capture()  # or this thread's calls would break a CUDA graph that the engine is capturing
    pin_mmap_region(region, should_stop=should_stop, max_chunk_bytes=piece_bytes, pace=pace)
    addresses: list[int] = region.pinned_addresses
    return addresses


def copy_batch(sources: Tensor, targets: Tensor, sizes: Tensor, *, any_source_order: bool) -> None:
    """Queues many copies on the current stream with one call to the driver. Raises RuntimeError if that refuses."""
    from vllm._custom_ops import swap_blocks_batch

    swap_blocks_batch(sources, targets, sizes, is_src_access_order_any=any_source_order)


def clear_device_error() -> None:
    """Call it after a failed copy, or the model's next kernel would raise that copy's error."""
    from vllm.v1.kv_offload.cpu.gpu_worker import _clear_pending_device_error

    _clear_pending_device_error()
