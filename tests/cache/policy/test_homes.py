from collections import Counter

import pytest

from kvgrid_cache.policy.homes import Home, choose_homes
from tests.support import keys_of


def test_homes_are_chosen_by_weight_and_a_new_node_takes_only_its_share():
    homes, keys = [Home("a", "1", 100), Home("b", "2", 300), Home("c", "3", 0)], keys_of("many", 4000)
    before = [choose_homes(key, homes, 1)[0] for key in keys]
    assert Counter(before) == {"a": pytest.approx(1000, rel=0.1), "b": pytest.approx(3000, rel=0.1)}
    after = [choose_homes(key, [*homes, Home("d", "4", 400)], 1)[0] for key in keys]
    assert {new for old, new in zip(before, after, strict=True) if new != old} == {"d"}
