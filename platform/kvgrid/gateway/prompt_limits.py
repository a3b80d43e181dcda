"""Refuses a prompt that is far too large, on any route, before anything validates, renders or tokenises it."""

from http import HTTPStatus
from typing import Any

from kvgrid.config.settings import Limits
from kvgrid.gateway.errors import Refusal
from kvgrid_cache.types.json import JsonObject

_CHARACTERS_PER_CONTEXT_TOKEN = 16
"""Text has about 4, so this leaves room to truncate a prompt of four times the context."""
_MIN_CONTEXT_TOKENS = 131_072
"""A model with a short context may still be sent a long document to count or truncate."""
_CHARACTERS_PER_TOKEN_ID = 4
_LIST_FIELDS = ("messages", "input", "prompt", "tokens", "system", "tools")
_PROMPT_FIELDS = ("messages", "input", "prompt", "tokens")
_NOT_TEXT = frozenset(
    {
        *("image_url", "audio_url", "video_url", "input_audio", "url", "data", "file_data"),
        *("image_embeds", "audio_embeds", "video_embeds", "prompt_embeds"),
        *("reasoning", "reasoning_content", "thinking", "signature", "encrypted_content"),
    }
)
"""These keys hold media, or earlier reasoning, which many chat templates leave out."""


def check_item_counts(fields: JsonObject, limits: Limits, ids_field: str = "prompt") -> None:
    """vLLM validates each message, part and tool on the event loop, and every stream waits meanwhile.

    `ids_field` is the one that may be a list of token ids on this route.
    """
    for name in _LIST_FIELDS:
        items = fields.get(name)
        if not isinstance(items, list) or (name == ids_field and set(map(type, items)) == {int}):
            continue
        if len(items) > limits.messages or _count_parts(items) > limits.messages:
            message = f"`{name}` has more items, or more content parts, than limits.messages, {limits.messages:,}."
            raise Refusal(HTTPStatus.BAD_REQUEST, message)


def check_length(fields: JsonObject, body_bytes: int | None, context_tokens: int, limits: Limits) -> None:
    """Each prompt of a batch is measured alone. `body_bytes`, if it is known, spares a short body the measuring."""
    limit = limits.prompt_characters or _CHARACTERS_PER_CONTEXT_TOKEN * max(context_tokens, _MIN_CONTEXT_TOKENS)
    prompts = [prompt for name in _PROMPT_FIELDS if name in fields for prompt in _prompts(fields[name])]
    most_ids = max((len(prompt) for prompt in prompts if _is_token_ids(prompt)), default=0)
    if most_ids * _CHARACTERS_PER_TOKEN_ID > limit:
        size = f"{most_ids:,} token ids, which count as {_CHARACTERS_PER_TOKEN_ID} characters each"
        raise _too_long(size, context_tokens, limit)
    if body_bytes is not None and body_bytes <= limit:
        return
    others = {name: value for name, value in fields.items() if name not in _PROMPT_FIELDS}
    characters = _characters(others) + max(map(_characters, prompts), default=0)
    if characters > limit:
        raise _too_long(f"{characters:,} characters", context_tokens, limit)


def _too_long(size: str, context_tokens: int, limit: int) -> Refusal:
    """It begins with vLLM's words, by which agents know that they must shorten a chat."""
    message = (
        f"This model's maximum context length is {context_tokens} tokens. However, your prompt contains {size}. "
        f"That exceeds limits.prompt_characters, {limit:,}, which also applies to counting and truncating."
    )
    return Refusal(HTTPStatus.BAD_REQUEST, message)


def _is_token_ids(value: object) -> bool:
    """vLLM judges the other items."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], int)


def _count_parts(items: list[Any]) -> int:
    contents = (item.get("content") for item in items if type(item) is dict)
    return sum(len(content) for content in contents if type(content) is list)


def _prompts(value: object) -> list[Any]:
    is_batch = isinstance(value, list) and bool(value) and isinstance(value[0], str | list)
    return value if isinstance(value, list) and is_batch else [value]


def _characters(value: object) -> int:
    """Of all strings and keys within `value`, but for those under `_NOT_TEXT`."""
    characters = 0
    pending: list[Any] = [value]
    while pending:
        item = pending.pop()
        if type(item) is str:
            characters += len(item)
        elif type(item) is list and not _is_token_ids(item):
            pending += item
        elif type(item) is dict and item.get("type") != "reasoning":
            characters += sum(map(len, item))
            pending += [member for key, member in item.items() if key not in _NOT_TEXT]
    return characters
