"""The gateway's own refusals, in OpenAI's error shape. Errors about a request's content come from vLLM."""

from http import HTTPStatus
from typing import TypedDict

from starlette.responses import JSONResponse

_TEMPORARY_STATUSES = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


class ErrorDetails(TypedDict):
    """The member `error` of an answer."""

    message: str
    type: str
    param: None
    code: int


class Refusal(Exception):
    """Ends a request with an HTTP error. Raise it anywhere in a route, and the client gets its `response`."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def details(self) -> ErrorDetails:
        error_type = self.status.phrase.replace(" ", "").removesuffix("Error") + "Error"
        return ErrorDetails(message=str(self), type=error_type, param=None, code=self.status.value)

    def response(self) -> JSONResponse:
        headers = {"retry-after": "1"} if self.status in _TEMPORARY_STATUSES else None
        return JSONResponse({"error": self.details}, self.status, headers)
