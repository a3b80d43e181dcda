"""Gives the gateway's own answers the CORS headers that vLLM gives to its own."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

CorsOptions = Mapping[str, Any]
"""The keyword arguments with which vLLM makes its `CORSMiddleware`."""
_ADMIN_PREFIX = "/cache"
_USUAL_HEADERS = (b"content-length", b"content-type")


def set_cors_options(app: FastAPI, options: Callable[[], CorsOptions]) -> None:
    app.state.cors_options = options


def route_path(scope: Scope) -> str:
    """The request's path, without the application's route prefix."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


def is_admin_path(path: str) -> bool:
    return path == _ADMIN_PREFIX or path.startswith(f"{_ADMIN_PREFIX}/")


class OwnResponse(JSONResponse):
    """An answer that no replica has made. To a CORS preflight, it answers as vLLM would.

    The /cache routes get no CORS headers, since other sites must not read them.
    """

    def render(self, content: object) -> bytes:
        return json.dumps(content).encode()  # as ASCII, since a client's text may have half of a surrogate pair

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        options = getattr(scope["app"].state, "cors_options", None) if "app" in scope else None
        if options is None or is_admin_path(route_path(scope)):
            await super().__call__(scope, receive, send)
            return
        own = [name.decode() for name, _ in self.raw_headers if name not in _USUAL_HEADERS]
        exposed = [*own, "x-request-id"]  # Serve adds that one
        await CORSMiddleware(super().__call__, expose_headers=exposed, **options())(scope, receive, send)
