"""Publishers, mirrors and stored responses behind a real sentinel."""

import asyncio
from contextlib import aclosing

import pytest

from kvgrid.responses.records import Record, Terms
from kvgrid.responses.redis_records import RedisRecords
from kvgrid.tools.doctor.redis_check import check_redis
from kvgrid_cache.index.mirror import Mirror
from tests.cache.index.holders import KEYS, Holder, shown
from tests.redis_failover import SERVICE, RedisWithSentinel
from tests.support import eventually


@pytest.fixture
def servers(short_path, request):
    uses_tls = getattr(request, "param", None) == "TLS"
    servers = RedisWithSentinel(short_path, password="hunter2", sentinel_password="hunter3", tls=uses_tls)
    yield servers
    servers.stop()


async def test_the_primary_is_found_past_a_server_that_is_no_sentinel_and_then_kept(servers, open_feed, background):
    url = servers.url.replace("@", f"@127.0.0.1:{servers.replica_port},").replace(SERVICE, f"{SERVICE}/3")
    feed = open_feed(url)
    holder = Holder(feed, background, KEYS[:5])
    assert await holder.publisher.sync()
    assert servers.primary.info("keyspace").keys() == {"db3"}

    for wrong_url, reason in [
        (servers.url.replace("hunter2", "hunter4"), "^Redis wants another user or password$"),
        (servers.url.replace("hunter3", "hunter4"), "a sentinel wants another user or password$"),
        (servers.url.replace(SERVICE, "other"), "a sentinel knows no primary called 'other'$"),
    ]:
        with pytest.raises(ConnectionError, match=reason):
            await open_feed(wrong_url).merge_epochs({})

    finding = await asyncio.to_thread(check_redis, url)
    assert finding.status == "warning" and f"works, but at 127.0.0.1:{servers.replica_port} " in finding.message

    servers.stop_sentinel()
    feed._client._sentinels.doubt()
    assert await feed.merge_epochs({"dram": 1}) == {"dram": 1}


@pytest.mark.long
@pytest.mark.parametrize(("servers", "kill"), [("TLS", True), ("TCP", False)], indirect=["servers"])
async def test_all_follow_two_failovers_that_lose_the_last_writes(servers, open_feed, background, kill):
    holder = Holder(open_feed(servers.url), background, KEYS[:100])
    mirrors = [Mirror(open_feed(servers.url))]
    background.spawn(mirrors[0].run())
    for round_number in range(2):
        await holder.publisher.sync()
        await asyncio.to_thread(servers.cut_replication)
        holder.toggle(KEYS[200 + round_number])
        await eventually(lambda: shown(mirrors[0]) == holder.keys)

        await asyncio.to_thread(servers.fail_over, kill)
        holder.toggle(KEYS[round_number])
        mirrors.append(Mirror(open_feed(servers.url)))
        background.spawn(mirrors[-1].run())
        await eventually(lambda: all(shown(mirror) == holder.keys for mirror in mirrors))


@pytest.mark.long
async def test_stored_responses_follow_a_failover_and_a_lost_purge_holds(servers):
    terms = Terms(1_800_000_000_000, 3_600_000, 1 << 20)
    async with aclosing(RedisRecords(servers.url, "app", 30)) as records:
        for tenant in ("kept", "purged"):
            await records.put(terms, tenant, Record("name", "", b"turn", b"response"), terms.now_ms)
        servers.cut_replication()
        await records.purge(terms, "purged")
        await asyncio.to_thread(servers.fail_over)
        await records.trim(terms)
        assert [await records.response(terms, tenant, "name") for tenant in ("kept", "purged")] == [b"response", None]
