"""Starts the processes of a local cluster, and ends every one of them."""

import ctypes
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from kvgrid_cache.types.errors import SetupError

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_EXIT_TIMEOUT_S = 10
_libc = ctypes.CDLL(None)


def free_port(preferred: int = 0) -> int:
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", preferred))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Processes:
    def __init__(self, log_directory: Path) -> None:
        self._log_directory = log_directory
        self._started: dict[str, subprocess.Popen[bytes]] = {}
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans come to this process, so that `stop` finds them

    def start(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
        """Each gets its own session, out of reach of Ctrl-C, and SIGTERM if this process is killed."""
        with self._log(name).open("wb") as log:
            self._started[name] = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=lambda: _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
            )
        return self._started[name]

    def output(self, name: str) -> str:
        return self._log(name).read_text(errors="replace")

    def wait_until(self, name: str, ready: Callable[[], bool], timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not ready():
            self.check(name)
            if time.monotonic() > deadline:
                raise SetupError(f"{name} did not start within {timeout_s:g} s.")
            time.sleep(0.1)

    def check(self, name: str) -> None:
        if self._started[name].poll() is not None:
            lines = self.output(name).strip().splitlines()
            raise SetupError(f"{name} has stopped: {lines[-1] if lines else 'it gave no reason'}")

    def reap_orphans(self) -> None:
        own = {process.pid for process in self._started.values()}
        for child in psutil.Process().children():
            if child.pid not in own:
                with suppress(ChildProcessError):
                    os.waitpid(child.pid, os.WNOHANG)

    def ask_to_stop(self, timeout_s: float) -> None:
        """For servers that clean up after themselves. Follow it with `stop`."""
        for process in self._started.values():
            process.terminate()
        for process in self._started.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout_s)

    def stop(self) -> None:
        kill_all(lambda: psutil.Process().children(recursive=True))

    def _log(self, name: str) -> Path:
        return self._log_directory / f"{name}.log"


def kill_all(find: Callable[[], list[psutil.Process]]) -> None:
    """Python's resource trackers go last: they remove the shared memory that the others leave."""
    for spare_trackers in (True, False):
        while doomed := [process for process in find() if not (spare_trackers and _is_resource_tracker(process))]:
            for process in doomed:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            if psutil.wait_procs(doomed, timeout=_EXIT_TIMEOUT_S)[1]:
                break  # stuck in the kernel, as on a dead drive
        psutil.wait_procs(find(), timeout=_EXIT_TIMEOUT_S)


def _is_resource_tracker(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any("multiprocessing.resource_tracker" in part for part in process.cmdline())
    return False
