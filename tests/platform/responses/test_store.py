import asyncio
import signal
import zlib

import pytest
from redis import Redis

from kvgrid.config.settings import ResponsesSettings
from kvgrid.responses import store as store_module
from kvgrid.responses.memory_records import MemoryRecords
from kvgrid.responses.redis_records import RedisRecords
from kvgrid.responses.sealing import new_response_id
from kvgrid.responses.store import Finished, ResponseStore


async def save(store, text, previous=None, inherited=()):
    """Returns the id, or None if the response was not stored."""
    response = {"id": new_response_id(), "previous_response_id": previous, "instructions": text}
    finished = Finished("acme", store.now_ms(), response, list(inherited), [text], ["answer"])
    return response["id"] if await store.save(finished) else None


async def inputs(store, response_id):
    turns = await store.turns("acme", response_id)
    return turns and [item for turn in turns for item in turn["input"]]


async def test_redis_holds_no_text_no_id_and_no_name_and_its_failures_cost_only_the_storing(redis_server, monkeypatch):
    store, other_gateway = (ResponseStore(RedisRecords(redis_server.url, "app", 60), ResponsesSettings()) for _ in "ab")
    monkeypatch.setattr(store_module, "_SAVE_WAIT_S", 60)
    first = await save(store, "private words \ud83d")
    second = await save(store, "more private words", first)
    assert await inputs(other_gateway, second) == ["private words \ud83d", "more private words"]
    assert (await store.turns("rival", second), await store.response("rival", second)) == (None, None)
    with Redis.from_url(redis_server.url, protocol=2) as redis:
        (key,) = redis.keys("*:records")
        fields = redis.hgetall(key)
        everything = b" ".join([*redis.keys(), *fields, *fields.values()])
    assert not [word for word in ("private", "acme", first[5:], second[5:]) if word.encode() in everything]
    for value in fields.values():
        for start in range(len(value)):
            with pytest.raises(zlib.error):
                zlib.decompress(value[start:])

    redis_server.process.send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(store_module, "_SAVE_WAIT_S", 0.01)
        assert await save(store, "hung") is None
    assert await save(store, "still hung, and not waited for") is None
    redis_server.stop()
    with pytest.raises(ConnectionError, match="Stored responses cannot be reached"):
        await store.turns("acme", second)
    assert await save(other_gateway, "dead") is None
    redis_server.start()
    assert await inputs(other_gateway, await save(other_gateway, "back")) == ["back"]


async def test_a_conversation_outlives_a_parent_that_is_deleted_while_its_child_is_generated():
    store = ResponseStore(MemoryRecords(), ResponsesSettings())
    parent = await save(store, "one")
    assert await store.delete("acme", parent)
    child = await save(store, "two", parent, inherited=["one"])
    assert await inputs(store, child) == ["one", "two"]


@pytest.mark.parametrize(
    "damage",
    [lambda turns: turns[:-1], lambda turns: turns[::-1], lambda turns: [turns[0], b""], lambda turns: [turns[0][:-1]]],
    ids=["cut", "reordered", "emptied", "torn"],
)
async def test_a_damaged_conversation_is_not_found(damage, monkeypatch):
    records = MemoryRecords()
    store = ResponseStore(records, ResponsesSettings())
    last = await save(store, "two", await save(store, "one"))
    whole = records.turns

    async def damaged(*arguments):
        return damage(await whole(*arguments))

    monkeypatch.setattr(records, "turns", damaged)
    assert await inputs(store, last) is None


async def test_expired_responses_are_removed_with_no_traffic_and_settings_change_at_once(monkeypatch):
    monkeypatch.setattr(store_module, "_TRIM_INTERVAL_S", 0)
    now = [1000.0]
    store = ResponseStore(MemoryRecords(), ResponsesSettings(lifetime="2h"), lambda: now[0])
    stored = await save(store, "one")
    now[0] += 3601
    assert await store.response("acme", stored)
    store.configure(ResponsesSettings(lifetime="1h", size=0))
    assert (await store.response("acme", stored), await save(store, "two")) == (None, None)

    trimming = asyncio.create_task(store.run())
    for _ in range(3):
        await asyncio.sleep(0)
    trimming.cancel()
    store.configure(ResponsesSettings(lifetime="2h"))
    assert await store.response("acme", stored) is None


async def test_one_tenants_reads_leave_room_for_the_others(monkeypatch):
    records = MemoryRecords()
    store = ResponseStore(records, ResponsesSettings())
    reading = []

    async def hang(*arguments):
        reading.append(arguments)
        await asyncio.Event().wait()

    monkeypatch.setattr(records, "turns", hang)
    flood = [asyncio.create_task(store.turns("rival", "resp_1")) for _ in range(50)]
    await asyncio.sleep(0)
    assert await store.response("acme", "resp_2") is None
    assert len(reading) == store_module._CALLS_PER_TENANT
    for task in flood:
        task.cancel()
