"""The little that the gateway reads of a request's body, and the limits on it. vLLM judges the rest."""

import hashlib
import json
from http import HTTPStatus
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError
from starlette.requests import ClientDisconnect, Request

from kvgrid import units
from kvgrid.cluster.serve_proxy import PYTHON_PROXY_LOSES_BODIES
from kvgrid.gateway.errors import Refusal
from kvgrid_cache.types.json import JsonObject

_ENGINE_ONLY_FIELD = "kv_transfer_params"
"""This field can replace the prompt and steer the connector, so no client may set it."""
_MAX_BRACKETS = 1_000_000
"""Each bracket can cost an object, and every tenant waits while a body is parsed."""
_BOOLEAN = TypeAdapter(bool)
_FIELDS_WITH_PARTS = ("messages", "input", "content", "output")
_MEDIA_TYPES = (
    "image_url",
    "input_image",
    "image",
    "image_embeds",
    "audio_url",
    "input_audio",
    "audio_embeds",
    "video_url",
    "video_embeds",
)


class Body(NamedTuple):
    """A request's body, parsed once for all of the gateway."""

    content: bytes
    fields: JsonObject | None = None
    """None unless `content` is a JSON object."""
    model: str | None = None
    beam_search: bool = False
    session: str | None = None
    """OpenAI's `prompt_cache_key`."""
    media_turns: list[bytes] | None = None
    """A chained digest of each message. None unless the request has media, which the gateway does not tokenise."""


async def read_body(request: Request, limit: int) -> bytes:
    """Refuses a body of more than `limit` bytes as soon as that is known."""
    declared_length = request.headers.get("content-length", "")
    if declared_length.isdigit() and int(declared_length) > limit:
        raise _too_large(limit)
    content = bytearray()
    try:
        async for piece in request.stream():
            content += piece
            if len(content) > limit:
                raise _too_large(limit)
    except ClientDisconnect:
        raise Refusal(HTTPStatus.BAD_REQUEST, "The body ends early.") from None
    if not content and request.headers.get("upgrade", "").lower() == "h2c":
        raise Refusal(HTTPStatus.BAD_REQUEST, f"The body is empty. {PYTHON_PROXY_LOSES_BODIES}")
    return bytes(content)


def inspect_body(content: bytes, max_depth: int) -> Body:
    """Parses a body, and removes what no client may set. One that is not a JSON object is left for vLLM to refuse."""
    brackets = content.count(b"[") + content.count(b"{")
    if brackets > _MAX_BRACKETS:
        raise Refusal(HTTPStatus.BAD_REQUEST, f"The body has more than {_MAX_BRACKETS:,} opening brackets.")
    try:
        fields = json.loads(content)  # vLLM uses this parser too, so both see the same fields
    except RecursionError:
        raise _too_deep(max_depth) from None
    except ValueError:
        return Body(content)
    if brackets > max_depth and _depth(fields) > max_depth:
        raise _too_deep(max_depth)
    if not isinstance(fields, dict):
        return Body(content)
    if _remove_engine_only_field(fields):
        content = json.dumps(fields).encode()
    return Body(
        content=content,
        fields=fields,
        model=_string_or_none(fields.get("model")),
        beam_search=_is_true(fields.get("use_beam_search", False)),
        session=_string_or_none(fields.get("prompt_cache_key")),
        media_turns=_turn_digests(fields) if _has_media(fields) else None,
    )


def _too_large(limit: int) -> Refusal:
    return Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"The body exceeds limits.body, {units.size(limit)}.")


def _too_deep(max_depth: int) -> Refusal:
    return Refusal(HTTPStatus.BAD_REQUEST, f"The JSON is nested deeper than limits.json_depth, {max_depth}.")


def _is_true(value: object) -> bool:
    """As vLLM reads it, to which "false" and "0" are false."""
    try:
        return _BOOLEAN.validate_python(value)
    except ValidationError:
        return False


def _string_or_none(value: object) -> str | None:
    return value if isinstance(value, str) else None


def _remove_engine_only_field(fields: JsonObject) -> bool:
    """Returns whether the field was there, at the top level or in `vllm_xargs`."""
    removed = False
    for holder in (fields, fields.get("vllm_xargs")):
        if isinstance(holder, dict) and _ENGINE_ONLY_FIELD in holder:
            del holder[_ENGINE_ONLY_FIELD]
            removed = True
    return removed


def _depth(value: object) -> int:
    """How deeply a JSON value is nested. It goes level by level, so that it needs no recursion."""
    depth = 0
    level: list[Any] = [value] if isinstance(value, dict | list) else []
    while level:
        depth += 1
        contents = (container.values() if type(container) is dict else container for container in level)
        level = [member for members in contents for member in members if type(member) in (dict, list)]
    return depth


def _has_media(part: JsonObject) -> bool:
    if part.get("type") in _MEDIA_TYPES:
        return True
    for name in _FIELDS_WITH_PARTS:
        inner_parts = part.get(name)
        if not isinstance(inner_parts, list):
            continue
        for inner in inner_parts:
            if isinstance(inner, dict) and _has_media(inner):
                return True
    return False


def _turn_digests(fields: JsonObject) -> list[bytes]:
    turns = fields.get("messages") or fields.get("input")
    if not isinstance(turns, list):
        return []
    chain = hashlib.sha256()
    digests = []
    for turn in turns:
        chain.update(json.dumps(turn).encode())
        digests.append(chain.digest())
    return digests
