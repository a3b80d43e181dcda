"""Reads payloads and computes their checksums, without leaving the drive idle meanwhile."""

from concurrent.futures import ThreadPoolExecutor, wait

from kvgrid_cache.disk.format import payload_checksum, payload_hasher
from kvgrid_cache.disk.slot_file import SlotFile

_PIECE_BYTES = 4 << 20
_PIECES_PER_IO_THREAD = 2


class PayloadReader:
    """Hands a large payload to threads that only read, in pieces, and hashes each piece as it arrives.

    Threads that each read and then hash a whole chunk all finish reading together, and the drive waits while they hash.
    The pieces are read in order of arrival, so a prefix's first chunks also come first.
    """

    def __init__(self, file: SlotFile, io_threads: int) -> None:
        self._file = file
        self._threads = ThreadPoolExecutor(_PIECES_PER_IO_THREAD * io_threads, thread_name_prefix="kvgrid-read")

    def read(self, offset: int, buffer: memoryview, size: int) -> int:
        """Returns the checksum of the first `size` bytes. Even if it raises, it blocks until nothing uses `buffer`."""
        if len(buffer) <= _PIECE_BYTES:
            self._file.read_payload(offset, buffer)
            return payload_checksum(buffer[:size])
        starts = range(0, len(buffer), _PIECE_BYTES)
        reads = []
        try:
            for start in starts:
                piece = buffer[start : start + _PIECE_BYTES]
                reads.append(self._threads.submit(self._file.read_payload, offset + start, piece))
            hasher = payload_hasher()
            for start, read in zip(starts, reads, strict=True):
                read.result()
                hasher.update(buffer[start : min(start + _PIECE_BYTES, size)])
            return hasher.intdigest()
        except BaseException:
            wait(reads)
            raise

    def close(self) -> None:
        self._threads.shutdown()
