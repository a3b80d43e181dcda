"""Conversations with a tool, as the official SDKs hold them.

The tiny model calls the tool because the request names it. vLLM then makes the model write the tags of its tool parser,
and that parser reads them.
"""

import json
import os

import anthropic
import openai
import pytest

CITIES = ("Oslo", "Lima")
SCHEMA = {"type": "object", "enum": [{"city": city} for city in CITIES]}
"""It leaves no room for white space, of which a random model would never write enough."""
FUNCTION = {"name": "weather", "description": "Today's weather", "parameters": SCHEMA, "strict": True}
CALL_TOKENS = 80
RESPONSE_OPTIONS = {
    "model": "tiny",
    "temperature": 0,
    "tools": [{"type": "function", **FUNCTION}],
    "parallel_tool_calls": False,
    "include": ["message.output_text.logprobs"],
    "top_logprobs": 1,
}


def question(topic):
    """It fills two chunks. Each test has its own `topic`, so that its first turn misses."""
    return f"{topic}. " + "The quick brown fox jumps over the lazy dog. " * 52


def openai_client(server, key):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def anthropic_client(server, key):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


def import_agents():
    os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"  # it would send each run to OpenAI
    import agents

    agents.set_trace_processors([])
    return agents


def respond(client, stream=False, **fields):
    """The response, and its `kvgrid` member. A stream is left at its last event, without waiting for its end."""
    answer = client.responses.create(stream=stream, **{"max_output_tokens": 16} | RESPONSE_OPTIONS | fields)
    if not stream:
        return answer, answer.model_extra.get("kvgrid")
    with answer:
        last = next(event for event in answer if event.type in ("response.completed", "response.incomplete"))
    return last.response, last.model_extra.get("kvgrid")


def call_tool(client, stream=False, **fields):
    """A response that calls the tool, and the item that answers that call."""
    choice = {"type": "function", "name": "weather"}
    response, _ = respond(client, stream, tool_choice=choice, max_output_tokens=CALL_TOKENS, **fields)
    (call,) = response.output
    assert (call.type, call.name) == ("function_call", "weather")
    assert json.loads(call.arguments)["city"] in CITIES
    return response, {"type": "function_call_output", "call_id": call.call_id, "output": "Snow"}


def as_input(response):
    return [item.model_dump(exclude_none=True) for item in response.output]


def logprobs(response):
    return [token.logprob for item in response.output for part in item.content for token in part.logprobs]


def assert_same_response(response, reference):
    assert response.usage.input_tokens == reference.usage.input_tokens
    assert response.output_text == reference.output_text
    assert logprobs(response) == pytest.approx(logprobs(reference), abs=1e-3) != []
