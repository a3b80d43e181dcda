"""Sorts the keys of a request's tools, for the `sort_tool_keys` setting.

A chat template writes each tool as JSON, near the start of the prompt. So the same tools with their keys in another
order miss the cache from there on. Lists keep their order, that of the tools included.
"""

import json
from collections.abc import Iterator

from kvgrid.gateway.body import Body
from kvgrid_cache.types.json import JsonObject


def with_sorted_tools(body: Body) -> Body:
    """The gateway renders a body's `fields` and the replica its `content`, so this changes both."""
    if body.fields is None or not sort_tools(body.fields):
        return body
    content = json.dumps(body.fields, ensure_ascii=False, separators=(",", ":"))
    return body._replace(content=content.encode(errors="surrogatepass"))


def sort_tools(fields: JsonObject) -> bool:
    """Sorts in place. Returns whether any key has moved."""
    has_moved = False
    for holder, name in _places_of_tools(fields):
        in_order = json.dumps(holder[name], sort_keys=True)
        if in_order != json.dumps(holder[name]):
            holder[name] = json.loads(in_order)
            has_moved = True
    return has_moved


def _places_of_tools(fields: JsonObject) -> Iterator[tuple[JsonObject, str]]:
    """Each object that defines tools, and the name of the member that has them."""
    if "tools" in fields:
        yield fields, "tools"
    for turn in (*_objects_in(fields.get("messages")), *_objects_in(fields.get("input"))):
        if "tools" in turn:  # a developer's message, or the result of a search for tools
            yield turn, "tools"
        if turn.get("role") != "system":
            continue
        for block in _objects_in(turn.get("content")):
            if block.get("type") == "tool_addition" and "tool" in block:  # Anthropic's
                yield block, "tool"


def _objects_in(items: object) -> list[JsonObject]:
    """Whatever has another shape is left for vLLM to refuse."""
    if not isinstance(items, list):
        return []
    return [item for item in items if isinstance(item, dict)]
