"""`kvgrid status`."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

import typer

from kvgrid.tools.admin.client import DEFAULT_URL, AdminKey, Url, request
from kvgrid_cache.types.errors import SetupError

_POLL_S = 2.0


def status(
    watch: Annotated[bool, typer.Option("--watch", help="Redraw every 2 s until Ctrl-C.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON; with --watch, one line per poll.")] = False,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Show a server's health, nodes, hits and misses. Exits with 1 if anything is degraded."""
    from kvgrid.tools.admin import status_view

    if watch:
        with suppress(KeyboardInterrupt):
            if as_json:
                for poll in _polls(url, admin_key):
                    typer.echo(json.dumps({"error": str(poll)} if isinstance(poll, SetupError) else poll))
            else:
                status_view.follow(_polls(url, admin_key))
        return
    answer = _fetch(url, admin_key)
    if as_json:
        typer.echo(json.dumps(answer, indent=2))
    else:
        status_view.show(answer)
    if answer["degraded"]:
        raise typer.Exit(1)


def _fetch(url: str, key: str | None) -> dict[str, Any]:
    answer = request(url, key, "/cache/status")
    if "degraded" not in answer:
        raise SetupError(f"{url} is not a kvgrid server of this version: /cache/status gave something else.")
    return answer


def _polls(url: str, key: str | None) -> Iterator[dict[str, Any] | SetupError]:
    while True:
        try:
            yield _fetch(url, key)
        except SetupError as error:
            yield error
        time.sleep(_POLL_S)
