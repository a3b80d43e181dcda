import asyncio
import random

import pytest
import redis

from kvgrid.tools.up.processes import free_port
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.index.feed import ShardInfo, Update
from kvgrid_cache.index.mirror import SILENCE_S, Mirror
from kvgrid_cache.index.publisher import Publisher
from kvgrid_cache.index.redis_feed import RedisFeed
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.keys import twin_key
from tests.cache.index.holders import KEYS, Holder, shown
from tests.redis_failover import make_certificate
from tests.support import RedisServer, eventually


@pytest.fixture(params=["redis", "embedded"])
def feed(request):
    return request.getfixturevalue("redis_feed") if request.param == "redis" else EmbeddedFeed()


async def test_a_mirror_follows_an_owners_changes(feed, background):
    holder, mirror = Holder(feed, background, KEYS[:9000]), Mirror(feed)
    background.spawn(mirror.run())
    await holder.publisher.sync()
    for key in (KEYS[0], KEYS[9500], KEYS[1], KEYS[1]):
        holder.toggle(key)
    await mirror.wait_for(await holder.publisher.sync())
    assert shown(mirror) == holder.keys
    assert mirror.resyncs == 0


async def test_a_mirror_that_misses_updates_resynchronises(feed, background):
    rng, losing = random.Random(1), True
    holder, mirror = Holder(feed, background, KEYS[:100]), Mirror(feed, lambda _: not losing or rng.random() < 0.5)
    background.spawn(mirror.run())
    for _ in range(20):
        for key in rng.sample(KEYS[:200], 20):
            holder.toggle(key)
        await holder.publisher.sync()
    losing = False
    await mirror.wait_for(await holder.publisher.sync())
    assert shown(mirror) == holder.keys
    assert mirror.resyncs > 0


async def test_a_shard_has_both_its_tiers_while_its_keys_are_being_loaded(background):
    feed = EmbeddedFeed()
    for version in (1, 2):
        update = Update("shard:n", 1, version, ShardInfo("n", "id", 1, {}), {Tier.DRAM: b"".join(KEYS)})
        await feed.append(update)
    mirror = Mirror(feed)
    background.spawn(mirror.apply(update))
    while not mirror.owners:
        await asyncio.sleep(0)
    assert mirror.owners["shard:n"].bits.keys() == {Tier.DRAM, Tier.DISK}


async def test_entries_die_with_their_owners_boot(feed, background):
    before, mirror = Holder(feed, background, KEYS[:5]), Mirror(feed)
    background.spawn(mirror.run())
    await mirror.wait_for(await before.publisher.sync())
    before.task.cancel()
    await mirror.wait_for(await Holder(feed, background, KEYS[3:8]).publisher.sync())
    assert shown(mirror) == set(KEYS[3:8])


async def test_entries_die_with_their_owners_heartbeat_and_free_their_memory(feed, background):
    now = [0.0]
    holder, mirror = Holder(feed, background, KEYS[:5]), Mirror(feed, clock=lambda: now[0])
    await holder.publisher.sync()
    holder.task.cancel()
    await mirror.step()
    assert len(mirror) == 5
    now[0] += SILENCE_S + 1
    await mirror.step()
    assert (len(mirror), mirror.owners) == (0, {})


async def test_the_newest_clear_epoch_wins(feed):
    await feed.merge_epochs({"disk": 1_800_000_000_000_001, "dram": 1})
    assert await feed.merge_epochs({"disk": 5, "dram": 2}) == {"disk": 1_800_000_000_000_001, "dram": 2}


@pytest.mark.parametrize("fault", ["flushall", "restart"])
async def test_an_emptied_redis_is_refilled(redis_server, redis_feed, background, fault):
    holder, old_mirror = Holder(redis_feed, background, KEYS[:5]), Mirror(redis_feed)
    background.spawn(old_mirror.run())
    await old_mirror.wait_for(await holder.publisher.sync())
    if fault == "flushall":
        redis.Redis.from_url(redis_server.url).flushall()
    else:
        redis_server.stop()
        assert await holder.publisher.sync() is None
        assert shown(old_mirror) == holder.keys
        await asyncio.to_thread(redis_server.start)
    holder.toggle(KEYS[0])
    new_mirror = Mirror(redis_feed)
    background.spawn(new_mirror.run())
    await eventually(lambda: shown(old_mirror) == shown(new_mirror) == holder.keys)


async def test_junk_in_the_stream_is_skipped(redis_server, redis_feed, background):
    client = redis.Redis.from_url(redis_server.url)
    for junk in ({"update": b"\xff\x00"}, {"update": b"\x90"}, {"other": "field"}):
        client.xadd("kvgrid:1:app:cluster:changes", junk)
    holder, mirror = Holder(redis_feed, background, KEYS[:5]), Mirror(redis_feed)
    background.spawn(mirror.run())
    await mirror.wait_for(await holder.publisher.sync())
    assert shown(mirror) == holder.keys


async def test_a_redis_with_tls_and_a_password_works_and_a_wrong_password_is_named(short_path, background):
    certificate, key = make_certificate(short_path, "127.0.0.1")
    port = free_port()
    options = f"--bind 127.0.0.1 --tls-port {port} --tls-cert-file {certificate} --tls-key-file {key}"
    server = RedisServer(short_path, *options.split(), "--tls-auth-clients", "no", "--requirepass", "p@ss")
    right, wrong = (
        RedisFeed(f"rediss://:{password}@127.0.0.1:{port}?ssl_ca_certs={certificate}", "app", "cluster")
        for password in ("p%40ss", "guess")
    )
    try:
        holder, mirror = Holder(right, background, KEYS[:10]), Mirror(right)
        await holder.publisher.sync()
        await mirror.step()
        assert shown(mirror) == holder.keys
        with pytest.raises(ConnectionError, match="password"):
            await wrong.read(None)
    finally:
        await background.close()
        await asyncio.gather(right.close(), wrong.close())
        server.stop()


class Flaky:
    """Passes calls on to a feed, counts the keys that reach its logs, and fails where a test says so."""

    def __init__(self, feed):
        self.feed, self.faults, self.logged_keys = feed, [], 0

    def __getattr__(self, name):
        return getattr(self.feed, name)

    async def append(self, update, changes=None, log_start=None):
        fault = self.faults.pop() if self.faults else None
        if fault != "request lost":
            self.logged_keys += changes.count
            accepted = await self.feed.append(update, changes, log_start)
        if fault:
            raise ConnectionError(fault)
        return accepted


async def loaded(feed):
    mirror = Mirror(feed)
    await mirror.step()
    return mirror


@pytest.mark.parametrize("fault", ["request lost", "answer lost"])
async def test_a_brief_error_republishes_only_what_changed(feed, background, hurried, fault):
    flaky = Flaky(feed)
    holder = Holder(flaky, background, KEYS[:500])
    before, mirror = await holder.publisher.sync(), await loaded(feed)
    flaky.faults, flaky.logged_keys = [fault], 0
    holder.toggle(KEYS[0])
    assert await holder.publisher.sync() is None
    holder.toggle(KEYS[500])
    after = await holder.publisher.sync()
    await mirror.step()
    assert (after.boot, flaky.logged_keys <= 3, mirror.resyncs) == (before.boot, True, 0)
    assert shown(mirror) == shown(await loaded(feed)) == holder.keys


async def test_changes_that_pile_up_in_an_outage_are_dropped_and_all_is_published_again(
    background, hurried, monkeypatch
):
    monkeypatch.setattr("kvgrid_cache.index.publisher._MAX_BACKLOG_KEYS", 100)
    monkeypatch.setattr("kvgrid_cache.index.publisher._ROOMY_BACKLOG_KEYS", 100)
    feed = Flaky(EmbeddedFeed())
    holder = Holder(feed, background)
    before = await holder.publisher.sync()
    feed.faults = ["request lost"]
    holder.keys.update(KEYS[:5000])
    holder.publisher.note_many(Tier.DISK, b"".join(KEYS[:5000]), True)
    await holder.publisher.wait_for_room()
    assert (await holder.publisher.sync()).boot != before.boot
    assert shown(await loaded(feed)) == holder.keys


async def test_a_log_is_rewritten_so_that_it_stays_short_and_right(feed, background, hurried, monkeypatch):
    monkeypatch.setattr("kvgrid_cache.index.publisher._MIN_REWRITTEN_KEYS", 0)
    monkeypatch.setattr("kvgrid_cache.index.publisher.BATCH_KEYS", 100)
    rng, holder = random.Random(0), Holder(feed, background, KEYS[:300])
    await holder.publisher.sync()
    following, asleep = await loaded(feed), Mirror(feed, lambda update: not 2 < update.version < mark.version)
    for _ in range(40):
        for key in rng.sample(KEYS[:600], 40):
            holder.toggle(key)
        mark = await holder.publisher.sync()
        await following.step()
    await asleep.step()
    log = await feed.read_log(*mark[:2], 0)
    assert (log.starts_over, following.resyncs, asleep.resyncs) == (True, 0, 1)
    assert sum(changes.count for changes in log.entries) < 3 * len(holder.keys)
    assert shown(following) == shown(asleep) == shown(await loaded(feed)) == holder.keys


async def test_a_large_tier_is_taken_in_batches_and_kept_out_of_the_stream(redis_server, redis_feed, background):
    publisher = Publisher(redis_feed, "shard", lambda: ShardInfo("n", "n", 1), lambda: {Tier.DISK: batches()})

    def batches():
        yield b"".join(KEYS[:4000])
        publisher.note(Tier.DISK, KEYS[0], False)
        yield b"".join(KEYS[4000:])

    background.spawn(publisher.run())
    await publisher.sync()
    assert shown(await loaded(redis_feed)) == set(KEYS[1:])
    client = redis.Redis.from_url(redis_server.url)
    assert sum(
        len(value)
        for name in client.keys("*:[cl]*[sg]")
        for _, entry in client.xrange(name)
        for value in entry.values()
    ) < 9 * len(KEYS)


async def test_a_mirror_follows_other_owners_and_shows_what_it_has_while_it_reads_a_log(
    background, hurried, monkeypatch
):
    monkeypatch.setattr("kvgrid_cache.index.embedded_feed.LOG_PAGE_ENTRIES", 1)
    feed, resume = Flaky(EmbeddedFeed()), asyncio.Event()

    async def read_log(owner, boot, after):
        if after:
            await resume.wait()
        return await feed.feed.read_log(owner, boot, after)

    feed.read_log = read_log
    large, mirror = Holder(feed, background, KEYS[:9000]), Mirror(feed)
    background.spawn(mirror.run())
    await eventually(lambda: len(mirror))
    await mirror.wait_for(await Holder(feed, background, KEYS[9000:9001], name="small").publisher.sync())
    large.toggle(next(iter(shown(mirror) & large.keys)))
    mark, complete = await large.publisher.sync(), background.spawn(mirror.wait_until_loaded())
    await asyncio.sleep(0)
    assert (len(mirror), complete.done()) == (4096 + 1, False)
    resume.set()
    await asyncio.gather(complete, mirror.wait_for(mark))
    assert shown(mirror) == {*large.keys, KEYS[9000]}


async def test_twin_keys_are_told_apart():
    mirror = Mirror(EmbeddedFeed())
    await mirror.apply(Update("shard", 1, 1, ShardInfo("n", "n", 1), {Tier.DISK: KEYS[0]}))
    assert mirror.holders(KEYS[0]) and not mirror.holders(twin_key(KEYS[0]))
