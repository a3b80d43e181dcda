"""Runs one request through vLLM's ASGI application, in process, and writes the response to the gateway's socket."""

from collections.abc import Awaitable, Callable
from typing import Any

from kvgrid.messages import TOKEN_IDS_KEY, Call, Head
from kvgrid.relay.server import Answer
from kvgrid.replica.usage import Report, annotate_events, annotate_json

Message = dict[str, Any]


class AsgiBridge:
    """The ASGI server's side of one request."""

    def __init__(self, call: Call, answer: Answer, report: Report, engine_failed: Callable[[], bool]) -> None:
        self._call = call
        self._answer = answer
        self._report = report
        self._engine_failed = engine_failed
        self._body_read = False
        self._head = Head(0, [])
        self._is_stream = False
        self._started = False
        self._pieces: list[bytes] = []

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
            TOKEN_IDS_KEY: self._call.tokenised.token_ids if self._call.tokenised else [],
        }
        await app(scope, self._receive, self._send)

    async def _receive(self) -> Message:
        if not self._body_read:
            self._body_read = True
            return {"type": "http.request", "body": self._call.body}
        await self._answer.ended.wait()  # vLLM listens twice in turn, so the disconnect must repeat
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = [(name, value) for name, value in message["headers"] if name != b"content-length"]
            self._head = Head(message["status"], headers)
            self._is_stream = dict(headers).get(b"content-type", b"").startswith(b"text/event-stream")
            return
        body = message.get("body", b"")
        is_last = not message.get("more_body")
        if not self._is_stream:
            self._pieces.append(body)
            if is_last:
                await self._send_whole(b"".join(self._pieces))
        elif body:
            if not self._started:
                self._start(self._head)
            await self._answer.write(annotate_events(body, self._report))
        if is_last:
            self._answer.end(complete=self._started)

    async def _send_whole(self, body: bytes) -> None:
        if self._head.status == 200 and self._call.path.startswith("/v1/"):
            body = annotate_json(body, self._report)
        self._start(Head(self._head.status, [*self._head.headers, (b"content-length", b"%d" % len(body))]))
        if body:
            await self._answer.write(body)

    def _start(self, head: Head) -> None:
        """The head waits for the body's first bytes, so that a request can be retried until then."""
        self._started = True
        if self._engine_failed():  # those bytes are its error, and the gateway can still try another replica
            self._answer.end(complete=False)
        else:
            self._answer.start(head)
