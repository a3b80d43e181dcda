"""The `kvgrid doctor` command. Imports wait until it runs, so that --help is quick."""

from pathlib import Path
from typing import Annotated

import typer


def doctor(
    config: Annotated[Path | None, typer.Argument(help="A Serve config, a RayService, or the arguments.")] = None,
    model: Annotated[str | None, typer.Option(help="A Hugging Face name or a folder. [default: SmolLM2-135M]")] = None,
    cache_dir: Annotated[list[str] | None, typer.Option(help="Repeat it per drive. [default: ~/.cache/kvgrid]")] = None,
    dram: Annotated[str | None, typer.Option(help="DRAM budget. [default: from the memory]")] = None,
    disk: Annotated[str | None, typer.Option(help="Disk budget; 0 for none. [default: half the free space]")] = None,
    shared_dir: Annotated[str | None, typer.Option(help="A folder or s3://BUCKET/PREFIX that clusters share.")] = None,
    redis_url: Annotated[str | None, typer.Option(help="[default: KVGRID_REDIS_URL, or redis-server]")] = None,
    machine: Annotated[
        bool | None,
        typer.Option(help="Check this machine too. [default: yes, but not for a RayService]", show_default=False),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Check a config, and that this machine can serve it. Exits with 1 on a failure, and with 0 on warnings."""
    from kvgrid.tools.doctor.examination import Options, examine
    from kvgrid.tools.doctor.findings import to_json, to_text, worst

    options = Options(
        top={"redis_url": redis_url},
        cache={"dirs": cache_dir, "dram": dram, "disk": disk, "shared": shared_dir},
        model={"model": model},
        machine=machine,
    )
    findings = examine(config, options)
    typer.echo(to_json(findings) if as_json else to_text(findings))
    raise typer.Exit(1 if worst(findings) == "failure" else 0)
