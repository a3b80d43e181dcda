"""The gateway's own refusals, in the shape of the API that was called. Errors about content come from vLLM."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Literal, TypedDict

from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from kvgrid.gateway.cors import OwnResponse, route_path

_TEMPORARY_STATUSES = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_ANTHROPIC_TYPES = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.FORBIDDEN: "permission_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "overloaded_error",
}


class ErrorDetails(TypedDict):
    """The member `error` of an answer in OpenAI's shape."""

    message: str
    type: str
    param: str | None
    code: int


class AnthropicDetails(TypedDict):
    """The member `error` of an answer in Anthropic's shape."""

    type: str
    message: str


class TypedError(TypedDict):
    """An error of Anthropic's, or the event that ends a stream of either API."""

    type: Literal["error"]
    error: AnthropicDetails | ErrorDetails


class Refusal(Exception):
    """Ends a request with an HTTP error. Raise it anywhere in a route, and the client gets its `response`."""

    def __init__(self, status: HTTPStatus, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = {"retry-after": "1"} if status in _TEMPORARY_STATUSES else {}
        self.headers.update(headers or {})

    @property
    def details(self) -> ErrorDetails:
        error_type = self.status.phrase.replace(" ", "").removesuffix("Error") + "Error"
        return ErrorDetails(message=str(self), type=error_type, param=None, code=self.status.value)

    @property
    def anthropic_details(self) -> AnthropicDetails:
        is_server_error = self.status >= HTTPStatus.INTERNAL_SERVER_ERROR
        usual_type = "api_error" if is_server_error else "invalid_request_error"
        return AnthropicDetails(type=_ANTHROPIC_TYPES.get(self.status, usual_type), message=str(self))

    def response(self) -> JSONResponse:
        return _RefusalResponse(self)

    def event(self, scope: Scope) -> bytes:
        """The server-sent event that ends a stream with this refusal."""
        details = self.anthropic_details if _is_for_anthropic(scope) else self.details
        data = json.dumps(TypedError(type="error", error=details))
        return f"event: error\ndata: {data}\n\n".encode()


class _RefusalResponse(OwnResponse):
    """Has OpenAI's shape, unless it is sent to a request of Anthropic's API."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__({"error": refusal.details}, refusal.status, refusal.headers)
        self._anthropic_error = TypedError(type="error", error=refusal.anthropic_details)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if _is_for_anthropic(scope):
            self.body = self.render(self._anthropic_error)
            self.headers["content-length"] = str(len(self.body))
        await super().__call__(scope, receive, send)


def _is_for_anthropic(scope: Scope) -> bool:
    """Both APIs have /v1/models, so Anthropic's clients are also known by their version header."""
    if "path" in scope and route_path(scope).startswith("/v1/messages"):
        return True
    return any(name == b"anthropic-version" for name, _ in scope.get("headers", ()))
