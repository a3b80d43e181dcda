"""Maps a file of shared memory, in huge pages where Linux can supply them.

On a machine that has run for a while, neighbouring small pages lie far apart in memory. A drive then needs a separate
transfer for each, and reads into them at half its speed.
"""

import ctypes
import mmap
import os
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

HUGE_PAGE_BYTES = 2 << 20
_PROT_NONE = 0
_MAP_FIXED = 0x10
_MAP_FAILED = ctypes.c_void_p(-1).value
_MADV_POPULATE_WRITE = 23
_MADV_COLLAPSE = 25
_MAX_THREADS = 16
_MAX_GATHERING_S = 60.0
"""Linux may have to move other pages to free a huge one. After this long, the rest of a file gets small pages."""

# These are called through ctypes, because Python's own cannot choose an address, and hold the GIL.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_libc.mmap.restype = ctypes.c_void_p
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def map_file(fd: int, size: int) -> memoryview:
    """Maps the file at the boundary of a huge page. It is unmapped when the last view of it goes."""
    room_bytes = size + HUGE_PAGE_BYTES
    room = _mmap(None, room_bytes, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    address = room + -room % HUGE_PAGE_BYTES
    memory = (ctypes.c_ubyte * size).from_address(address)
    unmap = weakref.finalize(memory, _libc.munmap, room, room_bytes)
    unmap.atexit = False  # other threads may use it until the process ends
    _mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, fd)
    return memoryview(memory).cast("B")


def populate(address: int, size: int) -> bool:
    """Maps pages in ahead of their use. False if that failed, as it does before Linux 5.14."""
    return not _libc.madvise(address, size, _MADV_POPULATE_WRITE)


def reserve(fd: int, size: int) -> None:
    """Gives an empty file all its pages, or raises OSError."""
    os.ftruncate(fd, size)
    with map_file(fd, size) as memory:
        first = address_of(memory)
        _gather(range(first, first + size - HUGE_PAGE_BYTES + 1, HUGE_PAGE_BYTES))
    os.posix_fallocate(fd, 0, size)


def _mmap(address: int | None, size: int, protection: int, flags: int, fd: int) -> int:
    mapped: int = _libc.mmap(address, size, protection, flags, fd, 0)
    if mapped == _MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return mapped


def _gather(huge_pages: range) -> None:
    """Makes a huge page at each address. Linux 6.1 and later do this even where tmpfs is set to make none."""
    deadline = time.monotonic() + _MAX_GATHERING_S
    threads = min(_MAX_THREADS, len(os.sched_getaffinity(0)))

    def gather_share(number: int) -> None:
        for address in huge_pages[len(huge_pages) * number // threads : len(huge_pages) * (number + 1) // threads]:
            # Linux collapses only a range that has a page already.
            if time.monotonic() > deadline or not populate(address, mmap.PAGESIZE):
                return
            _libc.madvise(address, HUGE_PAGE_BYTES, _MADV_COLLAPSE)

    with ThreadPoolExecutor(threads, "kvgrid-pages") as pool:
        list(pool.map(gather_share, range(threads)))
