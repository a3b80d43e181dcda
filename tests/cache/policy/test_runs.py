from collections import Counter

import pytest

from kvgrid_cache.policy.homes import Home, choose_homes
from kvgrid_cache.policy.runs import Runs, Stripes, Whereabouts
from kvgrid_cache.types.keys import NO_PARENT
from tests.support import keys_of

HOMES = [Home(f"node {number}", f"{number:02}", 1) for number in range(40)]


class Shards:
    """Shards that place chunks, and an index that shows each one at once."""

    def __init__(self, homes=HOMES):
        self.stripes, self.nodes, self.arenas, self.clock = Stripes(homes), {}, Counter(), 0

    def new_shard(self):
        return Runs(lambda key: Whereabouts(self.nodes.get(key, ()), self.arenas[key]))

    def store(self, keys, shard=None, copies=1, is_usable=lambda _: True, same_request=False):
        """Returns the nodes of the chunks that were new."""
        shard, placed = shard or self.new_shard(), set()
        self.clock += not same_request
        for parent, key in zip([NO_PARENT, *keys], keys, strict=False):
            if key not in self.nodes:
                self.nodes[key] = shard.place(self.stripes, key, parent, self.clock, copies, is_usable)
                placed.update(self.nodes[key])
        return placed


def test_a_conversation_stays_on_four_nodes_though_it_moves_and_its_last_chunks_are_rewritten():
    shards, keys, nodes = Shards(), [], set()
    for turn in range(30):
        if turn % 3 == 0:
            shard = shards.new_shard()
        keys = keys[:-1] + keys_of(turn, 3)
        nodes |= shards.store(keys, shard)
    assert len(nodes) == 4


@pytest.mark.parametrize("on_one_node", [True, False])
def test_the_conversations_after_one_system_prompt_are_spread_over_the_pool(on_one_node):
    shards, preamble = Shards(), keys_of("preamble", 4)
    shard = shards.new_shard() if on_one_node else None
    for session in range(100):
        assert len(shards.store(preamble + keys_of(session, 8), shard)) <= 4
        shards.arenas[preamble[-1]] += not on_one_node
    assert max(Counter(node for (node,) in shards.nodes.values()).values()) < 2.5 * 800 / 40


def test_all_kv_groups_of_a_request_share_a_stripe():
    shards = Shards()
    shard, full = shards.new_shard(), keys_of("full", 20)
    nodes = shards.store(full[:10], shard) | shards.store(keys_of("second", 10), shard, same_request=True)
    nodes |= shards.store(full, shard)
    for parent, key in zip(keys_of("not stored", 5), keys_of("state", 5), strict=True):
        nodes.update(shard.place(shards.stripes, key, parent, shards.clock, 1, lambda _: True))
    assert len(nodes) == 4


def test_each_node_gets_its_weights_share():
    weights = [1, 1, 1, 1, 1, 2, 3, 10, 0]
    shards = Shards([home._replace(weight=weight) for home, weight in zip(HOMES, weights, strict=False)])
    for name in range(1500):
        shards.store(keys_of(name, 2))
    counts = Counter(node for (node,) in shards.nodes.values())
    assert [counts[home.node] for home in HOMES[:9]] == pytest.approx([150 * weight for weight in weights], rel=0.25)


@pytest.mark.parametrize("copies", [2, 6])
def test_copies_go_to_different_usable_nodes(copies):
    shards = Shards()
    shards.store(keys_of("prefix", 10), copies=copies, is_usable=lambda node: node[-1] in "0123")
    assert {len(set(nodes)) for nodes in shards.nodes.values()} == {copies}
    assert {node[-1] for nodes in shards.nodes.values() for node in nodes} <= set("0123")


def test_a_prefix_that_was_scattered_goes_on_beside_its_last_chunk():
    shards, keys = Shards(), keys_of("prefix", 60)
    shards.nodes = {key: choose_homes(key, HOMES, 1) for key in keys[:20]}
    nodes = shards.store(keys)
    assert len(nodes) == 4 and shards.nodes[keys[19]][0] in nodes


@pytest.mark.parametrize("count", [0, 1, 7])
def test_a_small_pool_is_one_stripe(count):
    assert len(Shards(HOMES[:count]).store(keys_of("prefix", 60))) == count


@pytest.mark.parametrize("weights", [(1, 1, 1), (1, 2, 5, 8)])
def test_no_node_gets_more_than_four_chunks_over_its_share_of_one_shards_writes(weights):
    for seed in range(20):
        shards = Shards([Home(f"node {n}", f"{seed} {n}", weight) for n, weight in enumerate(weights)])
        shard = shards.new_shard()
        for name in range(40):
            shards.store(keys_of(name, 8), shard)
        counts = Counter(node for (node,) in shards.nodes.values())
        assert all(counts[f"node {n}"] <= 320 * weight / sum(weights) + 4 for n, weight in enumerate(weights))
