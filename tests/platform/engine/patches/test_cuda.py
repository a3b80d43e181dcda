"""connector/test_copiers.py runs `register_host_memory` through vLLM's own code."""

import inspect
from unittest.mock import create_autospec

import pytest


@pytest.fixture
def cuda(portable_cpu):
    from kvgrid.engine.patches import cuda

    return cuda


def test_a_batch_of_copies_fits_vllms_function(cuda, monkeypatch):
    from vllm import _custom_ops

    signature = inspect.signature(_custom_ops.swap_blocks_batch)
    calls = []
    monkeypatch.setattr(_custom_ops, "swap_blocks_batch", lambda *args, **kw: calls.append(signature.bind(*args, **kw)))
    cuda.copy_batch("from", "to", "sizes", any_source_order=True)
    expected = {"src_ptrs": "from", "dst_ptrs": "to", "sizes": "sizes", "is_src_access_order_any": True}
    assert [call.arguments for call in calls] == [expected]


def test_a_device_error_is_cleared_by_vllms_function(cuda, monkeypatch):
    from vllm.v1.kv_offload.cpu import gpu_worker

    clear = create_autospec(gpu_worker._clear_pending_device_error)
    monkeypatch.setattr(gpu_worker, "_clear_pending_device_error", clear)
    cuda.clear_device_error()
    clear.assert_called_once()
