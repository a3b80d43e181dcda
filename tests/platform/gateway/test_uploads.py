import asyncio
import tracemalloc
from pathlib import Path

import pytest
from starlette.requests import Request

from kvgrid.config.settings import Limits
from kvgrid.gateway import uploads
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.uploads import Uploads

MIB = 1 << 20


class Sender:
    def __init__(self, reader, limits, tenant="acme", declared=None):
        self._messages = asyncio.Queue()
        headers = [] if declared is None else [(b"content-length", b"%d" % declared)]
        request = Request({"type": "http", "headers": headers}, self._messages.get)
        self.reading = asyncio.create_task(reader.read(request, tenant, limits))

    async def send(self, piece, more=True):
        self._messages.put_nowait({"type": "http.request", "body": piece, "more_body": more})
        await asyncio.sleep(0)
        return self

    async def finish(self):
        await self.send(b"!", more=False)
        return await self.reading

    async def refusal(self):
        with pytest.raises(Refusal) as refusal:
            await self.reading
        return refusal.value.status


async def test_when_the_places_are_taken_the_tenants_stalest_upload_gives_way():
    reader, limits = Uploads(), Limits(queued_requests=2)
    other = await Sender(reader, limits, "other").send(b"o")
    first = await Sender(reader, limits).send(b"a")
    second = await Sender(reader, limits).send(b"b")
    await first.send(b"a")
    third = await Sender(reader, limits).send(b"c")
    assert await second.refusal() == 429
    assert [await sender.finish() for sender in (other, first, third)] == [b"o!", b"aa!", b"c!"]


async def test_uploads_that_send_no_byte_of_their_body_take_places_too():
    reader, limits = Uploads(), Limits(queued_requests=1)
    first, second = Sender(reader, limits), Sender(reader, limits)
    assert await first.refusal() == 429
    assert await second.finish() == b"!"


async def test_beyond_the_limit_on_bytes_the_stalest_upload_gives_way():
    reader, limits = Uploads(), Limits(queued_bytes=2 * MIB + 2)
    senders = [await Sender(reader, limits).send(bytes(MIB)) for _ in range(3)]
    assert await senders[0].refusal() == 429
    assert [len(await sender.finish()) for sender in senders[1:]] == [MIB + 1] * 2


async def test_many_long_uploads_take_little_memory_and_all_arrive_whole(monkeypatch):
    monkeypatch.setattr(uploads, "_MAX_MEMORY_BYTES", MIB)
    reader, limits = Uploads(), Limits()
    pieces = [bytes([number]) * (MIB // 4) for number in range(4)]
    senders = [Sender(reader, limits) for _ in range(16)]
    tracemalloc.start()
    try:
        for piece in pieces:
            for sender in senders:
                await sender.send(piece)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 3 * MIB
    for sender in senders:
        assert await sender.finish() == b"".join(pieces) + b"!"


async def test_an_upload_that_finds_the_drive_full_may_be_tried_again(monkeypatch):
    monkeypatch.setattr(uploads, "_MAX_MEMORY_BYTES", 0)
    monkeypatch.setattr(uploads.tempfile, "TemporaryFile", lambda: Path("/dev/full").open("r+b"))  # noqa: SIM115
    sender = await Sender(Uploads(), Limits()).send(bytes(MIB))
    assert await sender.refusal() == 503


@pytest.mark.parametrize("drips", [False, True])
async def test_an_upload_that_stalls_or_drips_is_ended(monkeypatch, drips):
    monkeypatch.setattr(uploads, "_MAX_STALL_S", 0.03)
    sender = await Sender(Uploads(), Limits()).send(bytes(MIB))  # a fast start earns no time
    while drips and not sender.reading.done():
        await sender.send(b"a")
        await asyncio.sleep(0.005)
    assert await sender.refusal() == 408


async def test_a_body_is_refused_as_soon_as_it_is_known_to_be_too_large():
    limits = Limits(body=1024)
    assert await Sender(Uploads(), limits, declared=1025).refusal() == 413
    assert await (await Sender(Uploads(), limits).send(bytes(1025))).refusal() == 413
