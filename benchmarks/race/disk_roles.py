"""The readers that kvgrid races from disk. Each runs in a worker, uses O_DIRECT, and verifies no checksum."""

import importlib
import itertools
import os
import select
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.race.worker import Ready, Setup

_RAW_THREADS = 8
_VLLM_REQUESTS = (1, 8)


def raw_disk(setup: Setup) -> Ready:
    prefix = setup.prefix
    target = prefix.target()
    path = Path(setup.directory, "prefix")
    path.write_bytes(prefix.source().memory)
    fd = os.open(path, os.O_RDONLY | os.O_DIRECT)
    os.fsync(fd)
    threads = ThreadPoolExecutor(_RAW_THREADS)

    def read(depth: int) -> None:
        os.preadv(fd, [target.chunks[depth]], depth * prefix.chunk_bytes)

    def fetch() -> None:
        list(threads.map(read, range(prefix.count)))

    return Ready({f"{_RAW_THREADS} threads": fetch})


def lmcache_disk(setup: Setup) -> Ready:
    """Drives LMCache's native file adapter alone."""
    api = importlib.import_module("lmcache.v1.distributed.api")
    fs = importlib.import_module("lmcache.v1.distributed.l2_adapters.fs_native_l2_adapter")
    config = fs.FSNativeL2AdapterConfig(str(Path(setup.directory, "chunks")), use_odirect=True)
    adapter = fs._create_fs_native_l2_adapter(config)
    keys = [api.ObjectKey(key, "model", 0) for key in setup.prefix.keys]
    sources = [SimpleNamespace(byte_array=chunk) for chunk in setup.prefix.source().chunks]
    targets = [SimpleNamespace(byte_array=chunk) for chunk in setup.prefix.target().chunks]
    adapter.submit_store_task(keys, sources)
    while not adapter.pop_completed_store_tasks():
        time.sleep(0.01)
    _sync(setup)

    def fetch() -> None:
        task = adapter.submit_load_task(keys, targets)
        event = adapter.get_load_event_fd()
        while adapter.query_load_result(task) is None:
            select.select([event], [], [], 1)
            with suppress(BlockingIOError):
                os.eventfd_read(event)

    return Ready({"fs_native": fetch})


def vllm_disk(setup: Setup) -> Ready:
    """Drives the manager of vLLM's `fs` tier alone, with the prefix as one request and as several."""
    from vllm.v1.kv_offload.base import ReqContext, make_offload_key
    from vllm.v1.kv_offload.tiering.base import TransferJob
    from vllm.v1.kv_offload.tiering.fs import io, manager

    prefix = setup.prefix
    target = prefix.target()
    rows = target.memory.cast("B", (prefix.count, prefix.chunk_bytes))
    tier = manager.FileSystemTierManager(_vllm_spec(), rows, "fs", str(Path(setup.directory, "chunks")))
    if not (tier._use_o_direct and io._HAS_FSIO_C):
        raise RuntimeError("vLLM's fs tier lacks O_DIRECT or its C extension here, so the race would be unfair")
    keys = [make_offload_key(key, 0) for key in prefix.keys]
    numbers = itertools.count()

    def move(submit: Callable[[Any], None], is_load: bool, requests: int) -> None:
        for depths in np.array_split(np.arange(prefix.count), min(requests, prefix.count)):
            submit(TransferJob(next(numbers), [keys[depth] for depth in depths], depths, is_load, ReqContext("race")))
        tier.drain_jobs()
        if not all(job.success for job in tier.get_finished_jobs()):
            raise RuntimeError("a job of vLLM's fs tier failed")

    target.memory[:] = prefix.source().memory  # the tier stores from and loads into the same memory
    move(tier.submit_store, is_load=False, requests=1)
    _sync(setup)
    return Ready({f"{count} request(s)": partial(move, tier.submit_load, True, count) for count in _VLLM_REQUESTS})


def _vllm_spec() -> SimpleNamespace:
    """The members of an `OffloadingSpec` from which the tier names its files."""
    parallel = SimpleNamespace(tp_size=1, pp_size=1, pcp_size=1, dcp_size=1, rank=0, is_parallelism_agnostic=True)
    config = SimpleNamespace(
        groups=[],
        parallel=parallel,
        canonical_layout=False,
        replicated_layout=False,
        model=SimpleNamespace(name="model", dtype="bfloat16"),
        cache=SimpleNamespace(tokens_per_hash=16),
    )
    return SimpleNamespace(config=config, blocks_per_chunk=16)


def _sync(setup: Setup) -> None:
    """Finishes the writes, so that they do not run during the race."""
    for path in Path(setup.directory).rglob("*"):
        with suppress(IsADirectoryError), path.open("rb") as file:
            os.fsync(file.fileno())
