from types import SimpleNamespace

import pytest

from kvgrid.engine.connector.options import SlotLayout


async def test_expandable_segments_stay_on_and_the_kv_cache_gets_its_own_allocator(engine_config, monkeypatch):
    from vllm.platforms import current_platform

    monkeypatch.setattr(current_platform, "is_cumem_allocator_available", lambda: True, raising=False)
    assert not (await engine_config()).model_config.enable_cumem_allocator
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:512,expandable_segments:True")
    assert (await engine_config()).model_config.enable_cumem_allocator
    with pytest.raises(ValueError, match="incompatible with PYTORCH_CUDA_ALLOC_CONF"):
        await engine_config(enable_cumem_allocator=False)


def test_the_engines_own_cache_is_counted_over_all_ranks(portable_cpu):
    from kvgrid.engine.launcher import RunningEngine

    slot = SlotLayout(block_tokens=16, blocks_per_chunk=16, block_bytes=1000, ranks=2)
    llm = SimpleNamespace(vllm_config=SimpleNamespace(cache_config=SimpleNamespace(num_gpu_blocks=300)))
    assert RunningEngine(llm, None, slot, None, None).hbm_bytes == 300 * 1000 * 2
    assert RunningEngine(llm, None, None, "a reason", None).hbm_bytes is None
