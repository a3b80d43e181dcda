import json

import pytest

from kvgrid.config.settings import Limits
from kvgrid.gateway.body import inspect_body
from kvgrid.gateway.errors import Refusal


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["kv_transfer_params", r"kv\u005ftransfer_params"])
def test_the_connectors_field_is_stripped_however_it_is_spelt(encoding, name):
    body = inspect_body(f'{{"model": "m", "{name}": 1, "vllm_xargs": {{"{name}": 1}}}}'.encode(encoding), Limits())
    assert (body.model, json.loads(body.content.decode())) == ("m", {"model": "m", "vllm_xargs": {}})


def test_a_chat_with_an_image_is_known_by_its_turns():
    turns = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}, {"content": "Yes"}]
    first, second = (inspect_body(json.dumps({"messages": turns[:n]}).encode(), Limits()).media_turns for n in (1, 2))
    assert (second[:1], len(second)) == (first, 2)
    odd_types = b'{"messages": [{"type": {}, "content": [{"input": {"type": "image"}}]}]}'
    assert inspect_body(odd_types, Limits()).media_turns is None


@pytest.mark.parametrize(
    "value", ["NaN", "1e999", "-0", "-0.0", "1.0", "0.1e1", str(2**70), r'"\ud83d"', r'"\ud83d\ude00"', '{"a":1,"a":2}']
)
def test_the_gateway_reads_what_vllms_parser_reads(value):
    content = b'{"x": %s}' % value.encode()
    assert repr(inspect_body(content, Limits()).fields) == repr(json.loads(content))


@pytest.mark.parametrize("start", [b"[]", b'{"messages": '])
def test_what_is_no_json_object_is_left_to_vllm_only_if_it_is_short(start):
    assert inspect_body(start, Limits()).fields is None
    with pytest.raises(Refusal, match="not a JSON object"):
        inspect_body(start + b" " * 100_000, Limits())
