"""Breaks a process's drives or its router while a file named by its pid says so. Python loads this at start."""

import errno
import os
import sys
import time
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


class _RouterBreaker:
    """It finds no module, and only learns that this process is becoming a gateway."""

    def find_spec(self, name, *_):
        if name == "kvgrid.gateway.attempt":
            from kvgrid_router import router

            forecast = router.forecast
            router.forecast = lambda *arguments: 1 / 0 if _fault() == "router" else forecast(*arguments)


os.pwritev, os.fdatasync = _obeying(os.pwritev, True), _obeying(os.fdatasync, True)
os.preadv = _obeying(os.preadv, False)
sys.meta_path.insert(0, _RouterBreaker())
