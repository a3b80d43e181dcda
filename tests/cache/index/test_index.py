import asyncio
import random
import subprocess

import pytest
import redis

from kvgrid.tools.up.processes import free_port
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.index.feed import ShardInfo, Update
from kvgrid_cache.index.mirror import SILENCE_S, Mirror
from kvgrid_cache.index.publisher import Publisher
from kvgrid_cache.index.redis_feed import RedisFeed
from kvgrid_cache.tasks import Background
from kvgrid_cache.types.chunk import Tier
from tests.support import RedisServer, eventually, keys_of

KEYS = keys_of("index", 10000)


class Holder:
    def __init__(self, feed, background, keys=(), name="shard"):
        self.keys = set(keys)
        self.publisher = Publisher(feed, name, lambda: ShardInfo(name, name, 1), lambda: {Tier.DISK: self.keys})
        self.task = background.spawn(self.publisher.run())

    def toggle(self, key):
        self.keys ^= {key}
        self.publisher.note(Tier.DISK, key, key in self.keys)


def shown(mirror):
    return {key for key in KEYS if mirror.holders(key)}


@pytest.fixture
async def background():
    tasks = Background()
    yield tasks
    await tasks.close()


@pytest.fixture
async def redis_feed(redis_server):
    feed = RedisFeed(redis_server.url, "app", "cluster")
    yield feed
    await feed.close()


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
    certificate, key, port = short_path / "cert.pem", short_path / "key.pem", free_port()
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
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
