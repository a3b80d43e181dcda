"""Sends a replica's answer to the client as it comes, and stops it when the client goes."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvgrid.gateway.errors import Refusal
from kvgrid.messages import Head


class RelayResponse(Response):
    """Unlike a StreamingResponse, it also notices a disconnect while it is waiting for the status line."""

    def __init__(self, parts: AsyncGenerator[Head | bytes, None]) -> None:
        super().__init__()
        self._parts = parts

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
        try:
            async with aclosing(self._parts):
                async for part in self._parts:
                    if isinstance(part, Head):
                        await send({"type": "http.response.start", "status": part.status, "headers": part.headers})
                    else:
                        await send({"type": "http.response.body", "body": part, "more_body": True})
        except Refusal as refusal:
            await refusal.response()(scope, receive, send)
        else:
            await send({"type": "http.response.body", "body": b""})
