"""`kvgrid reload`, and the socket on which `kvgrid up` waits for it.

To connect is the whole request. The answer is lines of text, of which the last starts with `DONE` or `FAILED`.
"""

import os
import socket
from typing import Annotated

import typer

from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.protocol import is_same_user

DEFAULT_PORT = 8000
DONE = "done: "
FAILED = "failed: "


def socket_address(port: int) -> str:
    """A name in Linux's abstract namespace, which leaves no file behind."""
    return f"\0kvgrid-up-{os.getuid()}-{port}"


def reload(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port that kvgrid up serves on.")] = DEFAULT_PORT,
) -> None:
    """Make a running `kvgrid up` apply its changed config file. It refuses a bad one, and keeps serving."""
    with socket.socket(socket.AF_UNIX) as connection:
        if connection.connect_ex(socket_address(port)) or not is_same_user(connection):
            raise SetupError(
                f"No `kvgrid up` of this user serves on port {port} of this machine. "
                "Give its --port. On your own Ray cluster, use `serve deploy`."
            )
        for line in connection.makefile(encoding="utf-8"):
            if line.startswith(FAILED):
                raise SetupError(line.removeprefix(FAILED).rstrip())
            typer.echo(line.removeprefix(DONE), nl=False)
            if line.startswith(DONE):
                return
    raise SetupError("kvgrid up has stopped.")
