"""Tells a client that has asked for another route or method what is served."""

from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.routing import APIRoute
from starlette.responses import Response
from starlette.routing import Match

from kvgrid.gateway.cors import is_admin_path, route_path
from kvgrid.gateway.errors import Refusal

_MAX_QUOTED_PATH = 128


def explain_unknown_routes(app: FastAPI) -> None:
    """This also answers CORS preflights, since no route takes OPTIONS: a refusal's response does so by itself."""
    app.add_exception_handler(HTTPStatus.NOT_FOUND.value, _refuse)
    app.add_exception_handler(HTTPStatus.METHOD_NOT_ALLOWED.value, _refuse)


async def _refuse(request: Request, error: Exception) -> Response:
    path = route_path(request.scope)
    asked = f"{request.method} {path[:_MAX_QUOTED_PATH]}"
    routes = [route for route in request.app.routes if isinstance(route, APIRoute)]
    on_this_path = [route for route in routes if route.matches(request.scope)[0] is not Match.NONE]
    if on_this_path:
        methods = ", ".join(sorted({method for route in on_this_path for method in route.methods}))
        message = f"{asked} is not served. This path takes {methods}."
        return Refusal(HTTPStatus.METHOD_NOT_ALLOWED, message, {"allow": methods}).response()

    related = [route for route in routes if is_admin_path(route.path) == is_admin_path(path)]
    served = ", ".join(f"{method} {route.path_format}" for route in related for method in route.methods)
    return Refusal(HTTPStatus.NOT_FOUND, f"{asked} is not served. These routes are: {served}.").response()
