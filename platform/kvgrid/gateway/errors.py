"""The gateway's own refusals, in OpenAI's error shape. Errors about a request's content come from vLLM."""

from http import HTTPStatus

from starlette.responses import JSONResponse


class Refusal(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status

    def response(self) -> JSONResponse:
        kind = self.status.phrase.replace(" ", "").removesuffix("Error") + "Error"
        error = {"message": str(self), "type": kind, "param": None, "code": self.status.value}
        return JSONResponse({"error": error}, self.status)
