from types import SimpleNamespace

from kvgrid.gateway.admin.explain import locate_chunks, stretches
from kvgrid_cache.index.embedded_feed import EmbeddedFeed
from kvgrid_cache.index.mirror import Mirror
from kvgrid_cache.shard.results import SurveyResult
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.groups import Groups
from tests.support import keys_of


def test_a_chunk_that_shards_can_fetch_and_no_node_holds_is_shown_in_the_shared_tier():
    tiers = {"a": [Tier.DISK, Tier.REMOTE, None], "b": [Tier.REMOTE, Tier.REMOTE, None]}
    surveys = [SurveyResult(node, SimpleNamespace(tiers=tiers[node])) for node in tiers]
    places = locate_chunks(keys_of("prefix", 3), Mirror(EmbeddedFeed()), surveys)
    shown = stretches(places, SimpleNamespace(groups=Groups(), chunk_tokens=16))
    assert [stretch["held_by"] for stretch in shown] == [[{"tier": "disk", "node": "a"}], [{"tier": "remote"}], []]
