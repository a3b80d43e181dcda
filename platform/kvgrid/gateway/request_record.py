"""What the gateway notes about each HTTP request, for its log line, its tenant's usage and its tenant's limits."""

import logging
import time
import uuid
from collections.abc import Awaitable, Callable, Iterable
from http import HTTPStatus
from urllib.parse import quote_from_bytes

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvgrid.relay.channel import Usage
from kvgrid.relay.client import Reply

CLIENT_LEFT = 499
"""The status of a request whose client left before the answer began. The number is nginx's."""
MAX_ID_LENGTH = 128
_ID_HEADER = b"x-request-id"
_ID_PUNCTUATION = ":/=+@;,"
"""With letters, digits and `_.-~`, these stay as they are in an id."""
_RATE_LIMIT_PREFIX = b"x-ratelimit-"
_SCOPE_KEY = "kvgrid.record"
logger = logging.getLogger("ray.serve")

RecordCallback = Callable[["RequestRecord"], None]


class RequestRecord:
    """One request, from its arrival until its usage is final. Use it on the gateway's event loop.

    It must hold no text of the client's but the id. So set `tenant` and `model` only to names from the config.
    """

    def __init__(self, request_id: str, method: str) -> None:
        self.id = request_id
        self.method = method
        self.route: str | None = None
        """The route's pattern, since a path can hold a secret. None if no route matched."""
        self.tenant: str | None = None
        """The key's own tenant, even if it shares another's cache."""
        self.model: str | None = None
        self.replica: str | None = None
        """The last one that got the request, with its rank if it has several."""
        self.tries = 0
        self.status = CLIENT_LEFT
        self.rate_limited = False
        """Whether a limit of its own tenant refused it. A full queue gives the same status."""
        self.arrived_wall_time = time.time()
        self.arrived_at = time.monotonic()
        self.sent_at: float | None = None
        """When it first went to a replica."""
        self.ended_at = self.arrived_at
        self._reply: Reply | None = None
        self._callbacks: list[RecordCallback] = []

    @classmethod
    def of(cls, request: Request) -> "RequestRecord":
        """The record that `RecordRequests` has made. Without that middleware it is one that never finishes."""
        record: RequestRecord | None = request.scope.get(_SCOPE_KEY)
        return record or cls("", request.method)

    def sent_to(self, model: str, replica: str | None, reply: Reply) -> None:
        """Notes a try. It takes the place of the one before, so a request that is retried counts once."""
        self.model = model
        self.replica = replica
        self.tries += 1
        self.sent_at = self.sent_at or time.monotonic()
        self._reply = reply

    def answered(self, status: int, headers: Iterable[tuple[bytes, bytes]]) -> None:
        self.status = int(status)
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            self.rate_limited = any(name.startswith(_RATE_LIMIT_PREFIX) for name, _ in headers)

    def on_finished(self, callback: RecordCallback) -> None:
        """`callback` runs once, however the request ends, when its usage is final."""
        self._callbacks.append(callback)

    @property
    def first_token_at(self) -> float | None:
        return self._reply.first_token_at if self._reply else None

    @property
    def cancelled(self) -> bool:
        """Whether the answer was stopped before its end: because the client left, or by `limits.stream`."""
        if self.status == CLIENT_LEFT:
            return True
        return self._reply is not None and self._reply.cancelled and not self._reply.complete

    @property
    def broke_off(self) -> bool:
        """Whether the replica failed after the answer had begun."""
        if self._reply is None or self.status != HTTPStatus.OK:
            return False
        return not (self._reply.complete or self._reply.cancelled)

    @property
    def usage(self) -> Usage | None:
        """What the tenant is charged. None if the request reached no engine, or was answered with an error."""
        if self._reply is None or self.status not in (HTTPStatus.OK, CLIENT_LEFT):
            return None
        return self._reply.usage

    @property
    def used_tokens(self) -> int:
        """The prompt and output tokens of `usage`."""
        usage = self.usage
        return usage.prompt_tokens + usage.output_tokens if usage else 0

    def end(self) -> None:
        """The client has had its answer, or has gone. A cancelled request finishes when its replica has stopped it."""
        self.ended_at = time.monotonic()
        if self._reply is None:
            self._finish()
        else:
            self._reply.when_settled(self._finish)

    def _finish(self) -> None:
        for callback in self._callbacks:
            try:
                callback(self)
            except Exception:  # this may run in the task that reads all of a replica's answers
                logger.exception("Could not account for a request")
        self._callbacks.clear()


class RecordRequests:
    """ASGI middleware that gives each request an id and a `RequestRecord`, and ends the record."""

    def __init__(self, app: ASGIApp, on_started: RecordCallback) -> None:
        self._app = app
        self._on_started = on_started

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        record = RequestRecord(_settle_id(scope), scope["method"])
        scope[_SCOPE_KEY] = record
        self._on_started(record)

        def note_status(message: Message) -> Awaitable[None]:  # it is no coroutine, which would slow each token
            if "status" in message:
                record.answered(message["status"], message.get("headers", ()))
            return send(message)

        try:
            await self._app(scope, receive, note_status)
        except Exception:
            if record.status == CLIENT_LEFT:
                record.status = HTTPStatus.INTERNAL_SERVER_ERROR.value
            raise
        finally:
            record.route = getattr(scope.get("route"), "path", None)
            record.end()


def _settle_id(scope: Scope) -> str:
    """Returns the request's id, cut and percent-encoded, and leaves only that form in the request's headers.

    Serve has made an id if the client sent none, and Serve puts it in the answer.
    """
    given = next((value for name, value in scope["headers"] if name == _ID_HEADER), b"")
    request_id = quote_from_bytes(given[:MAX_ID_LENGTH], _ID_PUNCTUATION)[:MAX_ID_LENGTH] or str(uuid.uuid4())
    others = [header for header in scope["headers"] if header[0] != _ID_HEADER]
    scope["headers"] = [*others, (_ID_HEADER, request_id.encode())]
    return request_id
