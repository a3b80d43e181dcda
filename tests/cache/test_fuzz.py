"""Damaged slot files, manifests and index records give an error or a miss."""

import random
from collections import Counter

import msgspec
import pytest
import redis

from kvgrid_cache.index.feed import GatewayInfo, Load, ReplicaInfo, ShardInfo, Update
from kvgrid_cache.index.mirror import Mirror
from kvgrid_cache.index.redis_feed import RedisFeed
from kvgrid_cache.policy.homes import Home, choose_homes
from kvgrid_cache.types.chunk import PAGE_BYTES, Tier
from kvgrid_cache.types.rates import PrefillCost
from kvgrid_router.cost import Candidate, Prompt
from kvgrid_router.loads import LoadBook
from kvgrid_router.router import Router
from tests.fuzz import mutate
from tests.support import MIB, get, keys_of, put

KEYS, SMALL = keys_of("fuzz", 6), 4000
BUDGETS = {"dram": MIB // 8, "disk": MIB}


async def test_damaged_cache_files_never_crash_a_shard_or_give_a_wrong_hit(stores, tmp_path):
    rng, store, outcomes = random.Random(0), await stores(**BUDGETS), Counter()
    await put(store, KEYS, SMALL)
    await store.flush()
    starts = [store.disk.find(key)[1].offset for key in KEYS]
    files = [tmp_path / "a" / name for name in ("chunks.kvg", "manifest.kvg")]
    slots, manifest = (path.read_bytes() for path in files)
    for _ in range(200):
        damaged, at = bytearray(slots), rng.choice([0, *starts])
        match kind := rng.choice(("header", "payload", "swap", "shift", "manifest")):
            case "header" | "payload":
                at += PAGE_BYTES * (kind == "payload")
                damaged[at : at + 132] = mutate(damaged[at : at + 132], rng).ljust(132)[:132]
            case "swap":  # a whole, valid record or its payload, written to the wrong place
                source, skip = rng.choice(starts), rng.choice((0, PAGE_BYTES))
                damaged[at + skip : at + 2 * PAGE_BYTES] = slots[source + skip : source + 2 * PAGE_BYTES]
            case "shift":
                damaged = mutate(slots, rng)
        files[0].write_bytes(damaged)
        files[1].write_bytes(mutate(manifest, rng) if kind == "manifest" else manifest)
        store = await stores(**BUDGETS)
        outcomes[len((await get(store, KEYS, SMALL)).offsets)] += 1  # `get` checks every byte of a hit
        assert not (await get(store, keys_of("never stored", 2), SMALL)).offsets
    assert set(outcomes) == set(range(7))


@pytest.mark.parametrize("seed", range(2))
async def test_damaged_index_records_never_crash_the_mirror_or_the_router(redis_server, seed):
    rng, feed = random.Random(seed), RedisFeed(redis_server.url, "app", "cluster")
    mirror, client, seen = Mirror(feed), redis.Redis.from_url(redis_server.url), set()
    router = Router("cache_aware", mirror, LoadBook(), always_restore=False)
    mirror.on_info = lambda owner: seen.add(owner.name)
    infos = {
        "shard:node": ShardInfo("node", "id", 100, {"disk": 1e9, "remote": 1e8}),
        "replica": ReplicaInfo(PrefillCost(1e-4, 1000), 1e9),
        "gateway": GatewayInfo({"replica": Load(0.5, 1, 1.0)}, {"model": [(KEYS[0], "replica")]}),
    }
    for boot in range(600):
        for name, info in infos.items():
            record = msgspec.msgpack.encode(Update(name, boot, 1, info, dict.fromkeys(Tier, b"".join(KEYS[:2]))))
            client.xadd("kvgrid:1:app:cluster:changes", {"update": mutate(record, rng)})
        await mirror.step()
        ranking = router.decide(Prompt(2000, KEYS, 256, 1000), [Candidate("replica", "node")]).ranking
        shards = [owner.info for owner in mirror.owners.values() if isinstance(owner.info, ShardInfo)]
        choose_homes(KEYS[0], [Home(info.node, info.shard, info.disk_bytes) for info in shards], 1)
        assert ranking == ["replica"]
        assert not any(map(mirror.holders, KEYS[2:]))
    await feed.close()
    assert seen > infos.keys()  # some damaged records were readable, and were applied
