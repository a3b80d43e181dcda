from kvgrid.gateway.attempt import Attempt
from kvgrid.gateway.tenant_backlogs import TenantBacklogs
from kvgrid.messages import Share
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.index.mirror import Mirror
from kvgrid_router.cost import Candidate, Prompt
from kvgrid_router.loads import LoadBook
from kvgrid_router.router import Router
from kvgrid_router.serve_adapter import Preference
from tests.router.test_router import Cluster, prompt_of
from tests.support import keys_of


def test_a_router_that_raises_leaves_the_choice_to_serve(monkeypatch):
    router = Router("cache_aware", Mirror(EmbeddedFeed()), LoadBook(), always_restore=False)
    monkeypatch.setattr(router, "decide", lambda *_, **__: 1 / 0)
    attempt = Attempt(router, Prompt(10), [Candidate("a", "A")], None)
    assert attempt.preference == Preference([], strict=False)
    attempt.sent_to("a")
    attempt.prefilled()
    attempt.finished()
    assert router.loads.own()["a"].active == 0


async def test_a_flood_that_a_tenant_would_pass_does_not_send_it_away_from_its_cache():
    cluster = await Cluster().start()
    document = keys_of("document", 100)
    await cluster.publish("a", hbm=document)
    backlogs = TenantBacklogs()
    flood = [
        Attempt(cluster.router, prompt_of(keys_of(number, 100)), cluster.candidates[:1], "a", backlogs, Share("flood"))
        for number in range(8)
    ]

    def choice_for(share):
        attempt = Attempt(cluster.router, prompt_of(document), cluster.candidates, None, backlogs, share)
        attempt.finished()
        return attempt.preference.ranking[0]

    assert [choice_for(share) for share in (Share("light"), Share("flood"), Share("low", -1))] == ["a", "b", "b"]
    for attempt in flood:
        attempt.prefilled()
        attempt.finished()
    assert backlogs.queue_share(Share("light")) == 1
