"""One request to /v1/responses: joins it to the conversation that it continues, and stores its answer.

A replica never sees `previous_response_id`. It gets the whole conversation as `input`, as a client with no stored
responses would send it, and vLLM renders that. vLLM's own store is not used: it is per replica, never forgets, knows
no tenants, and leaves a response's tool calls out of the next prompt.
"""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from http import HTTPStatus

from kvgrid import units
from kvgrid.config.settings import Limits
from kvgrid.gateway.body import Body, inspect_body
from kvgrid.gateway.errors import ErrorDetails, Refusal
from kvgrid.gateway.json_shape import check_shape
from kvgrid.messages import Head
from kvgrid.responses.sealing import new_response_id
from kvgrid.responses.store import Finished, Item, ResponseStore, Turn
from kvgrid_cache.types.json import JsonObject

_RESPONSE_MEMBER = b'"response":{'
"""Only a stream's first two events and its last have it. It cannot occur within a string, whose quotes are escaped."""
_DATA = b"data: "
_STORED_STATUSES = ("completed", "incomplete")
_ITEMS_OF_SERVER_TOOLS = ("mcp_call", "web_search_call", "code_interpreter_call")
"""vLLM makes these, and does not take them as input."""
_MAX_QUOTED_ID = 128


class ResponseNotFound(Refusal):
    """In vLLM's words. It does not say whether the response exists for another tenant."""

    def __init__(self, response_id: str) -> None:
        super().__init__(HTTPStatus.NOT_FOUND, f"Response with id '{response_id[:_MAX_QUOTED_ID]}' not found.")

    @property
    def details(self) -> ErrorDetails:
        return super().details | {"type": "invalid_request_error", "param": "response_id"}


class ResponseDraft:
    """A response in the making. If it has a `previous_id`, call `join` before the request is rendered."""

    def __init__(self, store: ResponseStore, tenant: str, body: Body, may_store: bool) -> None:
        """`tenant` is that of the request's key, also if it shares another's cache."""
        fields = body.fields or {}
        _refuse_other_state(fields)
        self._store = store
        self._tenant = tenant
        self._began_ms = store.now_ms()
        self._stores = may_store and fields.get("store") in (None, True) and _can_be_stored(fields)
        self._id = new_response_id()
        """vLLM is not told, since it may log a request's id, and this one decrypts the response."""
        previous_id = fields.get("previous_response_id")
        self.previous_id = previous_id if isinstance(previous_id, str) else None  # vLLM refuses any other type
        self._inherited_items = 0
        self._content = body.content
        """The input is read from here when it is stored, since vLLM's renderer may change the parsed body."""

    async def join(self, body: Body, limits: Limits) -> Body:
        """The body for vLLM, with the earlier turns before the new input."""
        fields = body.fields
        assert fields is not None and self.previous_id is not None
        if fields.get("previous_input_messages"):
            message = "Only one of `previous_input_messages` and `previous_response_id` can be set."
            raise Refusal(HTTPStatus.BAD_REQUEST, message)
        new_input = fields.get("input")
        if not isinstance(new_input, str | list | None):
            raise Refusal(HTTPStatus.BAD_REQUEST, "`input` must be a string or a list.")
        turns = await self._store.turns(self._tenant, self.previous_id)
        if turns is None:
            raise ResponseNotFound(self.previous_id)
        inherited = items_of(turns)
        self._inherited_items = len(inherited)

        joined = fields | {"input": [*inherited, *_as_items(new_input)], "previous_response_id": None}
        content = json.dumps(joined, ensure_ascii=False).encode(errors="surrogatepass")
        if len(content) > limits.body:
            message = f"With its earlier turns, the request exceeds limits.body, {units.size(limits.body)}."
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
        await check_shape(content, limits)
        joined_body = inspect_body(content, limits)
        self._content = joined_body.content
        return joined_body

    def watch(self, parts: AsyncGenerator[Head | bytes, None]) -> AsyncGenerator[Head | bytes, None]:
        """The answer for the client. Its end is held back until the response is stored, so a follow-up finds it."""
        return self._rewrite(parts) if self._stores or self.previous_id else parts

    async def _rewrite(self, parts: AsyncGenerator[Head | bytes, None]) -> AsyncGenerator[Head | bytes, None]:
        async with aclosing(parts):
            head = await anext(parts)
            assert isinstance(head, Head)
            if head.status != HTTPStatus.OK or b"content-length" not in dict(head.headers):
                yield head
                async for piece in parts:
                    assert isinstance(piece, bytes)
                    yield await self._rewrite_events(piece) if _RESPONSE_MEMBER in piece else piece
                return
            answer = json.loads(b"".join([piece async for piece in parts if isinstance(piece, bytes)]))
        await self._rewrite_response(answer, answer)
        content = _dumps(answer)
        headers = [header for header in head.headers if header[0] != b"content-length"]
        yield Head(head.status, [*headers, (b"content-length", b"%d" % len(content))])
        yield content

    async def _rewrite_events(self, events: bytes) -> bytes:
        """A replica writes whole events, so `events` does not end within one."""
        lines = events.split(b"\n")
        for number, line in enumerate(lines):
            if line.startswith(_DATA) and _RESPONSE_MEMBER in line:
                event = json.loads(line.removeprefix(_DATA))
                if "response" in event:
                    await self._rewrite_response(event["response"], event)
                    lines[number] = _DATA + _dumps(event)
        return b"\n".join(lines)

    async def _rewrite_response(self, response: JsonObject, holder: JsonObject) -> None:
        """`holder` is the answer or the event that has the `kvgrid` member."""
        response["previous_response_id"] = self.previous_id
        if not self._stores:
            return
        response["id"] = self._id
        if response.get("status") not in _STORED_STATUSES:
            return
        items = _as_items(json.loads(self._content)["input"])
        finished = Finished(
            tenant=self._tenant,
            began_ms=self._began_ms,
            response={name: value for name, value in response.items() if name != "kvgrid"},
            inherited=items[: self._inherited_items],
            input=items[self._inherited_items :],
            output=[_as_input(item) for item in response["output"] if item["type"] not in _ITEMS_OF_SERVER_TOOLS],
        )
        holder.setdefault("kvgrid", {})["stored"] = await self._store.save(finished)


def items_of(turns: list[Turn]) -> list[Item]:
    return [item for turn in turns for item in (*turn["input"], *turn["output"])]


def _can_be_stored(fields: JsonObject) -> bool:
    """A client's `request_id` becomes the response's id, and is too weak to be a key. Harmony messages are no items."""
    return "request_id" not in fields and not fields.get("previous_input_messages")


def _refuse_other_state(fields: JsonObject) -> None:
    """vLLM would ignore a conversation, and for the background it would suggest its own store."""
    if fields.get("conversation") is not None:
        raise Refusal(HTTPStatus.BAD_REQUEST, "kvgrid keeps no `conversation`. Use `previous_response_id`.")
    if fields.get("background"):
        raise Refusal(HTTPStatus.BAD_REQUEST, "kvgrid runs no responses in the `background`. Use `stream`.")


def _as_items(given: str | list[Item] | None) -> list[Item]:
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    return list(given or ())


def _as_input(item: JsonObject) -> JsonObject:
    """An item of the output, without its nulls and without its logprobs, which are many times larger than its text."""
    kept = {name: value for name, value in item.items() if value is not None}
    if item["type"] == "message":
        kept["content"] = [{name: part[name] for name in part if name != "logprobs"} for part in item["content"]]
    return kept


def _dumps(value: JsonObject) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
