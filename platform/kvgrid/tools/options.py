"""What the commands whose options a pydantic model checks have in common. It imports nothing slow."""

from collections.abc import Container
from typing import Any

import typer


def option(help: str, *names: str, **settings: Any) -> Any:
    """The default is the model's, so the help text states it."""
    return typer.Option(*names, help=help, show_default=False, **settings)


def given_options(context: typer.Context, names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in context.params.items() if name in names and value not in (None, (), [])}
