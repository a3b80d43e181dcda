"""What `kvgrid up` prints once the server answers."""

import json
import shlex

from rich.console import Console

from kvgrid.cluster.serve_proxy import HAPROXY_HOSTS
from kvgrid.config.settings import Settings
from kvgrid.gateway.access import is_loopback
from kvgrid.gateway.admin.answers import StatusAnswer
from kvgrid.paced.pace import Pace
from kvgrid.paced.settings import describe_simulation
from kvgrid.tools.admin.status_view import shared_tier_of
from kvgrid.tools.up.listen import Listen
from kvgrid.units import size


def print_warning(console: Console, message: str) -> None:
    console.print(f"Warning: {message}", style="yellow")


def status_warnings(status: StatusAnswer) -> list[str]:
    """What is wrong with a server that has just started. What several replicas or shards report is listed once."""
    warnings = set(status.get("warnings", []))  # kvgrid 0.1 has no such member
    warnings.update(status["index"]["problems"])
    for shard in status["shards"]:
        warnings.update(shard["problems"])
    for replica in status["replicas"]:
        if reason := replica.get("bypass"):
            warnings.add(f"{replica['model']} bypasses the cache: {reason}")
    return sorted(warnings)


def describe_shared_tier(status: StatusAnswer) -> str | None:
    """None if there is none, or it has not answered."""
    shared = shared_tier_of(status["shards"])
    if shared is None or not shared["capacity_bytes"]:
        return None
    used = size(shared["used_bytes"])
    return f"The shared tier at {shared['location']} holds {used} of {size(shared['capacity_bytes'])}."


def print_banner(console: Console, settings: Settings, listen: Listen, pace: Pace | None) -> None:
    """Says where the server is, and how to try it."""
    if listen.host not in HAPROXY_HOSTS:
        print_warning(console, f"HAProxy cannot serve on --host {listen.host}, only on 127.0.0.1 or 0.0.0.0.")
    if pace:
        console.print(describe_simulation(settings.cache, pace), style="yellow")
    # `kvgrid bench` and the tests wait for the start of this line.
    console.print(f"kvgrid is serving at {listen.url}. Ctrl-C stops it. Try:", style="bold green")
    console.print(f"  {_example_request(settings, listen)}")
    if not is_loopback(listen.host) and not _needs_api_key(settings):
        print_warning(console, "with no --api-key, whoever reaches this port can use the model.")


def _example_request(settings: Settings, listen: Listen) -> str:
    body = {
        "model": settings.models[0].names[0],
        "messages": [{"role": "user", "content": "Name three colours."}],
        "max_tokens": 32,
    }
    headers = "-H 'Content-Type: application/json'"
    if _needs_api_key(settings):
        headers += ' -H "Authorization: Bearer $KVGRID_API_KEY"'
    return f"curl {listen.url}/v1/chat/completions {headers} -d {shlex.quote(json.dumps(body))}"


def _needs_api_key(settings: Settings) -> bool:
    return bool(settings.api_key or settings.tenants)
