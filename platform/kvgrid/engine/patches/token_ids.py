"""Gives vLLM's request handlers the token ids that the gateway made, without writing them as JSON."""

from array import array
from collections.abc import Callable
from typing import Any

from kvgrid.messages import TOKEN_IDS_KEY

_Setter = Callable[[Any, list[list[int]]], None]


def _set_prompt(request: Any, prompts: list[list[int]]) -> None:
    request.prompt = prompts[0] if len(prompts) == 1 else prompts


def _set_rendered_chat(request: Any, prompts: list[list[int]]) -> None:
    """vLLM then skips the chat template and the tokenizer."""
    request.kv_transfer_params = {"prompt_token_ids": prompts[0]}


_HANDLERS: list[tuple[str, str, _Setter]] = [
    ("openai_serving_completion", "create_completion", _set_prompt),
    ("openai_serving_chat", "create_chat_completion", _set_rendered_chat),
    ("openai_serving_responses", "create_responses", _set_rendered_chat),
    ("anthropic_serving_messages", "create_messages", _set_rendered_chat),
]


def accept_token_ids(state: Any) -> None:
    """`state` is that of vLLM's application. The ids go into each request after vLLM has validated the rest of it."""
    for name, method, setter in _HANDLERS:
        if (handler := getattr(state, name, None)) is not None:  # a pooling model has none
            setattr(handler, method, _with_token_ids(getattr(handler, method), setter))


def _with_token_ids(handle: Any, setter: _Setter) -> Any:
    def handle_with_ids(request: Any, raw_request: Any) -> Any:
        if packed := raw_request.scope.get(TOKEN_IDS_KEY):
            setter(request, [array("I", token_ids).tolist() for token_ids in packed])
        return handle(request, raw_request)

    return handle_with_ids
