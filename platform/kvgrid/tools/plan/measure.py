"""Measures the two ways to get a prefix: reading it from a drive, and computing it."""

import asyncio
import mmap
import os
import secrets
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from statistics import median
from typing import NamedTuple

import numpy as np

from kvgrid.tools.bench.client import Client, Target
from kvgrid.tools.bench.generators import unique_requests
from kvgrid.tools.bench.prompts import Prompts
from kvgrid.tools.bench.study import Study
from kvgrid_cache.disk.format import payload_checksum
from kvgrid_cache.disk.slot_file import SlotFile
from kvgrid_cache.types.chunk import PAGE_BYTES, page_aligned
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.rates import PrefillCost

_READERS, _WRITERS = 6, 2
"""How a shard's default threads divide when stores keep coming."""
_SHORTEST_PROMPT, _TRIES, _LONG_PREFILL_S, _STALL_S = 64, 3, 10.0, 600.0
_NO_ATTENTION_COST = 1 << 40


class DriveSpeed(NamedTuple):
    chunk_bytes: int
    reads: int
    p50_read_s: float
    p99_read_s: float
    read_bytes_per_s: float
    write_bytes_per_s: float
    direct_io: bool


def measure_drive(directory: Path, chunk_bytes: int, duration_s: float = 8.0, file_bytes: int = 2 << 30) -> DriveSpeed:
    """Random reads of whole chunks, with checksums, while others are written. It uses a file of its own."""
    size = page_aligned(chunk_bytes)
    slots = max(_READERS + _WRITERS, file_bytes // (size + PAGE_BYTES))
    offsets = [PAGE_BYTES + slot * (size + PAGE_BYTES) for slot in range(slots)]

    def keep_going(file: SlotFile, writes: bool, end: float) -> list[float]:
        buffer, rng = memoryview(mmap.mmap(-1, size)), Random()
        buffer[:] = content
        times: list[float] = []
        while (began := time.perf_counter()) < end or not times:
            if writes:
                file.write(rng.choice(offsets), b"", buffer)
            else:
                file.read_payload(rng.choice(offsets), buffer)
            payload_checksum(buffer)
            times.append(time.perf_counter() - began)
        return times

    content = memoryview(mmap.mmap(-1, size))
    content[:] = os.urandom(size)  # some drives compress
    try:
        with tempfile.TemporaryDirectory(prefix="kvgrid-plan-", dir=directory) as folder:
            file = SlotFile(Path(folder), offsets[-1] + PAGE_BYTES + size)
            try:
                file.reserve(0, offsets[-1] + PAGE_BYTES + size)
                with ThreadPoolExecutor(_READERS + _WRITERS) as threads:
                    list(threads.map(lambda offset: file.write(offset, b"", content), offsets))
                    file.sync()
                    began, roles = time.perf_counter(), [False] * _READERS + [True] * _WRITERS
                    times = list(threads.map(lambda writes: keep_going(file, writes, began + duration_s), roles))
                    took_s = time.perf_counter() - began
            finally:
                file.close()
    except OSError as error:
        raise SetupError(f"Cannot measure {directory}: {error.strerror}.") from None
    reads, writes = np.concatenate(times[:_READERS]), sum(map(len, times[_READERS:]))
    p50, p99 = np.percentile(reads, [50, 99]).tolist()
    return DriveSpeed(
        chunk_bytes, len(reads), p50, p99, len(reads) * size / took_s, writes * size / took_s, file.direct
    )


def measure_prefill(url: str, api_key: str | None, longest: int) -> dict[int, float]:
    """The time to the first token of new prompts, doubling in length until `longest`, or until they take long."""

    async def measure() -> dict[int, float]:
        async with Client.open(Target("server", [url], 0, api_key), _STALL_S) as client:
            model = await client.model(None)
            prompts = Prompts(Study(workload="unique"), model.name, secrets.randbits(64))
            limit, rng = min(max(longest, 8 * _SHORTEST_PROMPT), (model.context_tokens or 1 << 30) - 1), Random()

            async def first_token_s(tokens: int) -> float:
                answer = await client.send(prompts.path, prompts.make(next(unique_requests(rng, tokens, 1)))[0])
                if answer.error or answer.ttft_s is None:
                    raise SetupError(f"{url} failed a prompt of {tokens:,} tokens: {answer.error}")
                return answer.ttft_s

            tokens, times = min(_SHORTEST_PROMPT, limit), {}
            await first_token_s(tokens)
            while tokens not in times:
                times[tokens] = median([await first_token_s(tokens) for _ in range(_TRIES)])
                if times[tokens] < _LONG_PREFILL_S or len(times) < 3:
                    tokens = min(2 * tokens, limit)
            return times

    return asyncio.run(measure())


def fit_prefill(times: dict[int, float]) -> PrefillCost:
    """Least squares on the relative error. The constant is left out, since a restored prompt pays it too."""
    tokens, seconds = np.array(list(times), float), np.array(list(times.values()))
    for degree in range(min(2, len(times) - 1), 0, -1):
        _, linear, *square = np.polynomial.polynomial.polyfit(tokens, seconds, degree, w=1 / seconds).tolist()
        if linear > 0 and min(square, default=1) > 0:
            return PrefillCost(linear, max(1, round(linear / (2 * square[0]))) if square else _NO_ATTENTION_COST)
    return PrefillCost(float(seconds[-1] / tokens[-1]), _NO_ATTENTION_COST)
