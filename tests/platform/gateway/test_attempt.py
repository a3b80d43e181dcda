from kvgrid.gateway.attempt import Attempt
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.index.mirror import Mirror
from kvgrid_router.cost import Candidate, Prompt
from kvgrid_router.loads import LoadBook
from kvgrid_router.router import Router
from kvgrid_router.serve_adapter import Preference


def test_a_router_that_raises_leaves_the_choice_to_serve(monkeypatch):
    router = Router("cache_aware", Mirror(EmbeddedFeed()), LoadBook(), always_restore=False)
    monkeypatch.setattr(router, "decide", lambda *_: 1 / 0)
    attempt = Attempt(router, Prompt(10), [Candidate("a", "A")], None)
    assert attempt.preference == Preference([], strict=False)
    attempt.sent_to("a")
    attempt.prefilled()
    attempt.finished()
    assert router.loads.own()["a"].active == 0
