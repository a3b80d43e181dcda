"""Turns the prompt in an admin's body into the request that a client would send."""

from http import HTTPStatus
from typing import NamedTuple

from kvgrid.config.settings import Settings
from kvgrid.gateway.access import Access
from kvgrid.gateway.admin.bodies import PromptBody
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.tool_keys import sort_tools
from kvgrid_cache.types.json import JsonObject
from kvgrid_cache.types.keys import DEFAULT_TENANT

_PATH_BY_PROMPT_FIELD = {"messages": "/v1/chat/completions", "prompt": "/v1/completions", "input": "/v1/responses"}
_OUTPUT_FIELDS = ("stream", "stream_options", "background", "n", "min_tokens", "max_tokens", "max_completion_tokens")
"""These fields shape only the answer."""
_MIN_RESPONSE_TOKENS = 16
"""The least `max_output_tokens` of the Responses API."""
_SHOWN_TENANTS = 8


class ClientRequest(NamedTuple):
    """A request as a client would send it, of which only the prompt matters."""

    path: str
    fields: JsonObject
    tenant: str
    """The tenant whose cache it uses."""

    def with_shortest_answer(self) -> JsonObject:
        """The fields of a request that has the same prompt, and generates as little as it can."""
        fields = {name: value for name, value in self.fields.items() if name not in _OUTPUT_FIELDS}
        if self.path == "/v1/messages" and _has_thinking_budget(fields):
            del fields["thinking"]  # it must be below `max_tokens`, and does not change the prompt
        if self.path == "/v1/responses":
            return fields | {"max_output_tokens": _MIN_RESPONSE_TOKENS}
        return fields | {"max_tokens": 1}


def client_request(body: PromptBody, access: Access, settings: Settings) -> ClientRequest:
    """Unless the body gives a `path`, the fields of its request tell which API that is for."""
    fields = body.request or {}
    paths = [path for field, path in _PATH_BY_PROMPT_FIELD.items() if field in fields]
    if not paths:
        raise Refusal(HTTPStatus.BAD_REQUEST, "request: must be a body with `messages`, `prompt` or `input`")
    inferred_path = "/v1/messages" if _is_anthropic(fields) else paths[0]
    if body.tenant is None and settings.tenants and not access.has_clients(DEFAULT_TENANT):
        raise _no_tenant(list(settings.tenants))
    if settings.sort_tool_keys:
        sort_tools(fields)
    return ClientRequest(body.path or inferred_path, fields, access.cache_owner(body.tenant or DEFAULT_TENANT))


def _is_anthropic(fields: JsonObject) -> bool:
    tools = fields.get("tools")
    has_its_tools = isinstance(tools, list) and any(isinstance(tool, dict) and "input_schema" in tool for tool in tools)
    has_its_fields = "system" in fields or "stop_sequences" in fields or _has_thinking_budget(fields)
    return "messages" in fields and (has_its_fields or has_its_tools)


def _has_thinking_budget(fields: JsonObject) -> bool:
    thinking = fields.get("thinking")
    return isinstance(thinking, dict) and thinking.get("type") == "enabled" and "budget_tokens" in thinking


def _no_tenant(tenants: list[str]) -> Refusal:
    shown = ", ".join(tenants[:_SHOWN_TENANTS])
    more = f" and {len(tenants) - _SHOWN_TENANTS} more" if len(tenants) > _SHOWN_TENANTS else ""
    return Refusal(
        HTTPStatus.BAD_REQUEST,
        f"Say whose prompt this is, with --tenant (`tenant` in the body). Each tenant has a cache of its own, and no "
        f"client's key belongs to {DEFAULT_TENANT!r}. The tenants are {shown}{more}.",
    )
