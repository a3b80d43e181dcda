"""`kvgrid paced`: writes a paced model's folder, for use with plain `vllm serve`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

_SERVE_ENVIRONMENT = "KVGRID_PORTABLE_CPU=1 VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo"


def paced(
    pace: Annotated[str, typer.Argument(help="A GPU and a model, as in h200:llama-8b.")],
    folder: Annotated[Path, typer.Argument(help="Where to write the model.")],
) -> None:
    """Write a model that vLLM serves on a CPU at a simulated GPU's pace."""
    # These imports are slow, and the other commands should not wait for them.
    from kvgrid.paced.catalogue import named_pace
    from kvgrid.paced.folder import write_model

    chosen = named_pace(pace)
    write_model(chosen, folder)
    command = ["vllm", "serve", str(folder.absolute()), "--host=127.0.0.1", f"--served-model-name={chosen.served_name}"]
    typer.echo(f"Wrote a simulated {chosen.name}. Its answers mean nothing. Serve it with:", err=True)
    typer.echo(f"{_SERVE_ENVIRONMENT} {shlex.join(command)}")
