"""Release f25a8d7 and this one share a Redis during an update. Its format is written out here, with no code of ours."""

import asyncio

import msgspec
import pytest
import redis

from kvgrid_cache.index.feed import GatewayInfo, Load, ReplicaInfo, ShardInfo
from kvgrid_cache.index.mirror import Mirror
from kvgrid_cache.index.publisher import Publisher
from kvgrid_cache.index.redis_feed import RedisFeed
from kvgrid_cache.types.chunk import Tier
from tests.support import keys_of, wait_for

KEYS = keys_of("released", 6000)
PREFIX = "kvgrid:1:app:cluster"
RELEASED_ACL = "+multi +exec +incrby +xadd +sadd +srem +expire +xread +get +sscan +zadd +zrange +select"
SHARD = {"type": "shard", "node": "n", "shard": "id", "disk_bytes": 5, "rates": {"disk": 1e9}}
REPLICA = {"type": "replica", "prefill": {"seconds_per_token": 1e-4, "doubling_tokens": 9}, "load_rate": None}
GATEWAY = {"type": "gateway", "loads": {"r": [0.5, 1, 2.0]}, "homes": {}}


@pytest.fixture
def client(redis_server):
    return redis.Redis.from_url(redis_server.url)


@pytest.fixture
async def feed(redis_server):
    feed = RedisFeed(redis_server.url, "app", "cluster")
    yield feed
    await feed.close()


def publish_as_released(client, owner, info, added=(), removed=(), tier="disk"):
    name = f"{PREFIX}:{owner}:7"
    update = {"owner": owner, "boot": 7, "version": client.incr(f"{name}:version"), "info": info, "sent_at": 1.0}
    for member, keys, change_set in (("added", added, client.sadd), ("removed", removed, client.srem)):
        update[member] = {tier: b"".join(keys)} if keys else {}
        if keys:
            change_set(f"{name}:{tier}", *keys)
    client.xadd(f"{PREFIX}:changes", {"update": msgspec.msgpack.encode(update)})


def shown(mirror):
    return [key for key in KEYS if mirror.holders(key)]


async def test_an_acl_with_only_its_commands_and_keys_is_enough(client, redis_server, open_feed, background, hurried):
    client.execute_command("ACL", "SETUSER", "user", "on", ">hunter2", "~kvgrid:1:app:*", *RELEASED_ACL.split())
    feed = open_feed(f"unix://user:hunter2@{redis_server.socket}?db=0")
    feed._read_wait_s = 0.001
    publish_as_released(client, "shard:n", SHARD, KEYS[:5])
    client.delete(f"{PREFIX}:changes")
    publish_as_released(client, "shard:n", SHARD)
    publisher = Publisher(feed, "new", ReplicaInfo, lambda: {Tier.HBM: KEYS[5:]})
    task = background.spawn(publisher.run())
    mark = await publisher.sync()
    task.cancel()
    await asyncio.wait([task])
    mirror = Mirror(feed)
    for _ in range(2):  # the second read finds nothing new
        await mirror.step()
    assert (mark is not None, shown(mirror)) == (True, KEYS)
    await publisher.leave()
    await mirror.step()
    assert (shown(mirror), await feed.merge_epochs({"disk": 1})) == (KEYS[:5], {"disk": 1})


async def test_its_clears_are_honoured(client, feed):
    client.zadd("kvgrid:1:app:epochs", {"disk": 1_790_000_000_000_001, "tenant:00ff": 5})
    assert await feed.merge_epochs({"disk": 3}) == {"disk": 1_790_000_000_000_001, "tenant:00ff": 5}


async def test_its_owners_are_loaded_and_followed(client, feed):
    publish_as_released(client, "shard:n", SHARD, KEYS[:5000])
    client.delete(f"{PREFIX}:changes")
    publish_as_released(client, "shard:n", SHARD)
    publish_as_released(client, "r", REPLICA, KEYS[5000:5010], tier="hbm")
    publish_as_released(client, "gateway:g", GATEWAY)
    mirror = Mirror(feed)
    await mirror.step()
    assert shown(mirror) == KEYS[:5010]
    assert mirror.owners["gateway:g"].info == GatewayInfo({"r": Load(0.5, 1, 2.0)})
    publish_as_released(client, "shard:n", SHARD, KEYS[5010:], removed=KEYS[:10])
    await mirror.step()
    assert (shown(mirror), mirror.resyncs) == (KEYS[10:], 1)


async def test_an_owner_that_changes_while_its_sets_are_read_is_read_only_once(client, feed, monkeypatch):
    publish_as_released(client, "shard:n", SHARD, KEYS[:5])
    client.delete(f"{PREFIX}:changes")
    publish_as_released(client, "shard:n", SHARD)
    mirror, read_log, reads = Mirror(feed), feed.read_log, []

    async def read_while_it_changes(*arguments):
        reads.append(await read_log(*arguments))
        if len(reads) == 1:
            publish_as_released(client, "shard:n", SHARD, KEYS[5:6], removed=KEYS[:1])
            await mirror._read_updates()
        return reads[-1]

    monkeypatch.setattr(feed, "read_log", read_while_it_changes)
    await mirror.step()
    assert (shown(mirror), len(reads)) == (KEYS[1:6], 1)


@pytest.mark.parametrize(
    ("info", "released"),
    [
        (ShardInfo("n", "id", 5, {"disk": 1e9}), SHARD),
        (ReplicaInfo(), REPLICA | {"prefill": None}),
        (GatewayInfo({"r": Load(0.5, 1, 2.0)}), GATEWAY),
    ],
    ids=["shard", "replica", "gateway"],
)
async def test_its_mirrors_can_follow_our_owners(client, feed, info, released):
    """They ignore members that they do not know, and take in an owner once Redis has its version."""
    publisher = Publisher(feed, "new", lambda: info, lambda: {Tier.DRAM: KEYS[:2]})
    task = asyncio.create_task(publisher.run())
    mark = await publisher.sync()
    task.cancel()
    update = msgspec.msgpack.decode(client.xrange(f"{PREFIX}:changes")[0][1][b"update"])
    expected = {"owner": "new", "boot": mark.boot, "version": 1, "added": {"dram": KEYS[0] + KEYS[1]}, "removed": {}}
    assert update.items() >= expected.items()
    assert update["info"].items() >= released.items()
    assert int(client.get(f"{PREFIX}:new:{mark.boot}:version")) == mark.version


@pytest.mark.parametrize("loss", ["all its sets", "a set that it has begun again"])
async def test_an_owner_whose_set_was_evicted_is_made_to_publish_again(redis_server, open_feed, client, feed, loss):
    """It starts a new boot when INCR gives another version than its own."""
    publish_as_released(client, "shard:n", SHARD, KEYS[:5])
    client.delete(f"{PREFIX}:changes")
    client.expire(f"{PREFIX}:shard:n:7:disk", 60)
    client.config_set("maxmemory-policy", "volatile-lru")
    client.config_set("maxmemory", 1)
    wait_for(lambda: not client.exists(f"{PREFIX}:shard:n:7:disk"), pause_s=0.01)
    client.config_set("maxmemory", 0)
    publish_as_released(client, "shard:n", SHARD, [] if loss == "all its sets" else KEYS[5:6])
    mirror = Mirror(feed)
    await mirror.step()
    assert not mirror.owners
    assert client.incr(f"{PREFIX}:shard:n:7:version") == 1

    client.sadd(f"{PREFIX}:shard:n:7:disk", *KEYS[:6])
    other = open_feed(redis_server.url)
    for _ in range(2):  # at most one more repair follows from the same evictions
        client.set(f"{PREFIX}:shard:n:7:version", 2)
        page = await other.read_log("shard:n", 7, 0)
    assert sum(changes.count for changes in page.entries) == 6
