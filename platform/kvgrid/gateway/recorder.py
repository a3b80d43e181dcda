"""Writes one model's traffic through one gateway as a trace: ids and lengths, no text."""

import asyncio
import hashlib
import logging
import os
import re
import secrets
import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path

import aiofiles
import aiofiles.os
import msgspec

from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.recording import RECORDING_FORMAT, RecordingHeader, Row
from kvgrid.messages import Head
from kvgrid_cache.types.errors import SetupError
from kvgrid_router.cost import Prompt

_SAVE_INTERVAL_S = 1.0
_LONGEST_WAIT_S = 600.0
"""Rows are written in order of arrival, so a long answer holds back later rows, but only for so long."""
_MAX_WAITING = 20_000
_OUTPUT_TOKENS = re.compile(rb'"(?:completion|output)_tokens":(\d+)')
logger = logging.getLogger("ray.serve")


@dataclass(slots=True)
class _Pending:
    row: Row
    block_tokens: int
    ended: bool = False
    refused: bool = False


def make_record_directory(directory: Path) -> None:
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"Cannot record to {directory}: {error.strerror}.") from None
    if not os.access(directory, os.W_OK):
        raise SetupError(f"Cannot record to {directory}: it is not writable.")


class Recorder:
    """A failing or slow disk costs rows, and never delays a request."""

    def __init__(self, directory: Path, model: str) -> None:
        make_record_directory(directory)
        self._directory, self._model = directory, model
        self._waiting: deque[_Pending] = deque()
        self._file: Path | None = None
        self._failing = False
        self._saving = asyncio.Lock()

    async def watch(
        self, prompt: Prompt, parts: AsyncGenerator[Head | bytes, None]
    ) -> AsyncGenerator[Head | bytes, None]:
        """Passes an answer on. With no usage in a stream, its events stand for its tokens."""
        ids = [int.from_bytes(key[:7]) >> 3 for key in prompt.keys]  # 53 bits, which any JSON reader keeps exact
        session = prompt.session and hashlib.sha256(prompt.session.encode()).hexdigest()[:16]
        pending = _Pending(Row(time.time_ns() // 10**6, prompt.tokens, 0, ids, session), prompt.chunk_tokens)
        if len(self._waiting) < _MAX_WAITING:
            self._waiting.append(pending)
        stated = events = 0
        try:
            async with aclosing(parts):
                async for part in parts:
                    if isinstance(part, Head):
                        pending.refused = part.status != 200
                    else:
                        events += part.count(b"data: {")
                        if b'"usage":{' in part:
                            stated = max([stated, *map(int, _OUTPUT_TOKENS.findall(part))])
                        pending.row.output_length = stated or events
                    yield part
        except Refusal:
            pending.refused = True
            raise
        finally:
            pending.ended = True

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_SAVE_INTERVAL_S)
            await self.save()

    async def save(self, everything: bool = False) -> None:
        async with self._saving:
            await self._save(everything)

    async def _save(self, everything: bool) -> None:
        overdue_ms, due = (time.time() - _LONGEST_WAIT_S) * 1000, []
        while self._waiting and (everything or self._waiting[0].ended or self._waiting[0].row.timestamp < overdue_ms):
            if not (pending := self._waiting.popleft()).refused:
                due.append(pending)
        if not due:
            return
        entries: list[RecordingHeader | Row] = [pending.row for pending in due]
        day = time.strftime("%Y-%m-%d", time.gmtime())
        if self._file is None or not self._file.name.startswith(day) or not await aiofiles.os.path.exists(self._file):
            self._file = self._directory / f"{day}-{secrets.token_hex(4)}.jsonl"
            entries.insert(0, RecordingHeader(RECORDING_FORMAT, due[0].block_tokens, self._model))
        try:
            async with aiofiles.open(self._file, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                await file.write(msgspec.json.Encoder().encode_lines(entries))
            self._failing = False
        except OSError as error:
            if not self._failing:
                logger.warning("Dropping recorded requests: %s", error)
            self._file, self._failing = None, True  # a torn row must stay its file's last
