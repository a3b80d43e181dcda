"""What vLLM makes of a conversation that the gateway has joined, beside what it makes of one in its own store."""

import json

import pytest

from kvgrid.config.settings import Limits, ResponsesSettings
from kvgrid.gateway.body import inspect_body
from kvgrid.gateway.response_draft import ResponseDraft
from kvgrid.messages import Head
from kvgrid.responses.memory_records import MemoryRecords
from kvgrid.responses.store import ResponseStore


def body_of(**fields):
    return inspect_body(json.dumps(fields).encode(), Limits())


@pytest.fixture
def both_joins(portable_cpu):
    """The chat messages of a second request, by way of the gateway and of vLLM's store."""
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
    from vllm.entrypoints.openai.responses.utils import build_response_output_items, construct_input_messages

    def messages(fields, **earlier):
        request = ResponsesRequest.model_validate(fields)
        return construct_input_messages(
            request_instructions=request.instructions, request_input=request.input, **earlier
        )

    async def join(second, reasoning=None, content=None, tool_calls=None):
        first = {"instructions": "Be old.", "input": "Weather?"}
        output = build_response_output_items(reasoning, content, tool_calls)

        async def answer():
            items = [item.model_dump(mode="json", by_alias=True) for item in output]
            yield Head(200, [(b"content-length", b"1")])
            yield json.dumps({"status": "completed", "output": items}).encode()

        store = ResponseStore(MemoryRecords(), ResponsesSettings())
        _, answered = [part async for part in ResponseDraft(store, "acme", body_of(**first), True).watch(answer())]
        body = body_of(**second, previous_response_id=json.loads(answered)["id"])
        joined = await ResponseDraft(store, "acme", body, True).join(body, Limits())
        return messages(joined.fields), messages(second, prev_msg=messages(first), prev_response_output=output)

    return join


async def test_a_conversation_of_text_is_joined_as_vllm_joins_it(both_joins):
    ours, vllms = await both_joins({"instructions": "Be new.", "input": "And tomorrow?"}, content="Snow.")
    assert ours == vllms
    assert [message["content"] for message in ours] == ["Be new.", "Weather?", "Snow.", "And tomorrow?"]


async def test_a_tool_call_and_its_reasoning_stay_where_vllms_store_drops_them(both_joins):
    from vllm.entrypoints.generate.base.protocol import FunctionCall

    result = {"type": "function_call_output", "call_id": "c1", "output": "Snow"}
    call = FunctionCall(id="c1", name="weather", arguments="{}")
    (question, answer, tool), vllms = await both_joins({"input": [result]}, reasoning="Ask.", tool_calls=[call])
    assert (answer["reasoning"], answer["tool_calls"][0]["function"]["name"]) == ("Ask.", "weather")
    assert vllms == [question, tool]
