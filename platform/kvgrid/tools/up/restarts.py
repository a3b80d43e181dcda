"""Starts the processes of a local cluster again when they die."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kvgrid.tools.up.processes import Processes

_MAX_PAUSE_S = 60.0
"""The pause doubles up to this. A process that has lived for so long is restarted with none."""


@dataclass(slots=True)
class _History:
    """The restarts of one process."""

    started_at: float = -math.inf
    pause_s: float = 0.0
    due_at: float | None = None
    """None while the process runs."""


class Restarts:
    """Reports each death once, and pauses longer and longer before it restarts a process that keeps dying."""

    def __init__(
        self,
        processes: Processes,
        losses: Mapping[str, str],
        warn: Callable[[str], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`losses` has the names of the processes to watch, each with a sentence on what its death costs."""
        self._processes = processes
        self._losses = losses
        self._warn = warn
        self._clock = clock
        self._histories = defaultdict[str, _History](_History)

    def poll(self) -> None:
        now = self._clock()
        for name, loss in self._losses.items():
            history = self._histories[name]
            if history.due_at is None and (reason := self._processes.exit_reason(name)):
                was_stable = now - history.started_at >= _MAX_PAUSE_S
                history.pause_s = 0.0 if was_stable else min(max(1.0, 2 * history.pause_s), _MAX_PAUSE_S)
                history.due_at = now + history.pause_s
                when = f" in {history.pause_s:g} s" if history.pause_s else ""
                self._warn(f"{name} has stopped: {reason.rstrip('.')}. {loss} Starting it again{when}.")
            if history.due_at is not None and now >= history.due_at:
                history.started_at = now
                history.due_at = None
                try:
                    self._processes.restart(name)
                except OSError as error:  # it still counts as stopped, so the next poll plans another try
                    self._warn(f"{name} cannot be started: {error}")
