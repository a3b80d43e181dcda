"""Sends a replica's answer to the client as it comes, and stops it when the client goes."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from http import HTTPStatus

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvgrid import units
from kvgrid.gateway.errors import Refusal
from kvgrid.messages import Head


class RelayResponse(Response):
    """Unlike a StreamingResponse, it also notices a disconnect while it is waiting for the status line."""

    def __init__(self, parts: AsyncGenerator[Head | bytes, None], limit: int, on_status: Callable[[int], None]) -> None:
        """Serve's Python proxy buffers all that a slow client has not read, so `limit` bounds a stream's length."""
        super().__init__()
        self._parts, self._limit, self._on_status = parts, limit, on_status

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        relaying, listening = (
            asyncio.create_task(self._relay(scope, receive, send)),
            asyncio.create_task(disconnected()),
        )
        try:
            await asyncio.wait([relaying, listening], return_when=asyncio.FIRST_COMPLETED)
            if relaying.done() and not relaying.cancelled():
                relaying.result()
        finally:
            relaying.cancel()
            listening.cancel()

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        sent, is_stream = 0, False
        try:
            async with aclosing(self._parts):
                async for part in self._parts:
                    if isinstance(part, Head):
                        self._on_status(part.status)
                        is_stream = b"content-length" not in dict(part.headers)
                        await send({"type": "http.response.start", "status": part.status, "headers": part.headers})
                        continue
                    if is_cut := is_stream and (sent := sent + len(part)) > self._limit:
                        message = f"The stream exceeds limits.stream, {units.size(self._limit)}."
                        error = json.dumps({"type": "error"} | Refusal(HTTPStatus.BAD_REQUEST, message).content)
                        part = f"event: error\ndata: {error}\n\n".encode()
                    await send({"type": "http.response.body", "body": part, "more_body": True})
                    if is_cut:
                        break
        except Refusal as refusal:
            self._on_status(refusal.status)
            await refusal.response()(scope, receive, send)
        else:
            await send({"type": "http.response.body", "body": b""})
