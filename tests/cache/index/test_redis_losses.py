"""A Redis that evicts keys, loses its last writes, or is replaced behind its endpoint."""

import socket
from contextlib import aclosing
from itertools import combinations

import msgspec
import pytest
import redis

from kvgrid.responses.records import Record, Terms
from kvgrid.responses.redis_records import RedisRecords
from kvgrid_cache.index.feed import LogPage, ShardInfo, Update
from kvgrid_cache.index.mirror import Mirror
from kvgrid_cache.types.chunk import Tier
from tests.cache.index.holders import KEYS, Holder, shown
from tests.support import RedisServer, eventually

STREAM = "kvgrid:1:app:cluster:changes"
SUBSETS = [parts for count in (1, 2, 3) for parts in combinations(("version", "start", "log"), count)]


@pytest.fixture
def client(redis_server):
    with redis.Redis.from_url(redis_server.url) as client:
        yield client


def update(version):
    return Update("shard", 1, version, ShardInfo("n", "n", 1), {Tier.DISK: KEYS[version]})


async def test_whichever_of_its_keys_are_evicted_an_owner_is_shown_whole_or_not_at_all_and_repairs_it(
    client, redis_feed, background, hurried
):
    holder = Holder(redis_feed, background, KEYS[:50])
    for parts in SUBSETS:
        for is_changing in (False, True):
            before = await holder.publisher.sync()
            client.delete(*(f"kvgrid:1:app:cluster:shard:{before.boot}:{part}" for part in parts), STREAM)
            if is_changing:
                holder.toggle(KEYS[0])
            else:
                assert await redis_feed.read_log("shard", before.boot, 0) is None, parts
            assert (await holder.publisher.sync()).boot != before.boot, parts
            client.delete(STREAM)
            await holder.publisher.sync()
            mirror = Mirror(redis_feed)
            await mirror.step()
            assert shown(mirror) == holder.keys, parts


@pytest.mark.parametrize("policy", ["volatile-lru", "allkeys-random", "volatile-ttl", "noeviction"])
async def test_a_redis_that_is_too_small_is_reported_and_is_refilled_when_it_has_room(
    client, redis_feed, background, hurried, policy
):
    holder = Holder(redis_feed, background, KEYS[:50])
    await holder.publisher.sync()
    client.config_set("maxmemory-policy", policy)
    client.config_set("maxmemory", 1)
    holder.toggle(KEYS[0])
    assert await holder.publisher.sync() is None
    assert "memory" in holder.publisher.error
    client.config_set("maxmemory", 0)
    mirror = Mirror(redis_feed)
    background.spawn(mirror.run())
    await mirror.wait_for(await holder.publisher.sync())
    assert shown(mirror) == holder.keys


async def test_an_owner_says_so_if_its_keys_are_evicted_as_fast_as_it_writes_them(background, hurried):
    class Forgetful:
        async def append(self, *_):
            return False

    holder = Holder(Forgetful(), background, KEYS[:5])
    assert await holder.publisher.sync() is None
    assert "needs more memory" in holder.publisher.error


async def test_an_update_is_refused_after_lost_writes_however_often_it_is_tried(redis_feed):
    assert await redis_feed.append(update(1))
    assert [await redis_feed.append(update(3)) for _ in range(3)] == [False] * 3
    assert await redis_feed.read_log("shard", 1, 0) is None


def save(client):
    """Returns a function that takes Redis back to this moment, as a failover does."""
    dumps = {name: client.dump(name) for name in client.scan_iter()}

    def go_back():
        batch = client.pipeline()
        batch.flushall()
        for name, dump in dumps.items():
            batch.restore(name, 0, dump)
        batch.execute()

    return go_back


@pytest.mark.parametrize(("tail_entries", "keeps_boot"), [(100, True), (3, True), (2, False)])
async def test_an_owner_sends_only_the_writes_that_a_new_primary_lacks_if_it_still_has_them(
    client, redis_feed, background, hurried, monkeypatch, tail_entries, keeps_boot
):
    monkeypatch.setattr("kvgrid_cache.index.log_tail._MAX_ENTRIES", tail_entries)
    holder = Holder(redis_feed, background, KEYS[:50])
    before = await holder.publisher.sync()
    go_back = save(client)
    ahead = Mirror(redis_feed)
    behind = Mirror(redis_feed)
    await behind.step()
    for key in (KEYS[0], KEYS[50], KEYS[51]):
        holder.toggle(key)
        await holder.publisher.sync()
    await ahead.step()

    await holder.publisher.sync()  # so that no heartbeat is under way
    go_back()
    holder.toggle(KEYS[51])
    after = await holder.publisher.sync()
    assert (after.boot == before.boot) == keeps_boot
    assert len(client.keys("*:log")) == 1
    for mirror in (ahead, behind, Mirror(redis_feed)):
        await mirror.step()
        assert shown(mirror) == holder.keys


async def test_a_version_that_another_try_has_counted_is_not_taken_for_a_success(client, redis_feed):
    assert await redis_feed.append(update(1))
    client.incr("kvgrid:1:app:cluster:shard:1:version")
    assert not await redis_feed.append(update(2))


async def test_a_log_that_is_cut_at_a_heartbeat_is_not_taken_for_lost(redis_feed):
    assert await redis_feed.append(update(1))
    assert await redis_feed.append(Update("shard", 1, 2, ShardInfo("n", "n", 1)), None, 2)
    assert await redis_feed.read_log("shard", 1, 2) == LogPage([], 2, is_last=True, starts_over=False)


async def test_an_update_that_redis_took_only_in_part_does_not_pass_at_the_next_try(client, redis_feed):
    assert await redis_feed.append(update(1))
    client.set("kvgrid:1:app:cluster:shard:1:log", "junk")
    with pytest.raises(ConnectionError, match="WRONGTYPE"):
        await redis_feed.append(update(2))
    assert not await redis_feed.append(update(2))


async def test_a_mirror_hears_a_new_primary_whose_clock_is_behind(client, redis_feed):
    redis_feed._read_wait_s = 0.001
    client.xadd(STREAM, {"update": msgspec.msgpack.encode(update(1))}, id=f"{10**14}-0")
    mirror = Mirror(redis_feed)
    await mirror.step()
    client.flushall()
    for version in (1, 2, 3):
        await redis_feed.append(update(version))
        await mirror.step()
    assert shown(mirror) == set(KEYS[1:4])


@pytest.fixture
def endpoint(short_path, redis_server):
    """A link to a server's socket, and a function that moves it to an empty one. Old connections stay."""
    (short_path / "new").mkdir()
    new_server = RedisServer(short_path / "new", "--rename-command", "CONFIG", "", "--rename-command", "INFO", "")
    link = short_path / "endpoint"
    link.symlink_to(redis_server.socket)

    def move():
        link.unlink()
        link.symlink_to(new_server.socket)

    yield f"unix://{link}", move
    new_server.stop()


async def test_all_leave_a_demoted_primary_for_the_endpoints_new_one(client, endpoint, open_feed, background):
    url, move = endpoint
    terms = Terms(1_800_000_000_000, 3_600_000, 1 << 20)
    holder = Holder(open_feed(url), background, KEYS[:50])
    mirror = Mirror(open_feed(url))
    background.spawn(mirror.run())
    await mirror.wait_for(await holder.publisher.sync())
    async with aclosing(RedisRecords(url, "app", 60)) as reader, aclosing(RedisRecords(url, "app", 60)) as writer:
        await writer.put(terms, "a", Record("old", "", b"", b"old"), terms.now_ms)
        assert await reader.response(terms, "a", "old") == b"old"

        move()
        with socket.socket() as unanswered:
            unanswered.bind(("127.0.0.1", 0))
            client.replicaof(*unanswered.getsockname())
            assert await writer.put(terms, "a", Record("new", "", b"", b"new"), terms.now_ms) == "stored"
            assert await reader.response(terms, "a", "new") == b"new"
            holder.toggle(KEYS[0])
            await eventually(lambda: shown(mirror) == holder.keys, timeout_s=60)


async def test_a_connection_is_renewed_in_case_the_old_primary_goes_on_answering(endpoint, open_feed, monkeypatch):
    url, move = endpoint
    feed = open_feed(url)
    await feed.merge_epochs({"disk": 1})
    move()
    assert await feed.merge_epochs({}) == {"disk": 1}
    monkeypatch.setattr("kvgrid_cache.index.redis_client._CONNECTION_LIFETIME_S", 0)
    assert await feed.merge_epochs({}) == {}
