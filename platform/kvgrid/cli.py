"""The `kvgrid` command. Imports wait until a command needs them, so that --help is quick."""

import sys
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from kvgrid.tools.admin.cache import cache
from kvgrid.tools.admin.status import status
from kvgrid.tools.bench.command import bench
from kvgrid.tools.convert.command import convert
from kvgrid.tools.doctor.command import doctor
from kvgrid.tools.examples import configs
from kvgrid.tools.paced import paced
from kvgrid.tools.plan.command import plan
from kvgrid.tools.up.reload_command import DEFAULT_PORT, reload
from kvgrid_cache.types.errors import SetupError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(cache, name="cache")

_USUAL_DASHBOARD_PORT = 8265


class Restore(StrEnum):
    """The values of `cache.restore`, as an enum for Typer."""

    AUTO = "auto"
    ALWAYS = "always"


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"kvgrid {version('kvgrid')}")
        raise typer.Exit


@app.callback()
def _commands(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """LLM serving on Ray Serve and vLLM, with DRAM and NVMe pooled into one KV cache."""


@app.command(options_metavar="[OPTIONS]", epilog="Flags after -- go to vLLM, as in: kvgrid up -- --max-model-len 4096")
def up(
    context: typer.Context,
    config: Annotated[Path | None, typer.Argument(help="A Serve config, or the application's arguments.")] = None,
    model: Annotated[str | None, typer.Option(help="A Hugging Face name or a folder. [default: SmolLM2-135M]")] = None,
    pace: Annotated[str | None, typer.Option(help="Simulate a GPU and a model, as in h200:llama-8b.")] = None,
    drive_rate: Annotated[str | None, typer.Option(help="Simulated disk reads a second. [default: 7GB]")] = None,
    replicas: Annotated[int | None, typer.Option(min=1, help="Engines per model. [default: 1]")] = None,
    nodes: Annotated[int, typer.Option(min=1, help="Ray nodes on this machine, each with its own shard.")] = 1,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="[default: 8000]")] = None,
    cache_dir: Annotated[list[str] | None, typer.Option(help="Repeat it per drive. [default: ~/.cache/kvgrid]")] = None,
    dram: Annotated[str | None, typer.Option(help="DRAM budget per node. [default: by the machine]")] = None,
    disk: Annotated[str | None, typer.Option(help="Disk budget per node; 0 for none. [default: by the drive]")] = None,
    shared_dir: Annotated[str | None, typer.Option(help="A folder or s3://BUCKET/PREFIX that clusters share.")] = None,
    shared_size: Annotated[str | None, typer.Option(help="Its cap. [default: the one it has, or up to 1TiB]")] = None,
    restore: Annotated[Restore | None, typer.Option(help="always takes a hit even if recomputing is faster.")] = None,
    record_dir: Annotated[str | None, typer.Option(help="Write the traffic there as a trace, with no text.")] = None,
    redis_url: Annotated[str | None, typer.Option(help="[default: KVGRID_REDIS_URL, or a private Redis]")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="KVGRID_API_KEY", help="Required of clients.")] = None,
    admin_key: Annotated[str | None, typer.Option(envvar="KVGRID_ADMIN_KEY", help="Required for /cache/*.")] = None,
    dashboard: Annotated[bool, typer.Option(help="Start Ray's dashboard.")] = True,
) -> None:
    """Serve on this machine until Ctrl-C. Options override the config file."""
    from kvgrid.paced.settings import install_model
    from kvgrid.tools.up.listen import Listen
    from kvgrid.tools.up.local_cluster import LocalCluster
    from kvgrid.tools.up.processes import free_port
    from kvgrid.tools.up.source import ConfigSource

    if pace is not None:
        if model is not None:
            raise SetupError("Give either --model or --pace, which brings a model of its own.")
        model = install_model(pace)
    source = ConfigSource(
        path=config,
        top={"record_dir": record_dir, "redis_url": redis_url, "api_key": api_key, "admin_key": admin_key},
        cache={
            "dirs": cache_dir,
            "dram": dram,
            "disk": disk,
            "shared": shared_dir,
            "shared_size": shared_size,
            "restore": restore.value if restore else None,
        },
        model={"model": model, "replicas": replicas},
        engine_flags=context.obj or [],
        nodes=nodes,
        drive_rate=drive_rate,
    )
    with source.read() as first, suppress(KeyboardInterrupt):  # the local cluster inherits the config's variables
        for warning in first.warnings:
            typer.echo(f"Warning: {warning}", err=True)
        dashboard_port = free_port(preferred=_USUAL_DASHBOARD_PORT) if dashboard else None
        listen = Listen(host, port or first.file.port or DEFAULT_PORT, dashboard_port)
        LocalCluster(source, first, listen).run()


app.command()(reload)
app.command(epilog="Flags after -- go to the vLLM of each arm.")(bench)
app.command()(plan)
app.command()(paced)
app.command()(status)
app.command()(doctor)
app.command()(convert)
app.command()(configs)


def main() -> None:
    """Everything after the first `--` is for vLLM. A command finds those flags in its context's `obj`."""
    arguments = sys.argv[1:]
    engine_flags: list[str] = []
    if "--" in arguments:
        separator = arguments.index("--")
        engine_flags = arguments[separator + 1 :]
        arguments = arguments[:separator]
    try:
        app(arguments, prog_name="kvgrid", obj=engine_flags)
    except SetupError as error:
        sys.exit(f"kvgrid: {error}")
