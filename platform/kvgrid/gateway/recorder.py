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
from http import HTTPStatus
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
_MAX_WAIT_S = 600.0
"""Rows are written in order of arrival, so a long answer holds back later rows, but for no longer than this."""
_MAX_PENDING_ROWS = 20_000
_SESSION_DIGITS = 16
_OUTPUT_TOKENS = re.compile(rb'"(?:completion|output)_tokens":(\d+)')
logger = logging.getLogger("ray.serve")


@dataclass(slots=True)
class _PendingRow:
    """A request's row, from the request's arrival until the row is written."""

    row: Row
    chunk_tokens: int
    ended: bool = False
    refused: bool = False


def make_record_directory(directory: Path) -> None:
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"Cannot record to {directory}: {error.strerror}.") from None
    if not os.access(directory, os.W_OK):
        raise SetupError(f"Cannot record to {directory}: it is not writable.")


def _new_row(prompt: Prompt) -> Row:
    session = prompt.session and hashlib.sha256(prompt.session.encode()).hexdigest()[:_SESSION_DIGITS]
    return Row(
        timestamp=time.time_ns() // 10**6,
        input_length=prompt.tokens,
        output_length=0,
        hash_ids=[int.from_bytes(key[:7]) >> 3 for key in prompt.keys],  # 53 bits, which any JSON reader keeps exact
        session=session,
    )


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class Recorder:
    """Records each request as a row of a file. A failing or slow disk costs rows, and never delays a request."""

    def __init__(self, directory: Path, model: str) -> None:
        make_record_directory(directory)
        self._directory = directory
        self._model = model
        self._pending: deque[_PendingRow] = deque()
        self._path: Path | None = None
        self._failing = False
        self._saving = asyncio.Lock()

    async def watch(
        self, prompt: Prompt, parts: AsyncGenerator[Head | bytes, None]
    ) -> AsyncGenerator[Head | bytes, None]:
        """Passes an answer on, and then closes `parts`. If a stream has no usage, each event counts as a token."""
        pending = _PendingRow(_new_row(prompt), prompt.chunk_tokens)
        if len(self._pending) < _MAX_PENDING_ROWS:
            self._pending.append(pending)
        stated_tokens = 0
        events = 0
        try:
            async with aclosing(parts):
                async for part in parts:
                    if isinstance(part, Head):
                        pending.refused = part.status != HTTPStatus.OK
                    else:
                        events += part.count(b"data: {")
                        if b'"usage":{' in part:
                            for count in _OUTPUT_TOKENS.findall(part):
                                stated_tokens = max(stated_tokens, int(count))
                        pending.row.output_length = stated_tokens or events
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
        """Writes the rows that are due. With `everything`, also those of requests that are still running."""
        async with self._saving:
            due = self._take_due_rows(everything)
            if due:
                await self._write(due)

    def _take_due_rows(self, everything: bool) -> list[_PendingRow]:
        overdue_before_ms = (time.time() - _MAX_WAIT_S) * 1000
        due = []
        while self._pending:
            oldest = self._pending[0]
            if not (everything or oldest.ended or oldest.row.timestamp < overdue_before_ms):
                break
            self._pending.popleft()
            if not oldest.refused:
                due.append(oldest)
        return due

    async def _write(self, due: list[_PendingRow]) -> None:
        lines: list[RecordingHeader | Row] = [pending.row for pending in due]
        day = time.strftime("%Y-%m-%d", time.gmtime())
        if self._path is None or not self._path.name.startswith(day) or not await aiofiles.os.path.exists(self._path):
            self._path = self._directory / f"{day}-{secrets.token_hex(4)}.jsonl"
            lines.insert(0, RecordingHeader(RECORDING_FORMAT, due[0].chunk_tokens, self._model))
        try:
            async with aiofiles.open(self._path, "ab", opener=_open_privately) as file:
                await file.write(msgspec.json.Encoder().encode_lines(lines))
            self._failing = False
        except OSError as error:
            if not self._failing:
                logger.warning("Dropping recorded requests: %s", error)
            self._failing = True
            self._path = None  # the next rows go to a new file, because a torn row must stay the last of its file
