from unittest.mock import AsyncMock, Mock

import pytest

from kvgrid.config.settings import CacheSettings
from kvgrid.messages import Call, to_rank
from kvgrid.replica import ranks as ranks_module
from kvgrid.replica.ranks import Ranks
from kvgrid_cache.client.spanned_link import Part
from kvgrid_cache.index.embedded_feed import EmbeddedFeed

CALL = Call("POST", "/", [], b"", "acme")


@pytest.fixture
async def ranks():
    """Two ranks on two nodes, of an engine that bypasses the cache."""
    places = [Mock(node=number, engine=number, parts=[Part("\0none", 0)]) for number in range(2)]
    engines = [Mock(reset_hbm=AsyncMock(return_value=True), prefill_meter=Mock(cost=None)) for _ in places]
    engine = Mock(geometry=None, routing=Mock(capacity=8), places=places, llm=Mock(ranks=engines))
    ranks = Ranks("r", engine, ["a", "b"], CacheSettings(), Mock(open=EmbeddedFeed), None)
    yield ranks
    await ranks.close()


async def test_a_call_gets_the_rank_that_it_names_or_else_the_least_busy(ranks):
    ranks.all[0].cache.open_calls = 1
    assert ranks.choose(CALL)[:2] == (1, "b")
    assert ranks.choose(to_rank(CALL, 0))[:2] == (0, "a")
    assert [mark.owner for mark in await ranks.sync()] == ["r.0", "r.1"]


async def test_a_rank_that_is_loading_makes_no_other_reset_again(ranks, monkeypatch):
    monkeypatch.setattr(ranks_module, "_RESET_RETRY_S", 0)
    for rank in ranks.all:
        rank.cache.assume_held([bytes(32)])
    ranks.all[1].engine.reset_hbm.side_effect = [RuntimeError("a load is in flight"), False, True]
    await ranks.clear_hbm()
    assert [(rank.engine.reset_hbm.call_count, rank.cache.hbm) for rank in ranks.all] == [(1, set()), (3, set())]


async def test_a_refused_reset_has_the_rank_give_up_its_transfers(ranks, monkeypatch):
    monkeypatch.setattr(ranks_module, "_RESET_RETRY_S", 0)
    ranks._uses_cache = True
    for rank in ranks.all:
        rank.engine.control = AsyncMock()
    ranks.all[1].engine.reset_hbm.side_effect = [False, True]
    await ranks.clear_hbm()
    assert [rank.engine.control.give_up_transfers.await_count for rank in ranks.all] == [0, 1]
