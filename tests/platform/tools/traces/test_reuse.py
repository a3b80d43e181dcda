import random
from collections import OrderedDict
from itertools import takewhile

import pytest

from kvgrid.tools.traces.request import Request, chained_ids
from kvgrid.tools.traces.reuse import ReuseTracker
from kvgrid.tools.traces.session import Session, interleave


def branching_requests(seed, count):
    rng = random.Random(seed)
    paths = [[]]
    for _ in range(count):
        base = rng.choice(paths[-40:])
        paths.append(base[: rng.randint(0, len(base) + 5)] + [rng.randrange(3) for _ in range(rng.randrange(5))])
        yield Request(max(0, 16 * len(paths[-1]) - rng.randrange(16)), 1, chained_ids(paths[-1], 0), 16)


def plain_lru(requests, capacity):
    cache = OrderedDict()
    hits = 0
    for request in requests:
        blocks = request.blocks.tolist()
        hits += min(request.prompt_tokens, 16 * len(list(takewhile(cache.__contains__, blocks))))
        for block in reversed(blocks):
            cache[block] = None
            cache.move_to_end(block)
            if len(cache) > capacity:
                cache.popitem(last=False)
    return hits / sum(request.prompt_tokens for request in requests)


@pytest.mark.parametrize("seed", range(3))
def test_one_pass_gives_what_an_lru_cache_of_each_capacity_would_hit(seed):
    requests = list(branching_requests(seed, 2500))
    reuse = ReuseTracker()
    for request in requests:
        reuse.add(request)
    for capacity in (0, 1, 7, 30, 200, reuse.distinct_blocks):
        assert reuse.hit_rates()[capacity] == pytest.approx(plain_lru(requests, capacity))


def test_a_session_gives_back_the_blocks_it_was_given():
    requests = list(branching_requests(0, 300))
    assert [r.blocks.tolist() for r in Session("s", requests)] == [r.blocks.tolist() for r in requests]


def test_a_session_ends_before_its_first_request_that_is_too_long():
    session = Session("s", [Request(tokens, 5, chained_ids([], 0), 64) for tokens in (10, 20, 60, 10)])
    assert [len(session.within(limit)) for limit in (14, 25, 64, 65, None)] == [0, 2, 2, 4, 4]


def test_a_session_that_ends_gives_its_place_in_the_pool_to_the_next():
    assert "".join(interleave(["a", "bbb", "", "cc", "d"], 2)) == "abcbcbd"
