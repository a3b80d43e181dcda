"""Copies to and from a GPU, run through vLLM's own code with the calls into CUDA replaced."""

import asyncio
import threading
from contextlib import closing, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from kvgrid.engine.connector.copy_plan import PIECE_BYTES
from kvgrid.engine.connector.options import ConnectorOptions, SlotPart
from kvgrid_cache.dram.arena import Arena

ARENA_BYTES = 2 * PIECE_BYTES + 8192


@pytest.fixture
def arena():
    with closing(Arena.create(ARENA_BYTES)) as arena:
        yield arena


@pytest.fixture
def cuda(portable_cpu, monkeypatch):
    """A copier, and a driver that notes its calls. `fail_at` is the number of the registration that fails."""
    import torch
    from vllm.platforms import current_platform
    from vllm.v1.kv_offload.cpu import gpu_worker, host_register

    from kvgrid.engine.connector.copiers import CudaCopier

    driver = SimpleNamespace(registered={}, relaxed=set(), pauses=0, fail_at=None)

    def register(address, size):
        assert threading.get_ident() in driver.relaxed, "this would break a graph capture"
        if len(driver.registered) == driver.fail_at:
            return False
        driver.registered[address] = size
        return True

    def sleep(_):
        driver.pauses += 1

    monkeypatch.setattr(torch.cuda, "Stream", lambda _: SimpleNamespace(synchronize=lambda: None))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(current_platform, "is_cuda", lambda: True, raising=False)
    monkeypatch.setattr(gpu_worker, "_relax_stream_capture", lambda: driver.relaxed.add(threading.get_ident()))
    monkeypatch.setattr(gpu_worker, "time", SimpleNamespace(monotonic=lambda: 0, sleep=sleep))
    monkeypatch.setattr(gpu_worker, "host_register", register)
    for module in (gpu_worker, host_register):
        monkeypatch.setattr(module, "host_unregister", driver.registered.pop)
    driver.copier = CudaCopier(0)
    return driver


def test_the_arena_is_registered_in_paced_pieces_and_released_whole(cuda, arena):
    cuda.copier.pin(arena)
    pieces = {address - arena.address: size for address, size in cuda.registered.items()}
    assert pieces == {0: PIECE_BYTES, PIECE_BYTES: PIECE_BYTES, 2 * PIECE_BYTES: 8192}
    assert cuda.pauses == 3
    cuda.copier.unpin(arena)
    assert not cuda.registered


def test_a_piece_that_fails_leaves_none_registered(cuda, arena):
    cuda.fail_at = 2
    cuda.copier.pin(arena)
    assert (cuda.pauses, cuda.registered) == (2, {})
    cuda.copier.unpin(arena)


def test_the_arena_of_a_shard_that_has_gone_is_not_registered(cuda):
    shards = Arena.create(ARENA_BYTES)
    with closing(Arena.attach(shards.ref, engine=1)) as attached:
        shards.close()
        cuda.copier.pin(attached)
    assert not cuda.registered


def test_the_worker_makes_no_copy_that_straddles_two_pieces(portable_cpu, arena, monkeypatch):
    from kvgrid.engine.connector import worker
    from kvgrid.engine.connector.copiers import CpuCopier

    page = 8192
    plans = []

    class NotingCopier(CpuCopier):
        def copy(self, plan, load):
            plans.append(plan)
            return super().copy(plan, load)

    group = SimpleNamespace(group_idx=0, dev_ptr_offset=0, n_data_refs=1, group_size=1, n_chunks=1, skip=0)
    monkeypatch.setattr(worker, "iter_pointer_groups", lambda *_: [group])
    caches = SimpleNamespace(
        group_data_refs=[[SimpleNamespace(page_size_bytes=page)]],
        tensors=[SimpleNamespace(tensor=SimpleNamespace(device=None))],
    )
    monkeypatch.setattr(worker.ShardLink, "run", lambda _: asyncio.sleep(0))
    options = ConnectorOptions("\0none", 1, 1.0, 16, 16, arena_wait_s=0)
    arena_worker = worker.ArenaWorker(options, 1, SlotPart(0, page), caches, NotingCopier())
    arena_worker._remap(arena.ref)
    kv = np.random.default_rng(0).integers(256, size=page, dtype=np.uint8)
    slot = SimpleNamespace(places=SimpleNamespace(arena=arena.ref.id, offsets=[PIECE_BYTES - 4096]))
    arena_worker.submit_store(1, SimpleNamespace(ptrs=np.array([kv.ctypes.data])), slot)
    arena_worker._remap(None)
    assert [plan.sizes.tolist() for plan in plans] == [[4096, 4096]]
    assert bytes(arena.view(PIECE_BYTES - 4096, page)) == kv.tobytes()
