"""Blocking I/O on one slot file. Any thread may call it."""

import bisect
import ctypes
import errno
import fcntl
import mmap
import os
import threading
from collections.abc import Iterable
from pathlib import Path

from kvgrid_cache.disk.format import RECORD_BYTES, SLOT_FILE, check_file_header, file_header
from kvgrid_cache.types.chunk import PAGE_BYTES
from kvgrid_cache.types.errors import SetupError

_thread_local = threading.local()
_ALLOCATE = 0
_PUNCH_HOLE_KEEPING_SIZE = 3
"""FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE"""
_fallocate = ctypes.CDLL(None).fallocate
_fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64


def claim_directory(directory: Path) -> int:
    """Locks `directory` for one shard of this machine, until the returned descriptor is closed."""
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise SetupError(f"Cannot use {directory} as a cache directory: {error.strerror}.") from error
    try:
        _lock(fd, directory)
    except SetupError:
        os.close(fd)
        raise
    return fd


def _lock(fd: int, directory: Path) -> None:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SetupError(
            f"The cache directory {directory} is in use by another kvgrid shard. "
            "Stop that one, or choose another directory with cache.dirs (--cache-dir)."
        ) from None
    except OSError as error:
        raise SetupError(
            f"Cannot use {directory} as a cache directory: its file system cannot lock files ({error.strerror}). "
            "Choose a local drive with cache.dirs (--cache-dir)."
        ) from error


def _page(content: bytes = b"") -> memoryview:
    """This thread's aligned page, holding `content` and then zeros."""
    if not hasattr(_thread_local, "page"):
        _thread_local.page = memoryview(mmap.mmap(-1, PAGE_BYTES))
    page: memoryview = _thread_local.page
    page[:] = content.ljust(PAGE_BYTES, b"\0")
    return page


class SlotFile:
    """The file that holds a drive's slots, opened with O_DIRECT if its file system allows.

    A slot is one page of header and then the payload. Payload buffers must be whole, aligned pages.
    """

    def __init__(self, directory: Path, limit: int) -> None:
        self.path = directory / SLOT_FILE
        self._fd = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            _lock(self._fd, directory)  # over NFS, a file's lock keeps other machines out, and a directory's does not
            head = os.pread(self._fd, PAGE_BYTES, 0)
            check_file_header(head, self.path)
            if not head.startswith(file_header()):
                os.pwrite(self._fd, _page(file_header()), 0)
            if os.fstat(self._fd).st_size > limit:
                os.ftruncate(self._fd, limit)
        except BaseException:
            os.close(self._fd)
            raise
        self.direct = self._try_direct()
        self.limit = PAGE_BYTES * bisect.bisect_left(range(1, limit // PAGE_BYTES + 1), True, key=self._is_too_large)
        """It is below `limit` if the file system allows no file of that size. On ext4 a file ends at 16 TiB."""

    def _is_too_large(self, pages: int) -> bool:
        try:
            os.lseek(self._fd, pages * PAGE_BYTES, os.SEEK_SET)
        except OSError:
            return True
        return False

    def _try_direct(self) -> bool:
        flags = fcntl.fcntl(self._fd, fcntl.F_GETFL)
        try:
            fcntl.fcntl(self._fd, fcntl.F_SETFL, flags | os.O_DIRECT)
            os.preadv(self._fd, [_page()], 0)  # some file systems accept the flag and refuse the I/O
        except OSError:
            fcntl.fcntl(self._fd, fcntl.F_SETFL, flags)
            return False
        return True

    def read_headers(self, offsets: Iterable[int]) -> bytes:
        """The slots' record headers, concatenated. One that cannot be read, or lies past the file's end, is zeros."""
        page = _page()
        headers = []
        for offset in offsets:
            try:
                was_read = os.preadv(self._fd, [page], offset) >= RECORD_BYTES
            except OSError:
                was_read = False
            headers.append(bytes(page[:RECORD_BYTES]) if was_read else bytes(RECORD_BYTES))
        return b"".join(headers)

    def read_payload(self, offset: int, buffer: memoryview) -> None:
        if os.preadv(self._fd, [buffer], offset + PAGE_BYTES) != len(buffer):
            raise OSError(errno.EIO, "the slot file ends early")
        self._drop_from_page_cache(offset, len(buffer))

    def write(self, offset: int, header: bytes, buffer: memoryview) -> None:
        if os.pwritev(self._fd, [_page(header), buffer], offset) != PAGE_BYTES + len(buffer):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._drop_from_page_cache(offset, len(buffer))

    def reserve(self, start: int, end: int) -> None:
        """Allocates ahead, since a write that extends the file locks readers out. Writes work even if this fails."""
        _fallocate(self._fd, _ALLOCATE, start, end - start)

    def erase(self, start: int, end: int) -> None:
        """Makes a range read as zeros."""
        end = min(end, self.size())
        if start >= end:
            return
        hole_punched = _fallocate(self._fd, _PUNCH_HOLE_KEEPING_SIZE, start, end - start) == 0
        if not hole_punched:
            for offset in range(start, end, PAGE_BYTES):
                os.pwritev(self._fd, [_page()], offset)

    def size(self) -> int:
        return os.fstat(self._fd).st_size

    def sync(self) -> None:
        os.fdatasync(self._fd)

    def close(self) -> None:
        os.close(self._fd)

    def _drop_from_page_cache(self, offset: int, size: int) -> None:
        if not self.direct:
            os.posix_fadvise(self._fd, offset, PAGE_BYTES + size, os.POSIX_FADV_DONTNEED)
