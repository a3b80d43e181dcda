"""Plays one call to vLLM's ASGI application, in process."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from kvgrid.messages import Call, Head, Part, Prefilled
from kvgrid.replica.usage import Report, annotate_events, annotate_json

Message = dict[str, Any]
_PREFILLED: Message = {"type": "prefilled"}
_ENDED: Message = {"type": "ended"}


class Exchange:
    def __init__(self, call: Call, body: bytes) -> None:
        self._call, self._unread = call, [body]
        self._outbox: asyncio.Queue[Message] = asyncio.Queue()
        self._gone = asyncio.Event()

    def first_token(self) -> None:
        self._outbox.put_nowait(_PREFILLED)

    def hang_up(self) -> None:
        self._gone.set()
        self._outbox.put_nowait(_ENDED)

    async def run(self, app: Callable[..., Awaitable[None]]) -> None:
        scope = {
            "type": "http",
            "asgi": {"version": "3.0"},
            "http_version": "1.1",
            "scheme": "http",
            "method": self._call.method,
            "path": self._call.path,
            "query_string": b"",
            "headers": self._call.headers,
        }
        try:
            await app(scope, self._receive, self._outbox.put)
        finally:
            self._outbox.put_nowait(_ENDED)

    async def parts(self, report: Report) -> AsyncIterator[Part]:
        """Yields what is ready in as few parts as it can, and never waits for more."""
        announced = False
        while (start := await self._outbox.get()) is _PREFILLED:
            if not announced and self._outbox.empty():
                announced = True
                yield Prefilled()
        if start is _ENDED:
            return
        headers = [(name, value) for name, value in start["headers"] if name != b"content-length"]
        if not dict(headers).get(b"content-type", b"").startswith(b"text/event-stream"):
            body = b"".join([piece async for piece in self._body()])
            if start["status"] == 200 and self._call.path.startswith("/v1/"):
                body = annotate_json(body, report)
            yield Head(start["status"], [*headers, (b"content-length", b"%d" % len(body))])
            yield body
            return
        yield Head(start["status"], headers)
        async for piece in self._body():
            yield annotate_events(piece, report)

    async def _body(self) -> AsyncIterator[bytes]:
        more = True
        while more:
            ready = [await self._outbox.get()]
            ready += [self._outbox.get_nowait() for _ in range(self._outbox.qsize())]
            more = all(message is _PREFILLED or message.get("more_body") for message in ready)
            if piece := b"".join(message.get("body", b"") for message in ready):
                yield piece

    async def _receive(self) -> Message:
        if self._unread:
            return {"type": "http.request", "body": self._unread.pop()}
        await self._gone.wait()  # vLLM listens twice in turn, so the disconnect must repeat
        return {"type": "http.disconnect"}
