import json
import os
import signal

import pytest

from tests.e2e.harness import Client, assert_same, hits, tiers, tokens
from tests.e2e.one_node.conftest import KEYS
from tests.support import wait_for

pytestmark = pytest.mark.e2e


@pytest.fixture
def tenant(grid):
    return {name: Client(grid.url, key) for name, key in KEYS.items()}


@pytest.mark.parametrize("cleared", [(), ("hbm",), ("hbm", "dram")])
def test_a_tenant_hits_only_its_own_prefixes_and_those_it_shares(grid, plain, tenant, cleared):
    prompt, on_one_replica = tokens(520), {"x-kvgrid-replica": grid.replicas()[0]}

    def send(name, **fields):
        grid.flush()
        if cleared:
            grid.clear(*cleared)
        return grid.complete(prompt, headers=on_one_replica | {"x-kvgrid-tenant": name}, **fields)

    tenant["acme"].complete(prompt)
    send("acme")
    strangers = [send("rival"), send("default"), send("small", cache_salt="acme")]
    assert [answer["kvgrid"]["missed"] for answer in strangers] == [{"new": 520}] * 3
    shared = send("partner")
    assert hits(shared) == hits(tenant["rival"].complete(prompt)) == 512
    assert_same(shared, plain.uncached(prompt))


def test_a_quota_holds_a_tenant_to_its_share(grid, tenant):
    prompts = [tokens(2050) for _ in range(6)]
    for prompt in prompts:
        tenant["small"].complete(prompt, max_tokens=1)
        grid.flush()
    held = grid.status()["tenants"]["small"]
    assert (2 << 20 <= held["dram_bytes"] <= 4 << 20, 6 << 20 <= held["disk_bytes"] <= 8 << 20) == (True, True)
    grid.clear("hbm")
    assert hits(tenant["small"].complete(prompts[-1])) == 2048
    assert tenant["small"].complete(prompts[0])["kvgrid"]["missed"] == {"evicted": 2048, "new": 2}


def test_a_prefix_larger_than_its_tenants_dram_comes_back_whole_with_the_same_logprobs(grid, plain, tenant):
    prompt = tokens(3900)  # 15 chunks, of which the quota holds 4
    tenant["tiny"].complete(prompt, max_tokens=1)
    grid.clear("hbm", "dram")
    answer = tenant["tiny"].complete(prompt)
    assert (answer["kvgrid"]["cached"], answer["kvgrid"]["missed"]) == (tiers(disk=3840), {"new": 60})
    assert grid.status()["tenants"]["tiny"]["dram_bytes"] <= 1 << 20
    assert_same(answer, plain.uncached(prompt))


def test_a_purge_reaches_every_tier_of_a_shard_that_was_down(grid, plain, tenant):
    prompt = tokens(800)
    for name in ("acme", "rival"):
        tenant[name].complete(prompt)
    grid.flush()
    (shard,) = grid.status()["shards"]
    os.kill(shard["pid"], signal.SIGKILL)
    assert [part["node"] for part in grid.post("/cache/evict", {"tenant": "acme"})["unreachable"]] == [shard["node"]]
    wait_for(lambda: grid.status()["shards"][0].get("write_slots") == shard["write_slots"] and not grid.busy())
    assert grid.status()["tenants"]["acme"] == {"dram_bytes": 0, "disk_bytes": 0}
    purged, spared = (tenant[name].complete(prompt) for name in ("partner", "rival"))
    assert (purged["kvgrid"]["cached"], spared["kvgrid"]["cached"]) == (tiers(), tiers(disk=768))
    assert_same(spared, plain.uncached(prompt))


def test_a_tenant_has_no_admin_rights_and_a_misspelt_tenant_is_not_purged(grid, tenant):
    assert tenant["acme"].http.post("/cache/evict", json={"tenant": "rival"}).status_code == 403
    refused = grid.http.post("/cache/evict", json={"tenant": "acmee"})
    assert (refused.status_code, "did you mean 'acme'" in json.dumps(refused.json())) == (404, True)
