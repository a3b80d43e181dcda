import json

import pytest

from kvgrid.config.settings import Limits
from kvgrid.gateway.body import inspect_body
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.json_shape import check_shape
from kvgrid.gateway.prompt_limits import check_length

LIMITS = Limits(messages=3, prompt_characters=200)
LONG = "a" * 201


async def check(fields, limits=LIMITS, context_tokens=50):
    content = json.dumps(fields).encode()
    assert len(content) < limits.body
    await check_shape(content, limits)
    body = inspect_body(content, limits, "tokens" if "tokens" in fields else "prompt")
    check_length(body.fields, len(content), context_tokens, limits)


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({"messages": [1] * 4}, "messages"),
        ({"input": [{"content": [{}, {}]}] * 2}, "messages"),
        ({"tools": [{}] * 4}, "messages"),
        ({"prompt": LONG, "truncate_prompt_tokens": 1}, "prompt_characters"),
        ({"prompt": ["a", LONG]}, "prompt_characters"),
        ({"prompt": [[1], [1] * 51]}, "prompt_characters"),
        ({"tokens": [1] * 51}, "prompt_characters"),
        ({"messages": [{"content": LONG[:100]}], "system": LONG[:100]}, "prompt_characters"),
        ({"tools": [{"parameters": {LONG: 1}}]}, "prompt_characters"),
    ],
)
async def test_a_prompt_beyond_a_limit_is_refused_by_its_name(fields, limit):
    with pytest.raises(Refusal, match=f"limits.{limit}"):
        await check(fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [LONG[:150]] * 3},
        {"input": [[1] * 50] * 3},
        {"prompt": [1] * 50},
        {"messages": [{"content": [{"type": "image_url", "image_url": {"url": LONG}}]}]},
        {"messages": [{"content": [{"type": "image", "source": {"data": LONG}}, {"thinking": LONG}]}]},
        {"input": [{"type": "reasoning", "content": [{"text": LONG}]}]},
        {"prompt": [], "input": None, "messages": 5},
    ],
)
async def test_batches_media_and_reasoning_do_not_add_up_to_a_long_prompt(fields):
    await check(fields)


async def test_the_defaults_allow_a_million_tokens_of_an_agents_chat_or_of_ids():
    call = {"id": "call_1", "type": "function", "function": {"name": "read", "arguments": '{"path": "a.py"}'}}
    turn = [
        {"role": "assistant", "content": [{"type": "text", "text": "I will read it."}], "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "世界 word " * 20}]},
    ]
    tool = {"type": "function", "function": {"parameters": {f"p{n}": {"type": "string"} for n in range(30)}}}
    await check({"messages": turn * 10_000, "tools": [tool] * 500}, Limits(), context_tokens=1 << 20)
    await check({"prompt": [0] * (1 << 20)}, Limits(), context_tokens=1 << 20)
