"""`kvgrid status`."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Annotated

import typer

from kvgrid.gateway.admin.answers import StatusAnswer
from kvgrid.tools.admin.client import DEFAULT_URL, AdminClient, AdminKey, Url
from kvgrid_cache.types.errors import SetupError

_POLL_S = 2.0


def status(
    watch: Annotated[bool, typer.Option("--watch", help="Redraw every 2 s until Ctrl-C.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON; with --watch, one line per poll.")] = False,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Show a server's health, nodes, hits, misses and usage. Exits with 1 if anything is degraded."""
    from kvgrid.tools.admin import status_view

    client = AdminClient(url, admin_key)
    if watch:
        with suppress(KeyboardInterrupt):
            if as_json:
                _follow_as_json(_polls(client))
            else:
                status_view.follow(_polls(client))
        return
    answer = client.status()
    if as_json:
        typer.echo(json.dumps(answer, indent=2))
    else:
        status_view.show(answer)
    if answer["degraded"]:
        raise typer.Exit(1)


def _follow_as_json(polls: Iterable[StatusAnswer | SetupError]) -> None:
    for poll in polls:
        line = {"error": str(poll)} if isinstance(poll, SetupError) else poll
        typer.echo(json.dumps(line))


def _polls(client: AdminClient) -> Iterator[StatusAnswer | SetupError]:
    """Never ends. A failed poll yields its error, so that watching outlasts a restart of the server."""
    while True:
        try:
            yield client.status()
        except SetupError as error:
            yield error
        time.sleep(_POLL_S)
