"""One run of the deploying process, `deploy.py`, as `kvgrid up` sees it."""

import re
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from kvgrid.tools.up.failure import failure_cause
from kvgrid.tools.up.order import ACCEPTED_MARK, PROGRESS_MARK, DeployOrder
from kvgrid.tools.up.processes import Processes

PROGRESS_POLL_S = 0.25
_PROCESS = "deploy"


class Deploying:
    """Starts the process. Only one may run at a time, and its owner must call `end`."""

    def __init__(
        self, order: DeployOrder, processes: Processes, environment: Mapping[str, str], directory: Path
    ) -> None:
        self.order = order
        self._processes = processes
        self._directory = directory
        self._order_file = directory / "order.json"
        self._failure_file = Path(order.failure_file)
        self._failure_file.unlink(missing_ok=True)
        order.write(self._order_file)
        command = [sys.executable, "-m", "kvgrid.tools.up.deploy", str(self._order_file)]
        self._process = processes.start(_PROCESS, command, {**environment, **order.changed_variables})
        self._began = time.monotonic()
        self._shown = ""

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    @property
    def was_accepted(self) -> bool:
        """Whether the order has passed every check. If not, Serve has not been told of it."""
        return ACCEPTED_MARK in self._processes.output(_PROCESS)

    def new_progress(self) -> str | None:
        """A line that says how many replicas run, if that has changed since the last call."""
        progress = re.findall(f"^{PROGRESS_MARK}(.+)\n", self._processes.output(_PROCESS), re.MULTILINE)
        if not progress or progress[-1] == self._shown:
            return None
        self._shown = progress[-1]
        return f"  {time.monotonic() - self._began:3.0f} s  running: {self._shown}"

    def end(self) -> str | None:
        """Kills the process if it still runs. Returns why the deployment has failed, or None if it runs."""
        if not self.has_ended:
            self._process.kill()
            self._process.wait()
        self._order_file.unlink()  # it holds the keys, and the directory stays after a failure
        if not self._process.returncode:
            return None
        has_file = self._failure_file.exists()
        traceback = self._failure_file.read_text() if has_file else self._processes.output(_PROCESS)
        return failure_cause(traceback, self._directory)
