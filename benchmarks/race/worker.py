"""Runs one role of a contestant in a process of its own, where its libraries and threads disturb no other."""

import asyncio
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec

from benchmarks.race.prefix import Prefix
from tests.e2e.network import Host

_ROOT = Path(__file__).parents[2]
_ANSWER_TIMEOUT_S = 300
_MAX_MESSAGE_BYTES = 4096
_LOG_LINES = 10
_NO_TELEMETRY = {"LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1", "VLLM_NO_USAGE_STATS": "1"}


class Setup(msgspec.Struct, frozen=True):
    """What a role is given."""

    prefix: Prefix
    directory: str
    peers: str | None
    """The folder that the peers are installed in."""
    host: str = ""
    holder: str = ""
    """For a reader, the `address` of its holder."""


class Ready(NamedTuple):
    """What a role returns once it is set up."""

    ways: Mapping[str, Callable[[], None]]
    """By name, each way in which it fetches the whole prefix into the target. A holder has none."""
    address: str = ""
    keep_alive: object = None


class Worker:
    """The benchmark's end of a worker process. Whoever makes one must call `stop`."""

    def __init__(self, role: Callable[[Setup], Ready], setup: Setup, host: Host, environment: Mapping[str, str]):
        self._log = Path(setup.directory) / f"{role.__name__}.log"
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._line.settimeout(_ANSWER_TIMEOUT_S)
        setup = msgspec.structs.replace(setup, host=host.address)
        role_name = f"{role.__module__}:{role.__name__}"
        command = [sys.executable, "-m", __name__, role_name, msgspec.json.encode(setup).decode()]
        variables = {**os.environ, **_NO_TELEMETRY, "CUDA_VISIBLE_DEVICES": "", **environment}
        with theirs, self._log.open("w") as log:
            self._process: subprocess.Popen[bytes] = host.start(
                command, env=variables, cwd=_ROOT, stdin=theirs, stdout=log, stderr=log
            )

    async def ready(self) -> tuple[list[str], str]:
        """Waits for the role's setup, and returns the names of its ways and its address."""
        return msgspec.json.decode(await self._answer(), type=tuple[list[str], str])

    async def fetch(self, way: str) -> float:
        """Returns the seconds that it took."""
        self._line.send(way.encode())
        return float(await self._answer())

    def pause(self) -> None:
        self._process.send_signal(signal.SIGSTOP)

    @contextmanager
    def resumed(self) -> Iterator[None]:
        self._process.send_signal(signal.SIGCONT)
        yield
        self.pause()

    def stop(self) -> None:
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._line.close()

    async def _answer(self) -> bytes:
        answer = await asyncio.to_thread(self._line.recv, _MAX_MESSAGE_BYTES)
        if not answer:
            last_lines = self._log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
            raise RuntimeError("\n".join([f"{self._log.stem} has stopped:", *last_lines]))
        return answer


def _serve(role_name: str, setup: Setup) -> None:
    if setup.peers:
        sys.path.append(setup.peers)
    line = socket.socket(fileno=sys.stdin.fileno())
    ready: Ready = pkgutil.resolve_name(role_name)(setup)
    line.send(msgspec.json.encode([list(ready.ways), ready.address]))
    while way := line.recv(_MAX_MESSAGE_BYTES):
        began = time.perf_counter()
        ready.ways[way.decode()]()
        line.send(str(time.perf_counter() - began).encode())
    os.killpg(0, signal.SIGKILL)  # the benchmark has died, so this process and its children must not stay


if __name__ == "__main__":
    _serve(sys.argv[1], msgspec.json.decode(sys.argv[2], type=Setup))
