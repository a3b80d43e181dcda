"""Measures the two ways to get a prefix: reading it from a drive, and computing it."""

import asyncio
import mmap
import os
import secrets
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from random import Random
from statistics import median

import numpy as np

from kvgrid.tools.bench.client import Client, Target
from kvgrid.tools.bench.generators import unique_requests
from kvgrid.tools.bench.prompts import Prompts
from kvgrid.tools.bench.study import Study
from kvgrid.tools.plan.document import DriveSpeed
from kvgrid_cache.disk.format import payload_checksum
from kvgrid_cache.disk.slot_file import SlotFile
from kvgrid_cache.types.chunk import PAGE_BYTES, page_aligned
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.rates import PrefillCost

_READERS = 6
_WRITERS = 2
"""A shard's default threads divide into so many readers and writers when stores keep coming."""

_SHORTEST_PROMPT = 64
_MIN_LONGEST_PROMPT = 8 * _SHORTEST_PROMPT
_UNLIMITED_CONTEXT = 1 << 30
_TRIES = 3
_MIN_LENGTHS = 3
"""A quadratic fit needs three lengths."""
_LONG_PREFILL_S = 10.0
_STALL_S = 600.0
_NO_ATTENTION_COST = 1 << 40
"""A `doubling_tokens` so large that prefill time is linear."""


def measure_drive(directory: Path, chunk_bytes: int, duration_s: float = 8.0, file_bytes: int = 2 << 30) -> DriveSpeed:
    """Reads whole chunks at random, with checksums, while others are written. It uses a temporary file."""
    slot_bytes = PAGE_BYTES + page_aligned(chunk_bytes)
    slots = max(_READERS + _WRITERS, file_bytes // slot_bytes)
    end = PAGE_BYTES + slots * slot_bytes
    offsets = range(PAGE_BYTES, end, slot_bytes)
    content = _aligned_buffer(page_aligned(chunk_bytes))
    content[:] = os.urandom(len(content))  # random, since some drives compress
    try:
        with (
            tempfile.TemporaryDirectory(prefix="kvgrid-plan-", dir=directory) as folder,
            closing(SlotFile(Path(folder), end)) as file,
            ThreadPoolExecutor(_READERS + _WRITERS) as threads,
        ):
            file.reserve(0, end)
            list(threads.map(lambda offset: file.write(offset, b"", content), offsets))
            file.sync()

            began = time.perf_counter()
            deadline = began + duration_s
            readers = [
                threads.submit(_time_io, file, offsets, content, deadline, writes=False) for _ in range(_READERS)
            ]
            writers = [threads.submit(_time_io, file, offsets, content, deadline, writes=True) for _ in range(_WRITERS)]
            times_by_reader = [reader.result() for reader in readers]
            write_count = sum(len(writer.result()) for writer in writers)
            took_s = time.perf_counter() - began
    except OSError as error:
        raise SetupError(f"Cannot measure {directory}: {error.strerror}.") from None
    read_times = np.concatenate(times_by_reader)
    return DriveSpeed(
        chunk_bytes=chunk_bytes,
        reads=len(read_times),
        p50_read_s=float(np.percentile(read_times, 50)),
        p99_read_s=float(np.percentile(read_times, 99)),
        read_bytes_per_s=len(read_times) * len(content) / took_s,
        write_bytes_per_s=write_count * len(content) / took_s,
        direct_io=file.direct,
    )


def _aligned_buffer(size: int) -> memoryview:
    """O_DIRECT needs memory that starts at a page boundary, as a mapping does."""
    return memoryview(mmap.mmap(-1, size))


def _time_io(file: SlotFile, offsets: range, content: memoryview, deadline: float, writes: bool) -> list[float]:
    """Reads or writes random slots until the deadline, and at least once. Returns the time that each took."""
    buffer = _aligned_buffer(len(content))
    buffer[:] = content
    rng = Random()
    times: list[float] = []
    while True:
        began = time.perf_counter()
        if times and began >= deadline:
            return times
        if writes:
            file.write(rng.choice(offsets), b"", buffer)
        else:
            file.read_payload(rng.choice(offsets), buffer)
        payload_checksum(buffer)
        times.append(time.perf_counter() - began)


def measure_prefill(url: str, api_key: str | None, longest_prompt: int) -> dict[int, float]:
    """Times new prompts that double in length, up to `longest_prompt` or until one takes 10 s.

    Returns the median time to first token by length.
    """
    target = Target("server", [url], gpus=0, api_key=api_key)
    return asyncio.run(_measure_prefill(target, longest_prompt))


async def _measure_prefill(target: Target, longest_prompt: int) -> dict[int, float]:
    async with Client.open(target, _STALL_S) as client:
        model = await client.model(None)
        prompts = Prompts(Study(workload="unique"), model.name, salt=secrets.randbits(64))
        rng = Random()

        async def time_to_first_token(tokens: int) -> float:
            request = next(unique_requests(rng, prompt_tokens=tokens, output_tokens=1))
            answer = await client.send(prompts.path, prompts.make(request).body)
            if answer.error or answer.ttft_s is None:
                raise SetupError(f"{target.urls[0]} failed a prompt of {tokens:,} tokens: {answer.error}")
            return answer.ttft_s

        context_tokens = model.context_tokens or _UNLIMITED_CONTEXT
        max_tokens = min(max(longest_prompt, _MIN_LONGEST_PROMPT), context_tokens - 1)
        tokens = min(_SHORTEST_PROMPT, max_tokens)
        await time_to_first_token(tokens)  # warms the server up
        times: dict[int, float] = {}
        while True:
            times[tokens] = median([await time_to_first_token(tokens) for _ in range(_TRIES)])
            takes_too_long = times[tokens] >= _LONG_PREFILL_S and len(times) >= _MIN_LENGTHS
            if tokens == max_tokens or takes_too_long:
                return times
            tokens = min(2 * tokens, max_tokens)


def fit_prefill(times: dict[int, float]) -> PrefillCost:
    """Fits a parabola, or else a line, by least squares on the relative error.

    The constant term is left out of the result, since a restored prompt pays it too.
    """
    tokens = np.array(list(times), float)
    seconds = np.array(list(times.values()))

    def coefficients(degree: int) -> list[float]:
        return [float(value) for value in np.polynomial.polynomial.polyfit(tokens, seconds, degree, w=1 / seconds)]

    if len(times) >= 3:
        _, linear, quadratic = coefficients(degree=2)
        if linear > 0 and quadratic > 0:
            return PrefillCost(linear, doubling_tokens=max(1, round(linear / (2 * quadratic))))
    if len(times) >= 2:
        _, linear = coefficients(degree=1)
        if linear > 0:
            return PrefillCost(linear, _NO_ATTENTION_COST)
    return PrefillCost(float(seconds[-1] / tokens[-1]), _NO_ATTENTION_COST)
