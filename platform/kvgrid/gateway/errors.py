"""The gateway's own refusals, in OpenAI's error shape. Errors about a request's content come from vLLM."""

from http import HTTPStatus

from starlette.responses import JSONResponse


class Refusal(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def content(self) -> dict[str, object]:
        kind = self.status.phrase.replace(" ", "").removesuffix("Error") + "Error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.status.value}}

    def response(self) -> JSONResponse:
        may_pass = self.status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
        return JSONResponse(self.content, self.status, {"retry-after": "1"} if may_pass else None)
