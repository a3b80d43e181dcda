import errno
import os
import threading

import pytest

from kvgrid_cache.disk import payload_reader
from kvgrid_cache.disk.slot_file import SlotFile
from kvgrid_cache.types.protocol import Shortfall
from tests.support import eventually, get, keys_of, put

KEYS = keys_of("pieces", 2)
SIZE = 5 * 4096 - 100


@pytest.fixture
async def store(stores, monkeypatch):
    """Its drive holds KEYS, and reads each in three pieces. The last piece ends in padding."""
    monkeypatch.setattr(payload_reader, "_PIECE_BYTES", 2 * 4096)
    store = await stores()
    await put(store, KEYS, SIZE)
    await store.flush()
    return await stores()


@pytest.mark.parametrize("position", [0, 2 * 4096, SIZE - 1])
async def test_a_flipped_bit_in_any_piece_is_a_miss(store, position):
    drive, slot = store.disk.find(KEYS[1])
    with drive.file.path.open("r+b") as file:
        offset = slot.offset + 4096 + position
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)
    staged = await get(store, KEYS, SIZE)
    assert (len(staged.offsets), staged.shortfall) == (1, Shortfall.CORRUPT)


async def test_after_one_piece_fails_the_slot_stays_in_use_until_the_others_have_ended(store, monkeypatch):
    first_piece = store.disk.find(KEYS[0]).slot.offset
    thaw = threading.Event()

    def read_payload(_, offset, buffer):
        if offset == first_piece:
            raise OSError(errno.EIO, "Input/output error")
        thaw.wait(30)

    monkeypatch.setattr(SlotFile, "read_payload", read_payload)
    try:
        staged = await get(store, KEYS[:1], SIZE, deadline_s=0.1)
        assert (staged.shortfall, store.dram.in_use) == (Shortfall.DEADLINE, 1)
    finally:
        thaw.set()
    await eventually(lambda: store.dram.in_use == 0)
