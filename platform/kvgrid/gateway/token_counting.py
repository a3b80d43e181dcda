"""Counts a request's input tokens in the gateway, by rendering the request that would be billed for them."""

from kvgrid.gateway.body import Body
from kvgrid.gateway.rendering import CallRenderer, ContextExceeded
from kvgrid.messages import Call
from kvgrid_cache.types.json import JsonObject

COUNT_TOKENS_PATH = "/v1/messages/count_tokens"
INPUT_TOKENS_PATH = "/v1/responses/input_tokens"
_MAX_BYTES_PER_TOKEN = 6
"""A longer body hardly ever fits the context, and would be tokenised here in vain."""


async def count_in_gateway(renderer: CallRenderer, call: Call, body: Body) -> JsonObject | None:
    """The answer to a call of one of the two paths. None if a replica must count, or word the error.

    That is so for media, for a prompt that is truncated or too long for the model, and while no replica is running.
    """
    if body.fields is None or len(body.content) > _MAX_BYTES_PER_TOKEN * renderer.context_tokens:
        return None
    if call.path == COUNT_TOKENS_PATH:
        body = body._replace(fields=body.fields | {"max_tokens": 1})
    billed_path, _, _ = call.path.rpartition("/")
    try:
        rendered = await renderer.render(call._replace(path=billed_path), body, None)
    except ContextExceeded:
        return None
    tokenised = rendered.call.tokenised
    if tokenised is None or not tokenised.token_ids:
        return None
    if call.path == COUNT_TOKENS_PATH:
        return {"input_tokens": tokenised.tokens, "context_management": {"original_input_tokens": tokenised.tokens}}
    return {"object": "response.input_tokens", "input_tokens": tokenised.tokens}
