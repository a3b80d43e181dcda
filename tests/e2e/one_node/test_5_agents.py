"""Agents' SDKs hold conversations with tools, hit the cache from the second turn, and get plain vLLM's answers."""

import asyncio
import json

import anthropic
import openai
import pytest

from tests.e2e.agent_runs import (
    CALL_TOKENS,
    CITIES,
    FUNCTION,
    RESPONSE_OPTIONS,
    SCHEMA,
    anthropic_client,
    as_input,
    assert_same_response,
    call_tool,
    import_agents,
    openai_client,
    question,
    respond,
)
from tests.e2e.one_node.conftest import KEYS

pytestmark = pytest.mark.e2e
TWO_CHUNKS = 512
SAYS_OK = {"logit_bias": {"13663": 100}, "stop": "OKOK", "include_stop_str_in_output": True}
"""The Agents SDK takes an answer that runs into its limit for a failure, and a random model never ends by itself."""
STREAMED_OR_NOT = pytest.mark.parametrize("stream", [pytest.param(False, marks=pytest.mark.long), True])


@pytest.fixture
def text(request):
    return question(request.node.name)


@pytest.fixture
def client(grid):
    return openai_client(grid, KEYS["acme"])


@STREAMED_OR_NOT
def test_previous_response_id_continues_a_tool_call_on_another_replica(grid, plain, client, text, stream):
    def on(replica):
        return {"extra_headers": {"x-kvgrid-replica": replica, "x-kvgrid-tenant": "acme"}}

    admin = openai_client(grid, "admin")
    one, other = grid.replicas()
    history = [{"role": "user", "content": text}]
    first, result = call_tool(admin, stream, input=text, **on(one))
    grid.flush()
    second, member = respond(admin, stream, input=[result], previous_response_id=first.id, **on(other))
    assert (member["stored"], second.previous_response_id) == (True, first.id)
    assert member["cached"]["hbm"] + member["cached"]["dram"] == TWO_CHUNKS  # an earlier test may have had these tools
    assert member["cached"]["dram"]

    follow_up = {"input": "And tomorrow?", "previous_response_id": second.id}
    third, _ = respond(client, stream, **follow_up)
    assert third.usage.input_tokens_details.cached_tokens >= TWO_CHUNKS
    history += [*as_input(first), result, *as_input(second), {"role": "user", "content": "And tomorrow?"}]
    assert_same_response(third, respond(openai_client(plain, "none"), input=history)[0])

    counted = {"model": "tiny", "tools": RESPONSE_OPTIONS["tools"]} | follow_up
    counts = [admin.responses.input_tokens.count(**counted, **on(one)), client.responses.input_tokens.count(**counted)]
    assert [count.input_tokens for count in counts] == [third.usage.input_tokens] * 2
    assert client.responses.retrieve(third.id).model_dump() == third.model_dump(exclude={"kvgrid"})
    kinds = [item.type for item in client.responses.input_items.list(third.id, order="asc", limit=2)]
    assert kinds == ["message", "function_call", "function_call_output", "message", "message"]


def test_a_response_is_its_tenants_alone_and_goes_with_a_delete_or_a_purge(grid, client):
    partner, rival = (openai_client(grid, KEYS[name]) for name in ("partner", "rival"))
    kept, deleted, purged = (respond(each, input="Hello")[0].id for each in (client, client, partner))
    client.responses.delete(deleted)
    assert partner.responses.retrieve(purged).id == purged
    grid.post("/cache/evict", {"tenant": "partner"})
    for asking, response_id in [(rival, kept), (partner, kept), (client, deleted), (partner, purged)]:
        with pytest.raises(openai.NotFoundError):
            asking.responses.retrieve(response_id)
        with pytest.raises(openai.NotFoundError):
            respond(asking, input="Go on", previous_response_id=response_id)
    assert client.responses.retrieve(kept).id == kept

    logs = [*grid.run_directory.glob("*.log"), *(grid.run_directory / "ray/session_latest/logs").rglob("*")]
    logged = b"".join(path.read_bytes() for path in logs if path.is_file()) + grid.output.encode()
    assert b"/v1/responses/{response_id}" in logged
    assert not [response_id for response_id in (kept, deleted, purged) if response_id.encode() in logged]


@STREAMED_OR_NOT
def test_the_agents_sdk_runs_its_tool_and_goes_on_from_the_last_response(grid, text, stream):
    agents = import_agents()
    asked = []

    async def weather(context, arguments):
        asked.append(json.loads(arguments)["city"])
        return "Snow"

    async def run(agent, words, **options):
        if not stream:
            return await agents.Runner.run(agent, words, **options)
        result = agents.Runner.run_streamed(agent, words, **options)
        async for _ in result.stream_events():
            pass
        return result

    async def converse():
        async with openai.AsyncOpenAI(base_url=f"{grid.url}/v1", api_key=KEYS["acme"], max_retries=0) as client:
            settings = agents.ModelSettings(
                tool_choice="weather",
                parallel_tool_calls=False,
                temperature=0,
                max_tokens=CALL_TOKENS,
                extra_body=SAYS_OK,
            )
            model = agents.OpenAIResponsesModel("tiny", client)
            tool = agents.FunctionTool("weather", "Today's weather", dict(SCHEMA), weather)
            agent = agents.Agent("forecaster", tools=[tool], model=model, model_settings=settings)
            first = await run(agent, text, auto_previous_response_id=True)
            second = await run(agent, "And tomorrow?", previous_response_id=first.last_response_id)
            assert second.final_output == "OKOK"
            return [response.usage for result in (first, second) for response in result.raw_responses]

    usages = asyncio.run(converse())
    assert (len(usages), len(asked)) == (4, 2)
    assert [usage.input_tokens for usage in usages] == sorted({usage.input_tokens for usage in usages})
    assert [usage.input_tokens_details.cached_tokens >= TWO_CHUNKS for usage in usages] == [False, True, True, True]


@STREAMED_OR_NOT
def test_the_anthropic_sdk_uses_a_tool_and_is_billed_what_it_counted(grid, plain, text, stream):
    def send(client, **fields):
        fields |= {"extra_body": {"temperature": 0}}
        if not stream:
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as events:
            return events.get_final_message()

    def billed(usage):
        return usage.input_tokens + (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)

    client = anthropic_client(grid, KEYS["acme"])
    messages = [{"role": "user", "content": text}]
    tools = [{"name": "weather", "input_schema": SCHEMA, "strict": True}]
    prompt = {"model": "tiny", "system": "Be brief.", "messages": messages, "tools": tools}
    choice = {"type": "tool", "name": "weather", "disable_parallel_tool_use": True}
    (use,) = send(client, **prompt, tool_choice=choice, max_tokens=CALL_TOKENS).content
    assert (use.type, use.input["city"] in CITIES) == ("tool_use", True)

    messages.append({"role": "assistant", "content": [use.to_dict()]})
    messages.append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id, "content": "Snow"}]})
    reference = anthropic_client(plain, "none")
    answer, expected = (send(each, **prompt, max_tokens=4) for each in (client, reference))
    assert answer.content[0].text == expected.content[0].text
    assert answer.usage.cache_read_input_tokens >= TWO_CHUNKS
    count = client.messages.count_tokens(**prompt)
    assert (count.input_tokens, count) == (billed(answer.usage), reference.messages.count_tokens(**prompt))


def test_the_openai_sdk_uses_a_tool_in_a_chat(client, plain, text):
    messages = [{"role": "user", "content": text}]
    tools = [{"type": "function", "function": FUNCTION}]
    chat = {"model": "tiny", "messages": messages, "tools": tools, "temperature": 0, "parallel_tool_calls": False}
    choice = {"type": "function", "function": {"name": "weather"}}
    message = client.chat.completions.create(**chat, tool_choice=choice, max_tokens=CALL_TOKENS).choices[0].message
    (call,) = message.tool_calls
    assert json.loads(call.function.arguments)["city"] in CITIES

    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "Snow"}]
    clients = (client, openai_client(plain, "none"))
    answers = [each.chat.completions.create(**chat, max_tokens=4, logprobs=True) for each in clients]
    ours, theirs = ([token.logprob for token in answer.choices[0].logprobs.content] for answer in answers)
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert answers[0].usage.prompt_tokens_details.cached_tokens >= TWO_CHUNKS


def test_a_prompt_beyond_the_context_is_counted(grid, client):
    text = "fox " * 5000
    messages = [{"role": "user", "content": text}]
    count = anthropic_client(grid, KEYS["acme"]).messages.count_tokens(model="tiny", messages=messages)
    assert client.responses.input_tokens.count(model="tiny", input=text).input_tokens == count.input_tokens > 5000


def test_the_sdks_find_a_model_and_understand_a_refusal(grid, plain, client):
    assert client.models.retrieve("tiny").max_model_len == 4096
    with pytest.raises(openai.NotFoundError, match="not a pooling model"):
        client.embeddings.create(model="tiny", input="Hello")
    with pytest.raises(openai.NotFoundError, match="`absent` does not exist"):
        client.responses.input_tokens.count(model="absent", input="Hello")
    with pytest.raises(anthropic.AuthenticationError) as refused:
        anthropic_client(grid, "wrong").messages.count_tokens(model="tiny", messages=[])
    assert refused.value.body["error"]["type"] == "authentication_error"

    headers = {"origin": "https://app.example", "access-control-request-method": "POST", "authorization": ""}
    for method, status in (("OPTIONS", 400), ("POST", 401)):  # by default vLLM allows no other site
        ours, theirs = (each.http.request(method, "/v1/messages", headers=headers) for each in (grid, plain))
        cors = {name: value for name, value in theirs.headers.items() if name.startswith("access-control-")}
        assert (ours.status_code, bool(cors)) == (status, method == "OPTIONS")
        assert cors.items() <= dict(ours.headers).items()
        assert "access-control-allow-origin" not in ours.headers
