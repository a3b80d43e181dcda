"""Runs one request through vLLM's ASGI application, in process, and writes the response to the gateway's socket."""

import json
from collections.abc import Callable
from http import HTTPStatus

from starlette.types import ASGIApp, Message

from kvgrid.messages import TOKEN_IDS_KEY, Call, Head
from kvgrid.relay.server import Answer
from kvgrid.replica.usage import Report, annotate_embeddings, annotate_events, annotate_json


class AsgiBridge:
    """Plays the ASGI server for one request, and adds the `kvgrid` member to its answer.

    A stream is passed on piece by piece. Any other answer is collected first, because its length changes.
    """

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
        self.on_beam_usage: Callable[[int, int], None] = lambda *_: None
        """Gets the prompt tokens and the output tokens that a whole answer to a beam search states."""

    async def run(self, app: ASGIApp) -> None:
        """Returns when `app` does. If the client goes, `app` hears of a disconnect."""
        tokenised = self._call.tokenised
        scope = {
            "type": "http",
            "asgi": {"version": "3.0"},
            "http_version": "1.1",
            "scheme": "http",
            "method": self._call.method,
            "path": self._call.path,
            "query_string": b"",
            "headers": self._call.headers,
            TOKEN_IDS_KEY: tokenised.token_ids if tokenised else [],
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
            content_type = dict(headers).get(b"content-type", b"")
            self._head = Head(message["status"], headers)
            self._is_stream = content_type.startswith(b"text/event-stream")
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
        if self._head.status == HTTPStatus.OK and self._call.path.startswith("/v1/"):
            annotate = annotate_embeddings if self._call.path == "/v1/embeddings" else annotate_json
            body = annotate(body, self._report)
            if self._call.beam_search:
                self._report_beam_usage(body)
        headers = [*self._head.headers, (b"content-length", b"%d" % len(body))]
        self._start(Head(self._head.status, headers))
        if body:
            await self._answer.write(body)

    def _report_beam_usage(self, body: bytes) -> None:
        usage = json.loads(body).get("usage") or {}
        if usage.get("completion_tokens") is not None:
            self.on_beam_usage(usage["prompt_tokens"], usage["completion_tokens"])

    def _start(self, head: Head) -> None:
        """Sends the head. That waits for the body's first bytes, because the gateway can retry only until then."""
        self._started = True
        if self._engine_failed():  # those bytes are the engine's error, and another replica can still answer
            self._answer.end(complete=False)
        else:
            self._answer.start(head)
