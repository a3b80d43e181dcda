"""Turns a client's HTTP request into the `Call` that a replica gets."""

from http import HTTPStatus
from typing import TypeVar

from fastapi import Request

from kvgrid.gateway.errors import Refusal
from kvgrid.messages import SHARE_HEADER, Call
from kvgrid_cache.types.keys import DEFAULT_TENANT

_KEY_HEADERS = {b"authorization", b"x-api-key"}
_WITHHELD_HEADERS = {*_KEY_HEADERS, SHARE_HEADER, b"content-length", b"transfer-encoding", b"connection"}

Choice = TypeVar("Choice", bound=str)


def new_call(request: Request, tenant: str = DEFAULT_TENANT) -> Call:
    """It has no body. `tenant` is the one whose cache it uses."""
    headers = [(name, value) for name, value in request.headers.raw if name not in _WITHHELD_HEADERS]
    path = request.scope["route"].path  # without the application's route prefix
    return Call(request.method, path, headers, b"", tenant)


def header_choice(request: Request, header: str, choices: tuple[Choice, ...]) -> Choice | None:
    """Which of `choices` a header names, in upper or lower case. None if the request lacks the header."""
    value = request.headers.get(header)
    if value is None:
        return None
    for choice in choices:
        if value.lower() == choice:
            return choice
    raise Refusal(HTTPStatus.BAD_REQUEST, f"{header} must be {' or '.join(choices)}.")
