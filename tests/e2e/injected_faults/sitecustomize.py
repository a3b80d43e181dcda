"""Breaks a process's drives, router or copies while a file named by its pid says so. Python loads this at start.

It also makes every copy between an engine and the arena land late, as DMA does on a GPU.
"""

import errno
import os
import random
import sys
import threading
import time
from collections import deque
from pathlib import Path

_ERRORS = {"full": errno.ENOSPC, "read-only": errno.EROFS}


def _fault():
    try:
        return Path(os.environ["KVT_FAULTS"], str(os.getpid())).read_text()
    except FileNotFoundError:
        return None


def _obeying(call, writes):
    def obey(*arguments):
        if (fault := _fault()) == "slow":
            time.sleep(4 if writes else 1)
        if writes and fault in _ERRORS:
            raise OSError(_ERRORS[fault], os.strerror(_ERRORS[fault]))
        return call(*arguments)

    return obey


class _Stream:
    """One direction's copies. They land in order, each only after it has been polled a few times or waited for."""

    def __init__(self):
        self.pending = deque()
        self._lock = threading.Lock()

    def land(self, last=None):
        with self._lock:
            while self.pending and (last is None or not last.landed):
                copy = self.pending.popleft()
                copy.move()
                copy.landed = True


class _LateCopy:
    def __init__(self, stream, move):
        self.move = move
        self.landed = False
        self._stream = stream
        self._polls_left = random.randint(2, 6)
        stream.pending.append(self)

    def query(self):
        self._polls_left -= 1
        if self._polls_left <= 0:
            self.synchronize()
        return self.landed

    def synchronize(self):
        self._stream.land(self)


def _delay_copies(copier):
    copy_now = copier.copy
    streams = {load: _Stream() for load in (True, False)}

    def copy(self, plan, load):
        """A copy that fails has moved half of each page."""
        fails = _fault() == ("failing loads" if load else "failing stores")
        moved = plan._replace(sizes=plan.sizes // 2) if fails else plan
        return _LateCopy(streams[load], lambda: copy_now(self, moved, load)), not fails

    def unpin(self, arena):
        for stream in streams.values():
            stream.land()

    copier.copy = copy
    copier.unpin = unpin


class _Breaker:
    """It finds no module, and only learns that this process is becoming a gateway or an engine."""

    def find_spec(self, name, *_):
        if name == "kvgrid.engine.connector.worker":
            from kvgrid.engine.connector.copiers import CpuCopier

            _delay_copies(CpuCopier)
        if name == "kvgrid.gateway.attempt":
            from kvgrid_router import router

            forecast = router.forecast
            router.forecast = lambda *arguments: 1 / 0 if _fault() == "router" else forecast(*arguments)


os.pwritev, os.fdatasync = _obeying(os.pwritev, True), _obeying(os.fdatasync, True)
os.preadv = _obeying(os.preadv, False)
sys.meta_path.insert(0, _Breaker())
