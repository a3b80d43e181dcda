"""Sends a replica's answer to the client as it comes, and stops it when the client goes."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from http import HTTPStatus

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvgrid import units
from kvgrid.gateway.errors import Refusal
from kvgrid.messages import Head


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class RelayResponse(Response):
    """Streams a replica's answer. Unlike a StreamingResponse, it also notices a disconnect before the head."""

    def __init__(
        self,
        parts: AsyncGenerator[Head | bytes, None],
        limit: int,
        on_status: Callable[[int], None],
        headers: Sequence[tuple[bytes, bytes]] = (),
    ) -> None:
        """The response closes `parts`, and calls `on_status` once with the status that the client gets.

        `limit` bounds a stream's bytes, because Serve's Python proxy buffers all that a slow client has not read.
        `headers` are added to the replica's.
        """
        super().__init__()
        self._parts = parts
        self._limit = limit
        self._on_status = on_status
        self._added_headers = headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        relaying = asyncio.create_task(self._relay(scope, receive, send))
        listening = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            await asyncio.wait([relaying, listening], return_when=asyncio.FIRST_COMPLETED)
            if relaying.done() and not relaying.cancelled():
                relaying.result()
        finally:
            relaying.cancel()
            listening.cancel()

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        body_bytes = 0
        is_stream = False
        try:
            async with aclosing(self._parts):
                async for part in self._parts:
                    if isinstance(part, Head):
                        self._on_status(part.status)
                        is_stream = b"content-length" not in dict(part.headers)
                        headers = [*part.headers, *self._added_headers]
                        await send({"type": "http.response.start", "status": part.status, "headers": headers})
                        continue
                    body_bytes += len(part)
                    if is_stream and body_bytes > self._limit:
                        await send({"type": "http.response.body", "body": self._limit_event(scope), "more_body": True})
                        break
                    await send({"type": "http.response.body", "body": part, "more_body": True})
        except Refusal as refusal:
            self._on_status(refusal.status)
            await refusal.response()(scope, receive, send)
        else:
            await send({"type": "http.response.body", "body": b""})

    def _limit_event(self, scope: Scope) -> bytes:
        """The last event of a stream that is too long."""
        refusal = Refusal(HTTPStatus.BAD_REQUEST, f"The stream exceeds limits.stream, {units.size(self._limit)}.")
        return refusal.event(scope)
