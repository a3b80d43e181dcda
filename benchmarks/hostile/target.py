"""A running server: how to send it a body over a bare socket, and how to watch its memory."""

import asyncio
import re
import resource
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.hostile.bodies import Body

_PARTS = {":Gateway": "gateway", ":Replica-": "replica"}
"""What a process is, by a piece of its command line."""
_ANSWER_TIMEOUT_S = 90


class Answer(NamedTuple):
    """`seconds` run from the request's first byte to the answer's first."""

    status: int
    seconds: float
    text: str


class Target:
    """`server` is a `kvgrid up` of the tests' harness, with the admin's key."""

    def __init__(self, server: Any) -> None:
        self.server = server
        self.pids = self.find_processes()
        self._baseline = dict.fromkeys(self.pids, 0)

    def find_processes(self) -> dict[int, str]:
        parts = {}
        for process in self.server.descendants():
            with suppress(psutil.NoSuchProcess):
                command = " ".join(process.cmdline())
                for mark, part in _PARTS.items():
                    if mark in command:
                        parts[process.pid] = part
        return parts

    @contextmanager
    def memory_cap(self, extra_bytes: int) -> Iterator[None]:
        """A gateway or a replica that asks for so much more memory than it has now gets none."""
        with ExitStack() as caps:
            for pid in self.pids:
                before = resource.prlimit(pid, resource.RLIMIT_DATA)
                resource.prlimit(pid, resource.RLIMIT_DATA, (_memory(pid, "VmData") + extra_bytes, before[1]))
                caps.callback(resource.prlimit, pid, resource.RLIMIT_DATA, before)
            yield

    def set_baseline(self) -> None:
        self._baseline = {pid: _memory(pid, "VmRSS") for pid in self.pids}

    def reset_peaks(self) -> None:
        for pid in self.pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")

    def growth(self, part: str) -> int:
        """The peak since `reset_peaks`, above the baseline. So it includes what earlier requests have left behind."""
        pids = [pid for pid, name in self.pids.items() if name == part]
        return max(0, *(_memory(pid, "VmHWM") - self._baseline[pid] for pid in pids))

    async def connect(self, line: str, body_bytes: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Sends the head of a request."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.server.http.base_url.port)
        head = (
            f"{line} HTTP/1.1\r\nhost: localhost\r\nx-api-key: {self.server.key}\r\n"
            f"content-type: application/json\r\ncontent-length: {body_bytes}\r\n\r\n"
        )
        writer.write(head.encode())
        return reader, writer

    async def send(self, route: str, body: Body, method: str = "POST") -> Answer:
        """It stops sending once there is an answer."""
        began = time.perf_counter()
        reader, writer = await self.connect(f"{method} {route}", body.size)
        sending = asyncio.create_task(upload(writer, body))
        try:
            async with asyncio.timeout(_ANSWER_TIMEOUT_S):
                head = await reader.readuntil(b"\r\n\r\n")
            seconds = time.perf_counter() - began
            length = re.search(rb"content-length: (\d+)", head, re.IGNORECASE)
            content = await reader.readexactly(int(length[1])) if length else b""
        finally:
            sending.cancel()
            hang_up(writer)
        return Answer(int(head.split()[1]), seconds, content.decode())


async def upload(writer: asyncio.StreamWriter, body: Body) -> None:
    with suppress(ConnectionError):  # the server may refuse a body before its end
        for piece in body.pieces():
            writer.write(piece)
            await writer.drain()
            await asyncio.sleep(0)


def hang_up(writer: asyncio.StreamWriter) -> None:
    if not writer.is_closing():
        writer.transport.abort()


def _memory(pid: int, name: str) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    kibibytes = status.partition(f"{name}:")[2].split()[0]
    return int(kibibytes) << 10
