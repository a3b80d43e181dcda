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

# Options of prctl(2).
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

_EXIT_TIMEOUT_S = 10
_POLL_S = 0.1
_libc = ctypes.CDLL(None)


def free_port(preferred: int = 0) -> int:
    """A loopback port that is free at this moment: `preferred` if possible."""
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", preferred))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Processes:
    """Starts named child processes, each with a log file of its own.

    Whoever makes one must call `stop`. That kills every descendant of this process, whichever code started it.
    """

    def __init__(self, log_directory: Path) -> None:
        self._log_directory = log_directory
        self._started: dict[str, subprocess.Popen[bytes]] = {}
        self._commands: dict[str, tuple[Sequence[str], Mapping[str, str]]] = {}
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans come to this process, so that `stop` finds them

    def start(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
        """The child runs in its own session, so Ctrl-C does not hit it. It gets SIGTERM if this process is killed."""
        self._commands[name] = command, dict(environment)
        self._log(name).write_bytes(b"")
        return self.restart(name)

    def restart(self, name: str) -> subprocess.Popen[bytes]:
        """Runs the same command again, and adds to its log."""
        command, environment = self._commands[name]
        with self._log(name).open("ab") as log:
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
        """Raises `SetupError` if the process exits, or the time runs out, before `ready` returns true."""
        deadline = time.monotonic() + timeout_s
        while not ready():
            self.check(name)
            if time.monotonic() > deadline:
                raise SetupError(f"{name} did not start within {timeout_s:g} s.")
            time.sleep(_POLL_S)

    def check(self, name: str) -> None:
        """Raises `SetupError` if the process has exited."""
        if reason := self.exit_reason(name):
            raise SetupError(f"{name} has stopped: {reason}")

    def exit_reason(self, name: str) -> str | None:
        """The signal that killed the process, or else the last line of its log. None while it runs."""
        code = self._started[name].poll()
        if code is None:
            return None
        if code < 0:
            return f"it got signal {-code} ({signal.strsignal(-code)})"
        lines = self.output(name).strip().splitlines()
        return lines[-1] if lines else "it gave no reason"

    def reap_orphans(self) -> None:
        """Collects the adopted orphans that have exited, which would otherwise stay as zombies."""
        own = {process.pid for process in self._started.values()}
        for child in psutil.Process().children():
            if child.pid not in own:
                with suppress(ChildProcessError):
                    os.waitpid(child.pid, os.WNOHANG)

    def ask_to_stop(self, timeout_s: float) -> None:
        """Sends SIGTERM and waits, so that servers can clean up after themselves. Call `stop` afterwards."""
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
    """Kills the processes that `find` lists, including those that appear meanwhile.

    Python's resource trackers get time to exit first, because they remove the shared memory that the others leave.
    """

    def find_all_but_trackers() -> list[psutil.Process]:
        return [process for process in find() if not _is_resource_tracker(process)]

    for find_targets in (find_all_but_trackers, find):
        _kill_until_none_is_left(find_targets)
        psutil.wait_procs(find(), timeout=_EXIT_TIMEOUT_S)


def _kill_until_none_is_left(find: Callable[[], list[psutil.Process]]) -> None:
    while targets := find():
        for process in targets:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        _, alive = psutil.wait_procs(targets, timeout=_EXIT_TIMEOUT_S)
        if alive:
            return  # they are stuck in the kernel, as on a dead drive


def _is_resource_tracker(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any("multiprocessing.resource_tracker" in part for part in process.cmdline())
    return False
