"""Clients that send the same request in another form."""

import json
import subprocess

import pytest

from tests.e2e.agent_runs import question
from tests.e2e.harness import BIN, H2C_UPGRADE, assert_same, hits, tokens
from tests.support import wait_for
from tests.tool_samples import requests_with_tools, with_keys_reversed

pytestmark = pytest.mark.e2e
TWO_CHUNKS = 512
OPTIONS = {
    "/v1/chat/completions": {"max_tokens": 4, "logprobs": True},
    "/v1/responses": {"max_output_tokens": 16},
    "/v1/messages": {},
}
COUNTING_PATHS = {"/v1/responses": "/v1/responses/input_tokens", "/v1/messages": "/v1/messages/count_tokens"}


def test_haproxy_keeps_the_body_of_a_request_that_offers_http2(grid, plain):
    prompt = tokens(20)
    assert_same(grid.complete(prompt, headers=H2C_UPGRADE), plain.uncached(prompt))


def sorts_keys(grid):
    chat = requests_with_tools("Hello")["/v1/chat/completions"]
    return grid.post("/tokenize", chat) == grid.post("/tokenize", with_keys_reversed(chat))


def reload(grid, config):
    grid.config_file.write_text(config)
    subprocess.run([BIN / "kvgrid", "reload", "--port", str(grid.http.base_url.port)], check=True, timeout=300)
    wait_for(lambda: sorts_keys(grid) == ("sort_tool_keys" in config), 60)


def logprobs(chat):
    return [token["logprob"] for token in chat["choices"][0]["logprobs"]["content"]]


@pytest.mark.long
def test_tools_in_another_key_order_hit_once_their_keys_are_sorted(grid, plain):
    def send_in_both_orders(path, salt):
        fields = requests_with_tools(question("Sorted"))[path] | OPTIONS[path]
        fields |= {"model": "tiny", "temperature": 0, "cache_salt": salt + path.replace("/", "-")}
        assert hits(grid.post(path, fields)) == 0
        grid.flush()
        return fields, grid.post(path, with_keys_reversed(fields))

    assert hits(send_in_both_orders("/v1/chat/completions", "unsorted")[1]) < TWO_CHUNKS / 2
    config = grid.config_file.read_text()
    reload(grid, json.dumps(json.loads(config) | {"sort_tool_keys": True}))
    try:
        for path in OPTIONS:
            fields, answer = send_in_both_orders(path, "sorted")
            assert hits(answer) >= TWO_CHUNKS, path
            explained = grid.post("/cache/explain", {"request": fields, "path": path})
            assert explained["restorable_tokens"] >= TWO_CHUNKS, path
            if path in COUNTING_PATHS:
                for headers in ({}, {"x-kvgrid-replica": grid.replicas()[0]}):
                    count = grid.post(COUNTING_PATHS[path], with_keys_reversed(fields), headers=headers)
                    assert count["input_tokens"] == explained["prompt_tokens"], path
            else:
                reference = plain.post(path, json.loads(json.dumps(fields, sort_keys=True)))
                assert logprobs(answer) == pytest.approx(logprobs(reference), abs=1e-3)
    finally:
        reload(grid, config)
