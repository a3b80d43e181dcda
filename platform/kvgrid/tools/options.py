"""For commands that pass their options to a pydantic model, which holds the defaults. It imports nothing slow."""

from collections.abc import Container
from typing import Any

import typer

from kvgrid_cache.types.json import JsonObject

_NOT_GIVEN: tuple[object, ...] = (None, (), [])


def option(help: str, *names: str, **settings: Any) -> Any:
    """An option whose default Typer does not know. State the model's default in `help`."""
    return typer.Option(*names, help=help, show_default=False, **settings)


def given_options(context: typer.Context, names: Container[str]) -> JsonObject:
    """Those of the options in `names` that the user gave, not yet checked."""
    return {name: value for name, value in context.params.items() if name in names and value not in _NOT_GIVEN}
