"""The routes that retrieve and delete a stored response."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Literal, TypedDict

from fastapi import Request
from starlette.responses import Response

from kvgrid.gateway.cors import OwnResponse
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.response_draft import ResponseNotFound, items_of
from kvgrid.responses.store import Item, ResponseStore
from kvgrid_cache.types.json import JsonObject

_DEFAULT_PAGE_ITEMS = 20
_MAX_PAGE_ITEMS = 100
_PAGE_SIZES = {str(size): size for size in range(1, _MAX_PAGE_ITEMS + 1)}


class ItemPage(TypedDict):
    """One page of a response's input items."""

    object: Literal["list"]
    data: list[JsonObject]
    first_id: str | None
    last_id: str | None
    has_more: bool


class ResponseRoutes:
    """Answers from the store alone, so these routes need no replica."""

    def __init__(self, store: ResponseStore, tenant_of: Callable[[Request], str]) -> None:
        """`tenant_of` checks a request's key."""
        self._store = store
        self._tenant_of = tenant_of

    async def retrieve(self, request: Request, response_id: str) -> Response:
        tenant = self._tenant_of(request)
        if request.query_params.get("stream", "false").lower() != "false":
            raise Refusal(HTTPStatus.BAD_REQUEST, "A stored response cannot be streamed. Leave out `stream`.")
        response = await self._store.response(tenant, response_id)
        if response is None:
            raise ResponseNotFound(response_id)
        return OwnResponse(response)

    async def delete(self, request: Request, response_id: str) -> Response:
        if not await self._store.delete(self._tenant_of(request), response_id):
            raise ResponseNotFound(response_id)
        return OwnResponse({"id": response_id, "object": "response", "deleted": True})

    async def input_items(self, request: Request, response_id: str) -> Response:
        """All that the model was given for this response, with the earlier turns of its conversation."""
        turns = await self._store.turns(self._tenant_of(request), response_id)
        if turns is None:
            raise ResponseNotFound(response_id)
        items = [*items_of(turns[:-1]), *turns[-1]["input"]]
        return OwnResponse(_page(_listed(items), request))


def _listed(items: list[Item]) -> list[JsonObject]:
    """The items in their full form. Each gets an id that no other has, since a page is named by its last id."""
    listed: dict[str, JsonObject] = {}
    for position, item in enumerate(items):
        full = {"type": "message"} | item
        if not isinstance(full.get("id"), str) or full["id"] in listed:
            full["id"] = f"item_{position}"
        if full["type"] == "message" and isinstance(full.get("content"), str):
            full["content"] = [_text_part(full["content"], full.get("role"))]
        listed[full["id"]] = full
    return list(listed.values())


def _text_part(text: str, role: object) -> JsonObject:
    if role == "assistant":
        return {"type": "output_text", "text": text, "annotations": []}
    return {"type": "input_text", "text": text}


def _page(items: list[JsonObject], request: Request) -> ItemPage:
    order = request.query_params.get("order", "desc")
    size = _PAGE_SIZES.get(request.query_params.get("limit", str(_DEFAULT_PAGE_ITEMS)))
    after = request.query_params.get("after")
    if order not in ("asc", "desc"):
        raise Refusal(HTTPStatus.BAD_REQUEST, "`order` must be asc or desc.")
    if size is None:
        raise Refusal(HTTPStatus.BAD_REQUEST, f"`limit` must be a number from 1 to {_MAX_PAGE_ITEMS}.")
    ordered = items if order == "asc" else items[::-1]
    ids = [item["id"] for item in ordered]
    if after is not None and after not in ids:
        raise Refusal(HTTPStatus.BAD_REQUEST, "`after` must be the id of one of this response's input items.")

    start = 0 if after is None else ids.index(after) + 1
    data = ordered[start : start + size]
    return ItemPage(
        object="list",
        data=data,
        first_id=data[0]["id"] if data else None,
        last_id=data[-1]["id"] if data else None,
        has_more=start + size < len(ordered),
    )
