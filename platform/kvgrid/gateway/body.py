"""The little that the gateway reads of a request's body. vLLM judges the rest."""

import hashlib
import json
from http import HTTPStatus
from typing import NamedTuple

import msgspec
from pydantic import TypeAdapter, ValidationError

from kvgrid.config.settings import Limits
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.prompt_limits import check_item_counts
from kvgrid_cache.types.json import JsonObject

_ENGINE_ONLY_FIELD = "kv_transfer_params"
"""This field can replace the prompt and steer the connector, so no client may set it."""
MAX_BAD_BODY_BYTES = 64 << 10
"""A bad body up to this size goes to a replica, so that vLLM words the error. A longer one would hold it up."""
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


def parse_object(content: bytes) -> JsonObject | None:
    """None if a short body is no JSON object. A long one is refused. Call `check_shape` first."""
    try:
        fields = _parse(content)
        problem = "it is another kind of value"
    except ValueError as error:
        fields = None
        problem = str(error)
    if isinstance(fields, dict):
        return fields
    if len(content) > MAX_BAD_BODY_BYTES:
        raise Refusal(HTTPStatus.BAD_REQUEST, f"The body is not a JSON object: {problem}.")
    return None


def inspect_body(content: bytes, limits: Limits, ids_field: str = "prompt") -> Body:
    """Parses a body, and removes what no client may set. Call `check_shape` first."""
    fields = parse_object(content)
    if fields is None:
        return Body(content)
    check_item_counts(fields, limits, ids_field)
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


def _parse(content: bytes) -> object:
    """Gives what vLLM's parser gives. msgspec is several times faster than that, and makes no copy of the text."""
    try:
        return msgspec.json.decode(content)
    except ValueError:  # vLLM's parser also takes NaN, half of a surrogate pair, a byte order mark and UTF-16
        return json.loads(content)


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


def _has_media(part: JsonObject) -> bool:
    if "type" in part and part["type"] in _MEDIA_TYPES:
        return True
    for name, inner_parts in part.items():
        if type(inner_parts) is not list or name not in _FIELDS_WITH_PARTS:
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
