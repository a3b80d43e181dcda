import inspect
from array import array
from importlib import import_module
from types import SimpleNamespace

import pytest

from kvgrid.engine.patches.token_ids import ROUTES, accept_token_ids
from kvgrid.messages import TOKEN_IDS_KEY

ROUTERS = {
    "create_completion": "vllm.entrypoints.openai.completion.api_router",
    "create_chat_completion": "vllm.entrypoints.openai.chat_completion.api_router",
    "create_responses": "vllm.entrypoints.openai.responses.api_router",
    "create_messages": "vllm.entrypoints.anthropic.api_router",
}


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.method)
def test_vllms_route_calls_the_handler_that_is_hooked(portable_cpu, route):
    source = inspect.getsource(import_module(ROUTERS[route.method]))
    assert f"app.state.{route.handler}\n" in source
    assert f"handler.{route.method}(request, raw_request)" in source


@pytest.mark.parametrize(("prompts", "expected"), [([], "text"), ([[5, 6]], [5, 6]), ([[5], [6]], [[5], [6]])])
def test_a_completion_gets_the_gateways_ids_if_there_are_any(prompts, expected):
    handler = SimpleNamespace(create_completion=lambda request, raw_request: request.prompt)
    accept_token_ids(SimpleNamespace(openai_serving_completion=handler))
    raw_request = SimpleNamespace(scope={TOKEN_IDS_KEY: [array("I", prompt).tobytes() for prompt in prompts]})
    assert handler.create_completion(SimpleNamespace(prompt="text"), raw_request) == expected
