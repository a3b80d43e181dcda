"""Routing by prefix to engines that bypass kvgrid's tiers, from their admissions through the index to a router."""

import asyncio
from types import SimpleNamespace

import pytest

from kvgrid.config.settings import CacheSettings
from kvgrid.engine.admission import Admission
from kvgrid.engine.cache_client import CacheClient
from kvgrid.engine.prompts import Hits, IncomingPrompt
from kvgrid.engine.recent_prefixes import RecentPrefixes
from kvgrid.messages import Call
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.index.mirror import Mirror
from kvgrid_router.cost import Candidate, Prompt
from kvgrid_router.loads import LoadBook
from kvgrid_router.router import Router
from tests.support import keys_of

DOCUMENT = keys_of("document", 8)


class Fleet:
    """The replicas `a` and `b`, each with room for 10 chunks."""

    def __init__(self):
        feed = EmbeddedFeed()
        engine = SimpleNamespace(prefill_meter=SimpleNamespace(cost=None))
        self.caches = {name: CacheClient(name, engine, None, CacheSettings(), None, feed, None, 10) for name in "ab"}
        self._mirror = Mirror(feed)

    async def serve(self, replica, keys, reaches_first_token=True):
        admission = Admission(self.caches[replica], Call("POST", "/", [], b"", "acme"), "a reason", lambda: None)
        admission.publish_when_prefilled(keys)
        prompt = await admission.admit(IncomingPrompt(256 * len(keys), 1, 1, None, True, None, None))
        if reaches_first_token:
            prompt.prefilled(Hits(hbm=0, loaded=0))
        admission.close()

    async def route(self, keys):
        """Returns the choice of a gateway that has routed nothing before, and the chunks that it expects there."""
        await asyncio.gather(*(cache.publisher.sync() for cache in self.caches.values()))
        await self._mirror.step()
        router = Router("cache_aware", self._mirror, LoadBook(), always_restore=False)
        decision = router.decide(Prompt(256 * len(keys) + 5, keys, 256), [Candidate("a", "A"), Candidate("b", "B")])
        choice = decision.ranking[0]
        return choice, decision.forecast.estimate_for(choice).hbm_chunks


@pytest.fixture
async def fleet():
    fleet = Fleet()
    yield fleet
    for cache in fleet.caches.values():
        await cache.close()


@pytest.mark.parametrize("replica", "ab")
async def test_a_prompt_goes_to_the_replica_that_has_served_its_prefix(fleet, replica):
    await fleet.serve(replica, DOCUMENT + keys_of("question", 1))
    assert await fleet.route(DOCUMENT + keys_of("another question", 1)) == (replica, 8)


async def test_a_replica_is_credited_with_no_more_than_it_can_hold(fleet):
    await fleet.serve("b", DOCUMENT)
    await fleet.serve("b", keys_of("other", 7))
    await fleet.serve("b", keys_of("refused", 10), reaches_first_token=False)
    assert await fleet.route(DOCUMENT) == ("b", 3)


async def test_a_cleared_replica_holds_a_prefix_only_once_it_has_served_it_again(fleet):
    await fleet.serve("b", DOCUMENT)
    await fleet.caches["b"].forget_hbm()
    assert (await fleet.route(DOCUMENT))[1] == 0
    await fleet.serve("b", DOCUMENT)
    assert await fleet.route(DOCUMENT) == ("b", 8)


def test_a_prefix_that_is_used_again_outlasts_a_newer_one():
    recent = RecentPrefixes(2)
    assert recent.add([b"a"]) + recent.add([b"b"]) + recent.add([b"a"]) == [(b"a", True), (b"b", True)]
    assert recent.add([b"c"]) == [(b"c", True), (b"b", False)]
