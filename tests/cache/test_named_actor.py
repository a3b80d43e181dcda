"""Typed calls, against a stand-in for Ray's actor handle."""

import asyncio
from types import SimpleNamespace

import pytest
import ray

from kvgrid_cache.index.embedded_feed import EmbeddedFeed, FeedHost, hosted_feed
from kvgrid_cache.index.feed import ReplicaInfo, Update
from kvgrid_cache.named_actor import NamedActor
from kvgrid_cache.shard.api import shard_actor
from kvgrid_cache.shard.results import FlushResult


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


async def test_the_embedded_feed_is_reached_through_its_hosts_one_method(actor_with):
    embedded = EmbeddedFeed()
    actor_with(feed=lambda method, *arguments: getattr(embedded, method)(*arguments))
    feed = hosted_feed(NamedActor("app:supervisor", FeedHost))
    update = Update("replica", boot=1, version=1, info=ReplicaInfo())
    assert await feed.append(update)
    assert (await feed.read(None)).updates == [update]
