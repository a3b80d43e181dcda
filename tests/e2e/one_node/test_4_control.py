"""`kvgrid cache` and `kvgrid status`, run as an operator would."""

import json
import re
import subprocess
import time

import pytest

from tests.e2e.harness import BIN, assert_same, hits, tiers, tokens
from tests.support import wait_for

pytestmark = pytest.mark.e2e


@pytest.fixture
def run(grid, tmp_path):
    def run(*arguments, requests=(), fails=False):
        (tmp_path / "file").write_text("".join(json.dumps(request) + "\n" for request in requests))
        command = [BIN / "kvgrid", *arguments, "--url", grid.url, "--admin-key", grid.key]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert result.returncode == fails, result.stderr
        return result.stdout + result.stderr

    return run


def test_explain_says_where_a_prefix_lies_and_where_it_would_go(grid, run):
    prompt, replica = tokens(1100), grid.replicas()[1]
    grid.complete(prompt[:800], replica)
    run("cache", "clear", "HBM", "dram")
    grid.complete(prompt[:300], replica)
    run("cache", "flush")
    answer = json.loads(run("cache", "explain", "file", "--json", requests=[{"prompt": prompt}]))
    stretches = [(each["end"], [place["tier"] for place in each["held_by"]]) for each in answer["prefix"]]
    assert stretches == [(256, ["hbm", "dram"]), (768, ["disk"]), (1024, [])]
    assert (answer["restorable_tokens"], answer["route"]["replica"]) == (768, replica)
    assert f"It would go to {replica}: " in run("cache", "explain", "file", requests=[{"prompt": prompt}])
    served = grid.complete(prompt)["kvgrid"]
    assert (served["replica"], served["cached"]) == (replica, tiers(hbm=288, disk=768 - 288))


def test_warm_stores_each_request_of_a_file_and_names_those_it_could_not(grid, plain, run):
    prompt, chat = tokens(600), {"messages": [{"role": "user", "content": str(tokens(90))}], "stream": True}
    message = {"url": "/v1/messages", "body": chat | {"model": "tiny", "system": "Be brief.", "max_tokens": 9}}
    requests = [{"prompt": prompt, "n": 3}, {"prompt": [10**7]}, chat, message, {"input": str(tokens(90))}]
    output = run("cache", "warm", "file", requests=requests, fails=True)
    assert ("Warmed 4 requests" in output, "file, line 2: " in output, "5 of 5" in output) == (True, True, True)
    grid.clear("hbm", "dram")
    answer = grid.complete(prompt)
    assert answer["kvgrid"]["cached"] == tiers(disk=512)
    assert_same(answer, plain.uncached(prompt))
    assert hits(grid.post("/v1/chat/completions", chat | {"stream": False, "max_tokens": 1})) >= 512


def test_a_pinned_prefix_survives_ten_times_its_tenants_capacity_until_it_expires(grid, plain, run):
    """The tenant's quota of 8 MiB stands in for a small cache."""
    pinned, control, small = tokens(520), tokens(520), {"x-kvgrid-tenant": "small"}

    def churn(mebibytes):
        for _ in range(mebibytes // 2):
            grid.complete(tokens(2049), headers=small, max_tokens=1)
        grid.flush()
        grid.clear("hbm")

    def pin(ttl):
        return run("cache", "pin", "file", "--ttl", ttl, "--tenant", "small", requests=[{"prompt": pinned}])

    grid.complete(control, headers=small)
    name = re.search(r"Pinned 512 tokens as (\w+) until", pin("1h"))[1]
    details = {"tenant": "small", "model": "tiny", "tokens": 512, "bytes": 2 * (256 << 10)}
    assert grid.status()["pin_details"][name] == details
    churn(80)
    answer = grid.complete(pinned, headers=small)
    assert (hits(answer), hits(grid.complete(control, headers=small))) == (512, 0)
    assert_same(answer, plain.uncached(pinned))
    pin("2s")
    until = grid.status()["pins"][name]
    wait_for(lambda: name not in grid.status()["pins"])
    assert time.time() >= until
    churn(12)
    assert grid.complete(pinned, headers=small)["kvgrid"]["missed"] == {"evicted": 512, "new": 8}


def test_a_pin_can_be_ended_and_one_that_cannot_hold_is_refused(grid, run):
    request = {"prompt": tokens(300)}
    run("cache", "pin", "file", "--ttl", "1d", requests=[request])
    assert grid.status()["shards"][0]["disk"]["kept_bytes"]
    run("cache", "unpin", "file", requests=[request])
    assert "There is no pin" in run("cache", "unpin", "file", requests=[request], fails=True)
    assert "too few for a chunk" in run("cache", "pin", "file", "--ttl", "1d", requests=[{"prompt": "Hi"}], fails=True)
    statuses = [
        grid.http.post(
            "/cache/pin", json={"request": {"prompt": tokens(3900)}, "tenant": "small", "ttl": 60}
        ).status_code
        for _ in range(4)
    ]
    assert (statuses[0], statuses[-1]) == (200, 409)
    pins = grid.status()["pins"]
    assert len(pins) == statuses.count(200)
    for name in pins:
        run("cache", "unpin", name)


def test_a_prompt_and_a_model_are_evicted_from_every_tier(grid, run):
    doomed, spared = tokens(600), tokens(600)
    for prompt in (doomed, spared):
        for replica in grid.replicas():
            grid.complete(prompt, replica)
    assert "Evicted 2 chunks" in run("cache", "evict", "file", requests=[{"prompt": doomed}])
    assert (hits(grid.complete(doomed)), hits(grid.complete(spared))) == (0, 592)
    assert "did you mean 'tiny'" in run("cache", "evict", "--model", "tinny", fails=True)
    grid.flush()
    run("cache", "evict", "--model", "tiny")
    assert (grid.status()["shards"][0]["disk"]["chunks"], hits(grid.complete(spared))) == (0, 0)


def test_a_request_that_says_not_to_store_still_hits_and_leaves_nothing(grid):
    prompt = tokens(1100)
    grid.complete(prompt[:300])
    for _ in range(2):
        grid.clear("hbm", "dram")
        assert grid.complete(prompt, headers={"x-kvgrid-store": "false"})["kvgrid"]["cached"] == tiers(disk=256)


def test_prompt_cache_key_names_a_session_and_other_vendors_hints_are_accepted(grid):
    for replica in grid.replicas():
        grid.complete(tokens(5), replica, prompt_cache_key=replica)
        assert {grid.complete(tokens(5), prompt_cache_key=replica)["kvgrid"]["replica"] for _ in range(3)} == {replica}
    part = {"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    hints = {"prompt_cache_key": "k", "prompt_cache_retention": "24h", "cache_control": {"type": "ephemeral"}}
    body = {"model": "tiny", "messages": [{"role": "user", "content": [part]}], "max_tokens": 1, **hints}
    assert grid.post("/v1/chat/completions", body | {"cached_content": "cachedContents/1"})["choices"]
    assert grid.post("/v1/messages", body | {"system": [part]})["content"]
    assert grid.post("/v1/responses", {"input": "Hello", "max_output_tokens": 16, **hints})["output"]
