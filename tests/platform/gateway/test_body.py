import json

import pytest

from kvgrid.config.settings import Settings
from kvgrid.gateway.body import inspect_body
from kvgrid.gateway.errors import Refusal


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["kv_transfer_params", r"kv\u005ftransfer_params"])
def test_the_connectors_field_is_stripped_however_it_is_spelt(encoding, name):
    body = inspect_body(f'{{"model": "m", "{name}": 1, "vllm_xargs": {{"{name}": 1}}}}'.encode(encoding), 8)
    assert (body.model, json.loads(body.content.decode())) == ("m", {"model": "m", "vllm_xargs": {}})


@pytest.mark.parametrize(("depth", "refused"), [(8, False), (9, True), (100_000, True)])
def test_json_may_be_nested_up_to_the_limit_and_brackets_in_text_do_not_count(depth, refused):
    content = b'{"text": "%s", "x": %s%s}' % (b"[" * 50, b"[" * (depth - 1), b"]" * (depth - 1))
    if refused:
        with pytest.raises(Refusal, match="json_depth"):
            inspect_body(content, 8)
    else:
        assert inspect_body(content, 8).fields


def test_a_chat_with_an_image_is_known_by_its_turns():
    turns = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}, {"content": "Yes"}]
    first, second = (inspect_body(json.dumps({"messages": turns[:n]}).encode(), 8).media_turns for n in (1, 2))
    assert (second[:1], len(second)) == (first, 2)
    assert (
        inspect_body(b'{"messages": [{"type": {}, "content": [{"input": {"type": "image"}}]}]}', 8).media_turns is None
    )


def test_a_body_that_would_take_seconds_to_parse_is_refused_unparsed():
    with pytest.raises(Refusal, match="opening brackets"):
        inspect_body(b"[" + b"[]," * 10**6, 8)


def test_the_default_body_limit_is_far_above_a_chat_of_a_million_tokens():
    chat = json.dumps({"messages": [{"role": "user", "content": "\u4e16\u754c " * 100}] * 10_000}).encode()
    limits = Settings.parse({"models": [{"model": "m"}]}).limits
    assert 4 * len(chat) < limits.body
    assert inspect_body(chat, limits.json_depth).fields
