"""The Serve configs that ship with kvgrid, and the `kvgrid configs` command that copies them."""

import os
from pathlib import Path
from typing import Annotated

import typer

from kvgrid_cache.types.errors import SetupError


def configs_directory() -> Path:
    """A wheel has the folder inside the package. An editable install uses the one in the repository."""
    package = Path(__file__).resolve().parents[1]
    for directory in (package / "serve_configs", package.parent.parent / "serve_configs"):
        if directory.is_dir():
            return directory
    raise SetupError("This installation has no serve_configs folder. Install kvgrid again.")


def configs(directory: Annotated[Path, typer.Argument(help="Made if it does not exist.")]) -> None:
    """Copy the example configs to a directory. Files that are already there are kept."""
    source = configs_directory()
    directory = directory.expanduser()
    files = sorted(path for path in source.rglob("*") if path.is_file())
    for file in files:
        target = directory / file.relative_to(source)
        if os.path.lexists(target):
            typer.echo(f"kept   {target}")
            continue
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("xb") as copy:
                copy.write(file.read_bytes())
        except OSError as error:
            raise SetupError(f"Cannot write {target}: {error.strerror}.") from None
        typer.echo(f"wrote  {target}")
