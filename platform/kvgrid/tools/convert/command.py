"""The `kvgrid convert` command. Imports wait until it runs, so that --help is quick."""

import os
from pathlib import Path
from typing import Annotated

import typer

from kvgrid_cache.types.errors import SetupError


def convert(
    config: Annotated[Path, typer.Argument(help="A Serve config or a RayService with llm_configs, or just those.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A new file. [default: print it]")] = None,
    image: Annotated[str | None, typer.Option(help="For a RayService: the pods' image, which has kvgrid.")] = None,
    redis_url: Annotated[str | None, typer.Option(help="[default: a RayService gets a Redis of its own]")] = None,
) -> None:
    """Turn a config of Ray Serve LLM into kvgrid's, and list what has no equivalent."""
    from kvgrid.tools.convert.conversion import convert_file, report

    if output is not None and os.path.lexists(output):
        raise SetupError(f"{output} exists, and is never overwritten. Name a new file.")
    text, notes = convert_file(config, image, redis_url)
    lines = report(notes)
    text = "".join(f"# {line}\n" for line in ["Converted from Ray Serve LLM by `kvgrid convert`.", *lines]) + text
    if output is None:
        typer.echo(text, nl=False)
    else:
        _write_new(output, text, like=config)
    typer.echo("\n".join(lines), err=True)
    if output is not None:
        typer.echo(f"\nWrote {output}. Check it with: kvgrid doctor {output}", err=True)


def _write_new(path: Path, text: str, like: Path) -> None:
    """The text may hold the tokens of `like`, so only those who can read that file can read this one."""
    try:
        mode = like.stat().st_mode & 0o666 | 0o600
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None
