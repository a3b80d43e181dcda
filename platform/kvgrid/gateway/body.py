"""The little that the gateway reads of a request's body, and the limits on it. vLLM judges the rest."""

import hashlib
import json
from http import HTTPStatus
from typing import Any, NamedTuple

from starlette.requests import ClientDisconnect, Request

from kvgrid import units
from kvgrid.gateway.errors import Refusal

_ENGINE_ONLY = "kv_transfer_params"
"""It can replace the prompt and steer the connector, so no client may set it."""
_MAX_BRACKETS = 1_000_000
"""Each can cost an object, and every tenant waits while a body is parsed."""
_MEDIA_TYPES = (
    *("image_url", "input_image", "image", "image_embeds"),
    *("audio_url", "input_audio", "audio_embeds", "video_url", "video_embeds"),
)


class Body(NamedTuple):
    """A request's body, parsed once for all of the gateway."""

    content: bytes
    fields: dict[str, Any] | None = None
    """None unless `content` is a JSON object."""
    model: str | None = None
    beam_search: bool = False
    session: str | None = None
    media_turns: list[bytes] | None = None
    """Only if the request has media, which the gateway leaves alone: a chained digest of each message."""


async def read_body(request: Request, limit: int) -> bytes:
    declared, content = request.headers.get("content-length", ""), bytearray()
    if declared.isdigit() and int(declared) > limit:
        raise _too_large(limit)
    try:
        async for piece in request.stream():
            content += piece
            if len(content) > limit:
                raise _too_large(limit)
    except ClientDisconnect:
        raise Refusal(HTTPStatus.BAD_REQUEST, "The body ends early.") from None
    return bytes(content)


def _too_large(limit: int) -> Refusal:
    return Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"The body exceeds limits.body, {units.size(limit)}.")


def inspect_body(content: bytes, most_depth: int) -> Body:
    too_deep = Refusal(HTTPStatus.BAD_REQUEST, f"The JSON is nested deeper than limits.json_depth, {most_depth}.")
    brackets = content.count(b"[") + content.count(b"{")
    if brackets > _MAX_BRACKETS:
        raise Refusal(HTTPStatus.BAD_REQUEST, f"The body has more than {_MAX_BRACKETS:,} opening brackets.")
    try:
        fields = json.loads(content)  # vLLM's parser too, so that both see the same fields
    except RecursionError:
        raise too_deep from None
    except ValueError:
        return Body(content)
    if brackets > most_depth and _depth(fields) > most_depth:
        raise too_deep
    if not isinstance(fields, dict):
        return Body(content)
    forged = [part for part in (fields, fields.get("vllm_xargs")) if isinstance(part, dict) and _ENGINE_ONLY in part]
    for part in forged:
        del part[_ENGINE_ONLY]
    if forged:
        content = json.dumps(fields).encode()
    model, session = (
        value if isinstance(value := fields.get(name), str) else None for name in ("model", "prompt_cache_key")
    )
    beam_search = bool(fields.get("use_beam_search"))
    return Body(content, fields, model, beam_search, session, _turn_digests(fields) if _has_media(fields) else None)


def _depth(value: object) -> int:
    depth = 0
    level: list[Any] = [value] if isinstance(value, dict | list) else []
    while level:
        depth += 1
        members = (part.values() if type(part) is dict else part for part in level)
        level = [member for each in members for member in each if type(member) in (dict, list)]
    return depth


def _has_media(part: dict[str, Any]) -> bool:
    lists = [part[name] for name in ("messages", "input", "content", "output") if isinstance(part.get(name), list)]
    inner = (each for parts in lists for each in parts if isinstance(each, dict))
    return part.get("type") in _MEDIA_TYPES or any(map(_has_media, inner))


def _turn_digests(fields: dict[str, Any]) -> list[bytes]:
    turns, chain, digests = fields.get("messages") or fields.get("input"), hashlib.sha256(), []
    for turn in turns if isinstance(turns, list) else ():
        chain.update(json.dumps(turn).encode())
        digests.append(chain.digest())
    return digests
