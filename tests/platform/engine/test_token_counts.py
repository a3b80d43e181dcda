import pytest

from kvgrid.engine.prompts import AdmittedPrompt, Hits
from kvgrid.engine.token_counts import count_tokens
from kvgrid.messages import Geometry
from kvgrid_cache.client.params import CacheParams
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.groups import Groups
from kvgrid_cache.types.protocol import Shortfall, Staged

DRAM = Tier.DRAM
DISK = Tier.DISK
REMOTE = Tier.REMOTE


def counted(hits, tiers, matched_length, evicted=0, shortfall=None, front=range(0), windows=(None,), first=0):
    """Of a prompt of 450 tokens, in chunks of 100."""
    staged = Staged(1, 1, 0, 0, tiers, first, matched_length, evicted, shortfall=shortfall) if tiers else None
    prompt = AdmittedPrompt(tokens=450, cache_params=CacheParams(b"", b"", [], staged), front=front)
    prompt.prefilled(Hits(*hits))
    cached, missed = count_tokens(prompt, Geometry(b"", 10, 100, 1, Groups(windows)))
    assert cached.total() + missed.total() == 450
    return dict(cached), dict(missed)


def test_hits_go_by_tier_and_misses_by_reason():
    assert counted((30, 170), [DRAM, DISK, REMOTE, None], 3, 1, Shortfall.DEADLINE) == (
        {"hbm": 30, "dram": 70, "disk": 100},
        {"deadline": 100, "evicted": 100, "new": 50},
    )


@pytest.mark.parametrize(
    ("tiers", "missed"), [([DRAM] * 4, {"lost": 400, "new": 50}), ([], {"shard_unavailable": 450})]
)
def test_a_load_that_failed_is_no_hit(tiers, missed):
    assert counted((0, 0), tiers, 4) == ({}, missed)


@pytest.mark.parametrize("hits", [(200, 200), (130, 270), (0, 400)])
def test_the_front_of_a_split_is_no_hit_even_if_it_was_evicted_and_loaded(hits):
    assert counted(hits, [DISK] * 4, 4, 0, Shortfall.SPLIT, range(200)) == ({"disk": 200}, {"split": 200, "new": 50})


def test_a_state_counts_for_the_chunk_that_it_ends_and_its_absence_has_a_name():
    tiers = [None, DRAM, REMOTE, DRAM, None, DRAM, None, None]
    assert counted((0, 200), tiers, 2, windows=(1, None)) == (
        {"dram": 100, "remote": 100},
        {"no_state": 100, "new": 150},
    )


def test_what_vllms_own_connector_loads_is_counted():
    prompt = AdmittedPrompt(tokens=450)
    prompt.prefilled(Hits(hbm=100, loaded=300))
    assert count_tokens(prompt, None) == ({"hbm": 100, "dram": 300}, {"bypassed": 50})


def test_the_rest_of_a_chunk_whose_front_is_in_hbm_is_not_lost():
    assert counted((130, 0), [DRAM, DRAM, None, None], 2) == ({"hbm": 130}, {"new": 320})
    assert counted((100, 0), [DRAM, DRAM, None, None], 2) == ({"hbm": 100}, {"lost": 100, "new": 250})


def test_a_chunk_that_only_hbm_had_is_evicted_and_so_are_those_behind_it():
    assert counted((100, 0), [None, None, DRAM, None], 3, first=2) == ({"hbm": 100}, {"evicted": 200, "new": 150})
