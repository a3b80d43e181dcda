"""`kvgrid cache`: one command for each /cache route."""

import json
import re
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from kvgrid.tools.admin.client import DEFAULT_URL, AdminKey, Url, request
from kvgrid.tools.admin.explanation import explanation
from kvgrid.tools.admin.request_files import read_one
from kvgrid_cache.types.errors import SetupError

cache = typer.Typer(no_args_is_help=True, help="Control the cache of a running server.")

_FILE_HELP = "A file with a request's JSON body; - for standard input."
RequestFile = Annotated[Path, typer.Argument(help=_FILE_HELP)]
Tenant = Annotated[str | None, typer.Option(help="Whose cache. [default: default]")]


class _Tier(StrEnum):
    HBM = "hbm"
    DRAM = "dram"
    DISK = "disk"


def _finish(message: str, answer: dict[str, Any], consequence: str) -> None:
    typer.echo(message)
    if unreachable := answer["unreachable"]:
        who = "; ".join(f"{part['id'] or part['node'][:12]} ({part['problems'][0]})" for part in unreachable)
        raise SetupError(f"No answer from {who}. {consequence}")


@cache.command()
def explain(
    file: RequestFile,
    tenant: Tenant = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the server's answer.")] = False,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Show where a prompt's prefix lies, where it would be routed, and why."""
    answer = request(url, admin_key, "/cache/explain", read_one(file) | {"tenant": tenant})
    _finish(json.dumps(answer) if as_json else "\n".join(explanation(answer)), answer, "Its chunks are not shown.")


@cache.command()
def warm(
    file: Annotated[Path, typer.Argument(help="JSONL: request bodies, or an OpenAI batch file.")],
    tenant: Tenant = None,
    concurrency: Annotated[int, typer.Option(min=1, help="Requests at once.")] = 4,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Compute and store the prompts in a file."""
    from kvgrid.tools.admin.warm import warm_from

    counts = warm_from(
        file, lambda order: request(url, admin_key, "/cache/warm", order | {"tenant": tenant}), concurrency
    )
    message = f"Warmed {counts['warmed']:,} requests: {counts['tokens']:,} tokens, {counts['cached']:,} cached before."
    _finish(message, request(url, admin_key, "/cache/flush", {}), "Some chunks may not be on disk.")
    if counts["failed"]:
        raise SetupError(f"{counts['failed']:,} requests were not warmed.")


@cache.command()
def pin(
    file: RequestFile,
    ttl: Annotated[str, typer.Option(help="For how long, as in 90s, 15m, 12h or 7d.")],
    tenant: Tenant = None,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Compute a prompt if need be, and keep it from being evicted."""
    answer = request(url, admin_key, "/cache/pin", read_one(file) | {"tenant": tenant, "ttl": ttl})
    until = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(answer["until"]))
    _finish(
        f"Pinned {answer['tokens']:,} tokens as {answer['pin']} until {until}.", answer, "It does not know the pin."
    )


@cache.command()
def unpin(
    pinned: Annotated[str, typer.Argument(help="A pin's name, or the file that was pinned.")],
    tenant: Tenant = None,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """End a pin early. Its chunks stay until they are evicted like any others."""
    is_file = Path(pinned).exists() or not re.fullmatch("[0-9a-f]{16}", pinned)
    order = read_one(Path(pinned)) | {"tenant": tenant} if is_file else {"pin": pinned}
    answer = request(url, admin_key, "/cache/unpin", order)
    _finish(f"Unpinned {answer['pin']}.", answer, "There the pin lasts until it expires.")


@cache.command()
def evict(
    file: Annotated[Path | None, typer.Argument(help=_FILE_HELP)] = None,
    tenant: Annotated[str | None, typer.Option(help="With a file, whose prompt. Alone, purge all it has.")] = None,
    model: Annotated[str | None, typer.Option(help="Evict all of this model's chunks.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Purge a tenant that is no longer in the config.")] = False,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Remove a prompt, a tenant or a model from every tier.

    Purging a tenant also purges those that share its cache, and empties the engines' own caches for everyone.
    """
    if (model is not None) == (file is not None or tenant is not None):
        raise SetupError("Give a request's file, or --tenant, or --model.")
    order = (read_one(file) if file else {}) | {"tenant": tenant, "model": model, "force": force}
    answer = request(url, admin_key, "/cache/evict", order)
    if file:
        _finish(f"Evicted {answer['chunks']:,} chunks.", answer, "Run it again when it is back.")
    else:
        _finish(f"Evicted all of {answer.get('tenant') or model}.", answer, "A shard catches up when it returns.")


@cache.command()
def flush(url: Url = DEFAULT_URL, admin_key: AdminKey = None) -> None:
    """Wait until every store so far is on disk and indexed."""
    answer = request(url, admin_key, "/cache/flush", {})
    index = "" if answer["indexed"] else " The index does not show it all yet."
    _finish(
        f"Flushed. {answer['dropped']:,} stores were dropped since the start.{index}", answer, "It was not flushed."
    )


@cache.command()
def clear(
    tiers: Annotated[list[_Tier], typer.Argument(case_sensitive=False, help="One or more of hbm, dram and disk.")],
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Empty tiers on every node."""
    answer = request(url, admin_key, "/cache/clear", {"tiers": tiers})
    _finish(f"Cleared {', '.join(answer['cleared'])}.", answer, "A shard catches up when it returns.")


@cache.command()
def drain(
    node: Annotated[str, typer.Argument(help="A node id or its start, or a shard id, from kvgrid status.")],
    undo: Annotated[bool, typer.Option("--undo", help="Let the node take chunks again.")] = False,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Copy a node's chunks to the other nodes, so that it can be stopped without losing hits."""
    result = request(url, admin_key, "/cache/drain", {"node": node, "undo": undo})
    name = result["node"][:12]
    if undo:
        typer.echo(f"Node {name} takes chunks again.")
    elif result["not_moved"]:
        raise SetupError(
            f"Moved {result['moved']} chunks from node {name}, but not {result['not_moved']}: the other disks are "
            "failing, or full of chunks used more recently. Run it again, or stop the node and lose those."
        )
    else:
        typer.echo(f"Moved {result['moved']} chunks. Node {name} can be stopped.")
