"""The shared server starts on a cache directory that a past release wrote. Later files clear it, so this is first."""

import pytest

from tests.e2e.harness import assert_same, tiers
from tests.e2e.one_node.conftest import RELEASE
from tests.released.stored import recorded

pytestmark = pytest.mark.e2e
RUN = recorded(RELEASE, "cache")


def test_the_directory_opens_with_its_identity_its_chunks_and_its_pin(grid):
    (shard,) = grid.status_at_start["shards"]
    assert (shard["id"], shard["disk"]["chunks"], shard["problems"]) == (RUN["shard"], RUN["chunks"], [])
    assert list(grid.status_at_start["pins"]) == [RUN["pin"]]
    assert shard["disk"]["kept_bytes"] > 0


@pytest.mark.parametrize("sender", RUN["requests"])
def test_what_the_release_stored_hits_from_disk_with_the_logprobs_of_its_run(grid, sender):
    request = RUN["requests"][sender]
    subject = {"request": {"prompt": RUN["prompt"], **request["fields"]}, "tenant": request["tenant"]}
    assert grid.post("/cache/explain", subject)["restorable_tokens"] == 512, "the gateway derives other keys"

    headers = {"x-kvgrid-tenant": request["tenant"]}
    answer = grid.complete(RUN["prompt"], headers=headers, logprobs=5, **request["fields"])
    assert answer["kvgrid"]["cached"] == tiers(disk=512)
    assert_same(answer, request["answer"])
    top_logprobs = answer["choices"][0]["logprobs"]["top_logprobs"]
    expected = request["answer"]["choices"][0]["logprobs"]["top_logprobs"]
    assert top_logprobs == [pytest.approx(of_token, abs=1e-3) for of_token in expected]


def test_what_the_release_stored_is_hidden_from_another_tenant_and_another_salt(grid):
    assert grid.complete(RUN["prompt"], headers={"x-kvgrid-tenant": "rival"})["kvgrid"]["cached"] == tiers()
    assert grid.complete(RUN["prompt"], cache_salt="another")["kvgrid"]["cached"] == tiers()


def test_a_prompt_still_names_the_pin_that_the_release_made_for_it(grid):
    pin = grid.post("/cache/pin", {"request": {"prompt": RUN["prompt"]}, "ttl": 60})["pin"]
    grid.post("/cache/unpin", {"pin": pin})
    assert pin == RUN["pin"]
