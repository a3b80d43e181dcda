"""Gives vLLM's request handlers the token ids that the gateway made, without writing them as JSON."""

from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

from starlette.datastructures import State
from starlette.requests import Request

from kvgrid.messages import TOKEN_IDS_KEY

_Handle = Callable[[Any, Request], object]
"""A handler's method. It takes the validated body, which has another class on each route, and the HTTP request."""
_SetTokenIds = Callable[[Any, list[list[int]]], None]
"""Puts each prompt's token ids into a validated body."""


def _set_prompt(body: Any, prompts: list[list[int]]) -> None:
    body.prompt = prompts[0] if len(prompts) == 1 else prompts


def _set_rendered_chat(body: Any, prompts: list[list[int]]) -> None:
    """vLLM then skips the chat template and the tokenizer."""
    body.kv_transfer_params = {"prompt_token_ids": prompts[0]}


class Route(NamedTuple):
    """Where vLLM handles one kind of request, and how such a request takes token ids."""

    handler: str
    """An attribute of the application's state."""
    method: str
    set_token_ids: _SetTokenIds


ROUTES = (
    Route("openai_serving_completion", "create_completion", _set_prompt),
    Route("openai_serving_chat", "create_chat_completion", _set_rendered_chat),
    Route("openai_serving_responses", "create_responses", _set_rendered_chat),
    Route("anthropic_serving_messages", "create_messages", _set_rendered_chat),
)


def accept_token_ids(state: State) -> None:
    """`state` is that of vLLM's application. The ids go into each request after vLLM has validated the rest of it."""
    for route in ROUTES:
        handler = getattr(state, route.handler, None)
        if handler is not None:  # a pooling model has none
            handle = getattr(handler, route.method)
            setattr(handler, route.method, _with_token_ids(handle, route.set_token_ids))


def _with_token_ids(handle: _Handle, set_token_ids: _SetTokenIds) -> _Handle:
    def handle_with_ids(request: object, raw_request: Request) -> object:
        packed_prompts = raw_request.scope.get(TOKEN_IDS_KEY)
        if packed_prompts:
            set_token_ids(request, [array("I", packed).tolist() for packed in packed_prompts])
        return handle(request, raw_request)

    return handle_with_ids
