"""The node's shared memory: made by the shard, mapped by every engine worker."""

import errno
import fcntl
import os
import secrets
import shutil
import struct
import threading
from pathlib import Path

from kvgrid_cache.dram import pages
from kvgrid_cache.types.chunk import PAGE_BYTES
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.protocol import ID_BITS, ArenaRef

SHARED_MEMORY_DIR = "/dev/shm"
_POPULATE_BYTES = 32 << 20
_FLOCK = struct.Struct("hhqqi4x")
"""Linux's `struct flock`: type, whence, start, length and pid."""


def require_shared_memory(size: int, held: int = 0) -> None:
    """`held` is the size of the arena that this one replaces."""
    free = shutil.disk_usage(SHARED_MEMORY_DIR).free + held
    if size > free:
        raise SetupError(
            f"{SHARED_MEMORY_DIR} has {free / 2**30:.2f} GiB free, but the DRAM cache needs {size / 2**30:.2f} GiB. "
            f"Lower cache.dram (--dram), or enlarge {SHARED_MEMORY_DIR} (--shm-size in Docker)."
        )


def _try_lock(fd: int, kind: int, engine: int) -> bool:
    """Locks the byte at offset `engine`. Such a lock lasts until its open file is both closed and unmapped."""
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, engine, 1, 0))
    except OSError as error:
        if error.errno not in (errno.EAGAIN, errno.EACCES):
            raise
        return False
    return True


class Arena:
    """One process's mapping of the node's shared memory. Whoever creates or attaches it must close it.

    The file has no name, so the memory goes when its last user does, even after SIGKILL.
    """

    def __init__(self, fd: int, ref: ArenaRef) -> None:
        self.ref = ref
        self._fd = fd
        self._memory = pages.map_file(fd, ref.size)
        self.address = pages.address_of(self._memory)
        self._closing = threading.Event()
        self._populating = threading.Thread(target=self._populate, name="kvgrid-populate", daemon=True)
        self._populating.start()

    @classmethod
    def create(cls, budget: int) -> "Arena":
        size = max(PAGE_BYTES, budget - budget % PAGE_BYTES)
        require_shared_memory(size)
        fd = os.open(SHARED_MEMORY_DIR, os.O_TMPFILE | os.O_RDWR, 0o600)
        try:
            # Reserved now, because touching a page that tmpfs cannot supply would kill an engine with SIGBUS.
            pages.reserve(fd, size)
        except OSError as error:
            os.close(fd)
            raise SetupError(f"Cannot reserve {size} bytes in {SHARED_MEMORY_DIR}: {error.strerror}.") from error
        ref = ArenaRef(
            id=secrets.randbits(ID_BITS), path=f"/proc/{os.getpid()}/fd/{fd}", inode=os.fstat(fd).st_ino, size=size
        )
        return cls(fd, ref)

    @classmethod
    def attach(cls, ref: ArenaRef, engine: int) -> "Arena":
        """Maps the shard's arena for `engine`, whose slots cannot be taken back until this mapping is gone."""
        fd = os.open(ref.path, os.O_RDWR)
        if os.fstat(fd).st_ino != ref.inode or not _try_lock(fd, fcntl.F_RDLCK, engine):
            os.close(fd)
            raise OSError(errno.ESTALE, "the arena is gone, or has fenced this engine off")
        return cls(fd, ref)

    def fence(self, engine: int) -> bool:
        """True if no process maps the arena for `engine`. From then on none can."""
        return _try_lock(self._fd, fcntl.F_WRLCK, engine)

    def is_orphaned(self) -> bool:
        """Whether the shard that made this arena has closed it or died."""
        try:
            return Path(self.ref.path).stat().st_ino != self.ref.inode
        except OSError:
            return True

    def view(self, offset: int, size: int) -> memoryview:
        return self._memory[offset : offset + size]

    def close(self) -> None:
        self._closing.set()
        self._populating.join()
        os.close(self._fd)
        del self._memory  # unmapped when the last view goes

    def _populate(self) -> None:
        """Maps the pages in ahead, so that restores take no page faults.

        The arena is usable meanwhile, and also where this fails because Linux is older than 5.14.
        """
        for start in range(0, self.ref.size, _POPULATE_BYTES):
            size = min(_POPULATE_BYTES, self.ref.size - start)
            if self._closing.is_set() or not pages.populate(self.address + start, size):
                return
