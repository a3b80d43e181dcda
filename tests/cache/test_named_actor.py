"""Typed calls, against a stand-in for Ray's actor handle."""

import asyncio
import threading
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
import ray
from ray.exceptions import ActorDiedError, ActorUnavailableError

from kvgrid_cache.index.embedded_feed import EmbeddedFeed, FeedHost, hosted_feed
from kvgrid_cache.index.feed import ReplicaInfo, ShardInfo, Update
from kvgrid_cache.named_actor import NamedActor
from kvgrid_cache.pool import greeting
from kvgrid_cache.shard.api import shard_actor
from kvgrid_cache.shard.results import FlushResult
from tests.support import eventually


@pytest.fixture
def actor_with(monkeypatch):
    def install(**methods):
        handle = SimpleNamespace(**{name: SimpleNamespace(remote=method) for name, method in methods.items()})
        monkeypatch.setattr(ray, "get_actor", lambda name, namespace: handle)

    return install


async def test_a_call_reaches_the_actors_method_of_that_name(actor_with):
    async def flush():
        return FlushResult(dropped=3, mark=None)

    actor_with(flush=flush)
    shard = shard_actor("app", "node").within(None)
    assert (await shard.flush()).dropped == 3
    with pytest.raises(AttributeError):
        shard.flsh()


async def test_a_late_answer_is_a_connection_error(actor_with):
    actor_with(status=asyncio.Event().wait)
    with pytest.raises(ConnectionError, match="app:shard:node did not answer in time"):
        await shard_actor("app", "node").within(0.01).status()


async def test_lookups_that_wait_for_rays_head_hold_one_thread_for_each_name_and_none_of_the_loops(monkeypatch):
    head_is_back = threading.Event()
    asked = []

    def get_actor(name, namespace):
        asked.append(name)
        head_is_back.wait()
        return SimpleNamespace(arena_bytes=SimpleNamespace(remote=AsyncMock(return_value=7)))

    monkeypatch.setattr(ray, "get_actor", get_actor)
    nodes = [str(number) for number in range(40)]
    try:
        for _ in range(3):
            calls = [shard_actor("app", node).within(0.01).arena_bytes() for node in nodes]
            assert {type(error) for error in await asyncio.gather(*calls, return_exceptions=True)} == {ConnectionError}
        await eventually(lambda: len(asked) == len(nodes))
        assert await asyncio.to_thread(len, asked) == len(nodes)
    finally:
        head_is_back.set()
    assert await shard_actor("app", "0").within(None).arena_bytes() == 7


@pytest.mark.parametrize(("error", "answer"), [(ActorUnavailableError("cut off", None), 1), (ActorDiedError(), 2)])
async def test_only_an_actor_that_has_died_is_looked_up_again(actor_with, error, answer):
    actor_with(arena_bytes=AsyncMock(side_effect=[error, 1]))
    shard = shard_actor("app", "node").within(None)
    with pytest.raises(ConnectionError):
        await shard.arena_bytes()
    actor_with(arena_bytes=AsyncMock(return_value=2))
    assert await shard.arena_bytes() == answer


async def test_each_boot_of_a_shard_is_called_until_it_has_answered_once(actor_with, monkeypatch):
    monkeypatch.setattr(greeting, "_INTERVAL_S", 0.001)
    touch = AsyncMock(side_effect=[ActorDiedError(), None, None, None])
    actor_with(touch=touch)
    shard = SimpleNamespace(info=ShardInfo("node", "id", 0), boot=1)
    mirror = SimpleNamespace(owners={"shard": shard, "replica": SimpleNamespace(info=ReplicaInfo(), boot=1)})
    greeter = asyncio.create_task(greeting.greet_shards(mirror, lambda node: shard_actor("app", node)))
    for calls in (2, 3):
        await eventually(lambda calls=calls: touch.await_count >= calls)
        await asyncio.sleep(0.02)
        assert touch.await_count == calls
        shard.boot += 1
    greeter.cancel()


async def test_the_embedded_feed_is_reached_through_its_hosts_one_method(actor_with):
    embedded = EmbeddedFeed()
    actor_with(feed=lambda method, *arguments: getattr(embedded, method)(*arguments))
    feed = hosted_feed(NamedActor("app:supervisor", FeedHost))
    update = Update("replica", boot=1, version=1, info=ReplicaInfo())
    assert await feed.append(update)
    assert (await feed.read(None)).updates == [update]
