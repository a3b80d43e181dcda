"""The gateway rewords some requests. vLLM's own code shows here what that does to their prompts."""

import json
from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from kvgrid.config.settings import Limits, ModelSettings
from kvgrid.gateway.body import inspect_body
from kvgrid.gateway.tool_keys import with_sorted_tools
from tests.platform.gateway.admin.test_client_request import request_for
from tests.tool_samples import ANTHROPIC_TOOL, requests_with_tools, with_keys_reversed

pytestmark = pytest.mark.e2e
FLAGS = {
    "served_model_name": "tiny",
    "enable_auto_tool_choice": True,
    "tool_call_parser": "hermes",
    "reasoning_config": {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"},
}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
async def admit(engine_config, tiny_llama):
    """Validates and renders a body as a replica does, up to the request that its scheduler would get."""
    from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
    from vllm.entrypoints.launchers.render.app_state import init_render_app_state
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
    from vllm.v1.engine.input_processor import InputProcessor

    from kvgrid.engine.arguments import parse_arguments

    config = await engine_config(**FLAGS)
    state = SimpleNamespace()
    await init_render_app_state(config, state, parse_arguments(ModelSettings(model=str(tiny_llama), engine_args=FLAGS)))
    serving = state.serving_render
    processor = InputProcessor(config, serving.online_renderer.renderer)
    routes = {
        "/v1/chat/completions": (ChatCompletionRequest, serving.render_chat_request),
        "/v1/responses": (ResponsesRequest, serving.render_responses_request),
        "/v1/messages": (AnthropicMessagesRequest, serving.render_messages_request),
    }

    async def run(path, content):
        schema, render = routes[path]
        rendered = await render(schema.model_validate(json.loads(content)))
        prompt = {"type": "token", "prompt_token_ids": rendered.token_ids}
        return processor.process_inputs("id", prompt, rendered.sampling_params, ("generate",))

    return run


def as_body(fields):
    return json.dumps(fields | {"model": "tiny"}).encode()


async def test_tools_in_another_key_order_give_one_prompt_only_if_they_are_sorted(admit):
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": ANTHROPIC_TOOL}}
    adds_a_tool = {"messages": [*HELLO, {"role": "system", "content": [addition]}], "max_tokens": 4}
    for path, fields in [*requests_with_tools("Hello").items(), ("/v1/messages", adds_a_tool)]:
        bodies = [as_body(fields), as_body(with_keys_reversed(fields))]
        first, second = [await admit(path, body) for body in bodies]
        assert first.prompt_token_ids != second.prompt_token_ids, path
        first, second = [await admit(path, with_sorted_tools(inspect_body(body, Limits())).content) for body in bodies]
        assert first.prompt_token_ids == second.prompt_token_ids, path


async def test_the_cache_routes_take_a_thinking_budget_and_keep_the_prompt(admit):
    thinking = {"type": "enabled", "budget_tokens": 1024}
    message = {"system": "Be brief.", "messages": HELLO, "max_tokens": 2000, "thinking": thinking}
    with pytest.raises(ValidationError, match="less than max_tokens"):
        await admit("/v1/messages", as_body(message | {"max_tokens": 1}))
    for fields in (
        message,
        {"messages": HELLO, "max_completion_tokens": 2000, "thinking_token_budget": 1024},
        {"input": "Hello", "max_output_tokens": 2000, "thinking_token_budget": 1024},
    ):
        request = request_for(fields)
        clients = await admit(request.path, as_body(fields))
        admins = await admit(request.path, as_body(request.with_shortest_answer()))
        assert clients.sampling_params.thinking_token_budget == 1024
        assert admins.prompt_token_ids == clients.prompt_token_ids
        assert admins.sampling_params.max_tokens <= 16
