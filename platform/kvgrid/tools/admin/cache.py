"""`kvgrid cache`: one command for each /cache route."""

import json
import re
import time
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from kvgrid.gateway.admin.answers import Unreachable
from kvgrid.tools.admin.client import DEFAULT_URL, AdminClient, AdminKey, Url
from kvgrid.tools.admin.explanation import explanation
from kvgrid.tools.admin.names import short_node_id
from kvgrid.tools.admin.request_files import read_one
from kvgrid.units import size
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.errors import SetupError

cache = typer.Typer(no_args_is_help=True, help="Control the cache of a running server.")

_PIN_NAME = re.compile("[0-9a-f]{16}")
_FILE_HELP = "A file with a request's JSON body; - for standard input."
RequestFile = Annotated[Path, typer.Argument(help=_FILE_HELP)]
Tenant = Annotated[
    str | None, typer.Option(help="Whose cache. It is needed unless some client's key is the default tenant's.")
]


class _ClearableTier(StrEnum):
    """The choices of `kvgrid cache clear`. `remote` is not one, since it only names another node's DRAM or disk."""

    HBM = Tier.HBM.value
    DRAM = Tier.DRAM.value
    DISK = Tier.DISK.value


def _fail_if_unreachable(unreachable: list[Unreachable], consequence: str) -> None:
    """Names the replicas and shards that did not answer the gateway. `consequence` says what that means here."""
    if not unreachable:
        return
    descriptions = []
    for part in unreachable:
        name = part["id"] or short_node_id(part["node"])
        descriptions.append(f"{name} ({part['problems'][0]})")
    raise SetupError(f"No answer from {'; '.join(descriptions)}. {consequence}")


def _for_tenant(tenant: str | None) -> str:
    """A server of kvgrid 0.1 does not say which tenant it has acted for."""
    return f" for the tenant {tenant}" if tenant else ""


@cache.command()
def explain(
    file: RequestFile,
    tenant: Tenant = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the server's answer.")] = False,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Show where a prompt's prefix lies, where it would be routed, and why."""
    answer = AdminClient(url, admin_key).explain(read_one(file), tenant)
    if as_json:
        typer.echo(json.dumps(answer))
    else:
        typer.echo("\n".join(explanation(answer)))
    _fail_if_unreachable(answer["unreachable"], "Its chunks are not shown.")


@cache.command()
def warm(
    file: Annotated[Path, typer.Argument(help="Request bodies as JSONL or a JSON list, or an OpenAI batch file.")],
    tenant: Tenant = None,
    concurrency: Annotated[int, typer.Option(min=1, help="Requests at once.")] = 4,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Compute and store the prompts in a file."""
    from kvgrid.tools.admin.warm import warm_from

    client = AdminClient(url, admin_key)
    totals = warm_from(file, partial(client.warm, tenant=tenant), concurrency)
    flushed = client.flush()
    tokens = f"{totals.prompt_tokens:,} tokens, {totals.cached_tokens:,} cached before"
    typer.echo(f"Warmed {totals.warmed:,} requests{_for_tenant(totals.tenant)}: {tokens}.")
    _fail_if_unreachable(flushed["unreachable"], "Some chunks may not be on disk.")
    if totals.failed:
        raise SetupError(f"{totals.failed:,} requests were not warmed.")


@cache.command()
def pin(
    file: RequestFile,
    ttl: Annotated[str, typer.Option(help="For how long, as in 90s, 15m, 12h or 7d.")],
    tenant: Tenant = None,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Compute a prompt if need be, and keep it from being evicted."""
    answer = AdminClient(url, admin_key).pin(read_one(file), tenant, ttl)
    until = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(answer["until"]))
    typer.echo(f"Pinned {answer['tokens']:,} tokens as {answer['pin']} until {until}.")
    if "tenant" in answer:
        typer.echo(f"It holds {size(answer['bytes'])} of {answer['model']}{_for_tenant(answer['tenant'])}.")
    _fail_if_unreachable(answer["unreachable"], "It gets the pin when it returns.")


@cache.command()
def unpin(
    pinned: Annotated[str, typer.Argument(help="A pin's name, or the file that was pinned.")],
    tenant: Tenant = None,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """End a pin early. Its chunks stay until they are evicted like any others."""
    client = AdminClient(url, admin_key)
    if Path(pinned).exists() or not _PIN_NAME.fullmatch(pinned):
        answer = client.unpin_prompt(read_one(Path(pinned)), tenant)
    else:
        answer = client.unpin_name(pinned)
    typer.echo(f"Unpinned {answer['pin']}.")
    _fail_if_unreachable(answer["unreachable"], "It ends the pin when it returns.")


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
    by_model = model is not None
    by_prompt_or_tenant = file is not None or tenant is not None
    if by_model == by_prompt_or_tenant:
        raise SetupError("Give a request's file, or --tenant, or --model.")
    prompt = read_one(file) if file else None
    answer = AdminClient(url, admin_key).evict(prompt, tenant=tenant, model=model, force=force)
    if file:
        typer.echo(f"Evicted {answer['chunks']:,} chunks{_for_tenant(answer.get('tenant'))}.")
        _fail_if_unreachable(answer["unreachable"], "Run it again when it is back.")
    else:
        typer.echo(f"Evicted all of {answer.get('tenant') or model}.")
        _fail_if_unreachable(answer["unreachable"], "A shard catches up when it returns.")


@cache.command()
def flush(url: Url = DEFAULT_URL, admin_key: AdminKey = None) -> None:
    """Wait until every store so far is on disk and indexed."""
    answer = AdminClient(url, admin_key).flush()
    message = f"Flushed. {answer['dropped']:,} stores were dropped since the start."
    if not answer["indexed"]:
        message += " The index does not show it all yet."
    typer.echo(message)
    _fail_if_unreachable(answer["unreachable"], "It was not flushed.")


@cache.command()
def clear(
    tiers: Annotated[
        list[_ClearableTier], typer.Argument(case_sensitive=False, help="One or more of hbm, dram and disk.")
    ],
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Empty tiers on every node."""
    answer = AdminClient(url, admin_key).clear([Tier(tier) for tier in tiers])
    typer.echo(f"Cleared {', '.join(answer['cleared'])}.")
    _fail_if_unreachable(answer["unreachable"], "A shard catches up when it returns.")


@cache.command()
def drain(
    node: Annotated[str, typer.Argument(help="A node id or its start, or a shard id, from kvgrid status.")],
    undo: Annotated[bool, typer.Option("--undo", help="Let the node take chunks again.")] = False,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Copy a node's chunks to the other nodes, so that it can be stopped without losing hits.

    The drain goes on if you end this command, and outlasts restarts until you undo it.
    """
    answer = AdminClient(url, admin_key).drain(node, undo=undo)
    name = short_node_id(answer["node"])
    if undo:
        typer.echo(f"Node {name} takes chunks again.")
    elif answer["not_moved"]:
        raise SetupError(
            f"Moved {answer['moved']} chunks from node {name}, but not {answer['not_moved']}: the other disks are "
            "failing, or full of chunks used more recently. Run it again, or stop the node and lose those."
        )
    else:
        typer.echo(f"Moved {answer['moved']} chunks. Node {name} can be stopped.")
