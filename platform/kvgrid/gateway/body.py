"""The little that the gateway reads of a request's body. vLLM judges the rest."""

import json
from typing import NamedTuple

_ENGINE_ONLY = "kv_transfer_params"
"""It can replace the prompt and steer the connector, so no client may set it."""


class Body(NamedTuple):
    content: bytes
    is_object: bool = False
    """If so, `content` is UTF-8 and ends with the object's closing brace, so that members can be appended."""
    model: str | None = None
    bypass: str | None = None


def inspect_body(content: bytes) -> Body:
    try:
        fields = json.loads(content)  # vLLM's parser too, so that both see the same fields
    except (ValueError, RecursionError):
        return Body(content)
    if not isinstance(fields, dict):
        return Body(content)
    forged = [part for part in (fields, fields.get("vllm_xargs")) if isinstance(part, dict) and _ENGINE_ONLY in part]
    for part in forged:
        del part[_ENGINE_ONLY]
    if forged or json.detect_encoding(content) != "utf-8":
        content = json.dumps(fields).encode()
    model = fields.get("model")
    bypass = "caching is not yet proved correct for beam search" if fields.get("use_beam_search") else None
    return Body(content, True, model if isinstance(model, str) else None, bypass)
