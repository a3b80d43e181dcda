"""The records in Redis and those in memory follow the same rules."""

import random
import tempfile
from itertools import combinations
from pathlib import Path

import pytest
from redis import Redis

from kvgrid.responses.memory_records import MemoryRecords
from kvgrid.responses.records import MAX_DROPS, RECORD_OVERHEAD_BYTES, Record, Terms
from kvgrid.responses.redis_records import RedisRecords
from tests.support import RedisServer

RECORD_BYTES = 1000
PART_BYTES = (RECORD_BYTES - RECORD_OVERHEAD_BYTES) // 2
LIFETIME_MS = 3_600_000


class Caller:
    """Calls with a clock that advances by a millisecond at each call."""

    def __init__(self, records, room=10):
        self.records = records
        self.terms = Terms(1_800_000_000_000, LIFETIME_MS, room * RECORD_BYTES)

    def wait(self, milliseconds):
        self.terms = self.terms._replace(now_ms=self.terms.now_ms + milliseconds)

    def resize(self, room):
        self.terms = self.terms._replace(budget_bytes=room * RECORD_BYTES)

    async def call(self, method, *arguments):
        self.wait(1)
        return await getattr(self.records, method)(self.terms, *arguments)

    async def put(self, tenant, name, parent="", began_ms=None, extra_bytes=0):
        record = Record(name, parent, name.encode().ljust(PART_BYTES), b"r" * (PART_BYTES + extra_bytes))
        return await self.call("put", tenant, record, began_ms or self.terms.now_ms)

    async def chain(self, tenant, name):
        return [turn.decode().strip() for turn in await self.call("turns", tenant, name)]

    async def found(self, tenant, names):
        return [name for name in names if await self.call("response", tenant, name)]


@pytest.fixture(scope="module")
def shared_redis():
    with tempfile.TemporaryDirectory(prefix="kvt-", dir="/tmp") as folder:
        server = RedisServer(Path(folder))
        yield server
        server.stop()


@pytest.fixture
def redis(shared_redis):
    with Redis.from_url(shared_redis.url, protocol=2) as client:
        client.config_set("maxmemory", 0)
        client.flushall()
        yield client


@pytest.fixture
def in_redis(shared_redis, redis):
    return Caller(RedisRecords(shared_redis.url, "app", 60))


@pytest.fixture(params=["memory", "redis"])
def caller(request):
    return Caller(MemoryRecords()) if request.param == "memory" else request.getfixturevalue("in_redis")


def names(prefix, count):
    return [f"{prefix}{number}" for number in range(count)]


async def test_a_deleted_response_is_gone_and_the_conversations_after_it_go_on(caller):
    for name, parent in [("root", ""), ("left", "root"), ("right", "root")]:
        assert await caller.put("a", name, parent) == "stored"
    assert await caller.chain("b", "left") == []
    assert [await caller.call("delete", tenant, "root") for tenant in "baa"] == [False, True, False]
    assert (await caller.found("a", ["root"]), await caller.chain("a", "root")) == ([], [])

    await caller.call("delete", "a", "left")
    assert await caller.chain("a", "right") == ["right", "root"]
    await caller.call("delete", "a", "right")
    assert await caller.put("a", "late", "root") == "no_parent"


async def test_each_response_has_its_own_lifetime_and_keeps_the_turns_before_it(caller):
    await caller.put("a", "first")
    caller.wait(LIFETIME_MS - 100)
    await caller.put("a", "second", "first")
    caller.wait(200)
    assert await caller.found("a", ["first", "second"]) == ["second"]
    assert not await caller.call("trim")
    assert await caller.chain("a", "second") == ["second", "first"]
    caller.wait(LIFETIME_MS)
    await caller.call("trim")
    assert await caller.put("a", "third", "second") == "no_parent"


async def test_a_flood_pushes_out_its_own_tenants_responses(caller):
    for tenant, count in [("quiet", 3), ("flood", 30), ("late", 2)]:
        for name in names(tenant, count):
            assert await caller.put(tenant, name) == "stored"
    assert await caller.put("flood", "large", extra_bytes=7 * RECORD_BYTES) == "no_room"
    assert await caller.put("quiet", "larger than all", extra_bytes=10 * RECORD_BYTES) == "no_room"
    assert await caller.found("quiet", names("quiet", 3)) == names("quiet", 3)
    assert await caller.found("late", names("late", 2)) == names("late", 2)


async def test_a_purge_removes_one_tenants_records_and_refuses_its_running_requests(caller):
    for name in names("n", 5):
        await caller.put("a", name)
        await caller.put("b", name)
    began_ms = caller.terms.now_ms
    await caller.call("purge", "a")
    assert await caller.put("a", "running", began_ms=began_ms) == "purged"
    assert await caller.found("a", names("n", 5)) == []
    for name in names("m", 5):
        assert await caller.put("a", name) == "stored"
    assert await caller.found("b", names("n", 5)) == names("n", 5)


async def test_a_lowered_budget_is_reached_in_steps(caller):
    stored = names("n", 2 * MAX_DROPS + 20)
    caller.resize(len(stored))
    for name in stored:
        await caller.put("a", name)
    caller.resize(2)
    assert await caller.put("a", "early") == "no_room"
    assert [await caller.call("trim"), await caller.call("trim")] == [True, False]
    assert await caller.found("a", stored[-5:]) == stored[-2:]


async def test_both_kinds_agree_on_random_calls_and_redis_ends_empty(in_redis, redis):
    rng = random.Random(0)
    callers = [Caller(MemoryRecords(), room=40), in_redis]
    in_redis.resize(40)
    known = [("a", "")]
    for number in range(300):
        tenant, name = rng.choice(known[-30:])
        action = rng.choices(["put", "start", "delete", "turns", "wait", "purge"], [40, 20, 10, 25, 4, 1])[0]
        if action == "start":
            tenant, name = rng.choice("abc"), ""
        extra_bytes = rng.randrange(3000)
        results = []
        for caller in callers:
            if action in ("put", "start"):
                results.append(await caller.put(tenant, f"n{number}", name, extra_bytes=extra_bytes))
            elif action == "wait":
                results.append(caller.wait(LIFETIME_MS // 2))
            else:
                results.append(await caller.call(action, tenant, *([] if action == "purge" else [name])))
        assert results[0] == results[1], (number, action)
        if results[0] == "stored":
            known.append((tenant, f"n{number}"))
        held = sum(len(value) for key in redis.keys("*:records") for value in redis.hvals(key))
        assert held <= 40 * RECORD_BYTES

    assert all(redis.pttl(key) > 0 for key in redis.keys())  # noqa: SIM118
    in_redis.wait(LIFETIME_MS)
    await in_redis.call("trim")
    assert not redis.keys("*:records") + redis.keys("*:created")
    assert redis.zrange("kvgrid:1:app:responses:sizes", 0, -1, withscores=True) == [(b"total", 0)]


EVICTABLE = ["a:records", "a:created", "sizes", "oldest"]


@pytest.mark.parametrize("lost", [keys for count in range(1, 5) for keys in combinations(EVICTABLE, count)], ids=str)
async def test_keys_that_redis_has_evicted_cost_no_later_response(in_redis, redis, lost):
    for name in names("old", 9):
        await in_redis.put("a", name)
    assert redis.delete(*(f"kvgrid:1:app:responses:{key}" for key in lost)) == len(lost)
    for name in names("new", 5):
        assert [await in_redis.put(tenant, name) for tenant in "ba"] == ["stored"] * 2
    assert [await in_redis.found(tenant, names("new", 5)) for tenant in "ab"] == [names("new", 5)] * 2


async def test_a_full_redis_takes_no_record_and_still_lets_them_go(in_redis, redis):
    for tenant in "abc":
        await in_redis.put(tenant, "kept")
    redis.config_set("maxmemory", 1)
    with pytest.raises(ConnectionError, match="maxmemory"):
        await in_redis.put("d", "new")
    assert await in_redis.chain("a", "kept") == ["kept"]
    assert await in_redis.call("delete", "a", "kept")
    await in_redis.call("purge", "b")
    in_redis.wait(LIFETIME_MS)
    await in_redis.call("trim")
    assert not redis.keys("*:records")


async def test_removals_that_a_failover_has_lost_are_made_again(in_redis, redis):
    for tenant in "ab":
        for name in ("one", "two"):
            await in_redis.put(tenant, name)
    began_ms = in_redis.terms.now_ms
    replicated = {key: redis.dump(key) for key in redis.scan_iter()}
    await in_redis.call("delete", "a", "one")
    await in_redis.call("purge", "b")
    redis.flushall()
    for key, value in replicated.items():
        redis.restore(key, 0, value)
    await in_redis.call("trim")
    assert [await in_redis.found(tenant, ["one", "two"]) for tenant in "ab"] == [["two"], []]
    assert await in_redis.put("b", "late", began_ms=began_ms) == "purged"

    await in_redis.put("b", "new")
    redis.delete("kvgrid:1:app:responses:b:purged")
    await in_redis.call("trim")
    assert await in_redis.found("b", ["new"]) == ["new"]
    assert await in_redis.put("b", "late", began_ms=began_ms) == "purged"
