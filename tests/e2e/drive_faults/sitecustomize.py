"""Makes a process's drives full, read-only or slow while a file named by its pid says so. Python loads it at start."""

import errno
import os
import time
from pathlib import Path

_ERRORS = {"full": errno.ENOSPC, "read-only": errno.EROFS}


def _obeying(call, writes):
    def obey(*arguments):
        try:
            fault = Path(os.environ["KVT_DRIVE_FAULTS"], str(os.getpid())).read_text()
        except FileNotFoundError:
            fault = None
        if fault == "slow":
            time.sleep(4 if writes else 1)
        if writes and fault in _ERRORS:
            raise OSError(_ERRORS[fault], os.strerror(_ERRORS[fault]))
        return call(*arguments)

    return obey


os.pwritev, os.fdatasync, os.preadv = (
    _obeying(os.pwritev, True),
    _obeying(os.fdatasync, True),
    _obeying(os.preadv, False),
)
