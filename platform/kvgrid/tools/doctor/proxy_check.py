"""Checks which proxy Serve runs on the Ray cluster that `serve deploy` would use from this machine."""

import os
import re
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from kvgrid.cluster.serve_proxy import (
    ANSWER_MARK,
    HAPROXY_VARIABLE,
    PYTHON_PROXY_COST,
    PYTHON_PROXY_FIX,
    PYTHON_PROXY_LOSES_BODIES,
)
from kvgrid.config.manifests import member
from kvgrid.tools.doctor.findings import Finding, ok, warning
from kvgrid.tools.up.config_file import read_config

_CONNECT_TIMEOUT_S = 3.0
_ANSWER_TIMEOUT_S = 60.0


def check_proxy(config: Path | None) -> Finding:
    address = _cluster_address()
    if address is None:
        message = (
            "No Ray cluster runs here. `kvgrid up` uses HAProxy; your own cluster needs RAY_SERVE_ENABLE_HA_PROXY=1."
        )
        return ok("proxy", message)
    haproxy = _uses_haproxy(address, _configured_value(config)) if _may_be_running(address) else None
    if haproxy is None:
        fix = "Start it, or correct RAY_ADDRESS and Ray's token. `kvgrid status` also reports a slow proxy."
        return warning("proxy", f"The Ray cluster at {address} did not say which proxy Serve runs.", fix)
    if haproxy:
        return ok("proxy", f"Serve uses HAProxy on the cluster at {address}.")
    return warning("proxy", f"{PYTHON_PROXY_COST} {PYTHON_PROXY_LOSES_BODIES}", PYTHON_PROXY_FIX)


def _configured_value(config: Path | None) -> str:
    """The value that a Serve config gives `HAPROXY_VARIABLE` in `controller_options`. Empty if it gives none."""
    serve_config = read_config(config).serve_config if config else None
    value = member(serve_config, "controller_options", "runtime_env", "env_vars", HAPROXY_VARIABLE)
    return "" if value is None else str(value)


def _cluster_address() -> str | None:
    """RAY_ADDRESS if it names a cluster. Otherwise the address that `ray start` noted, if that cluster still runs."""
    address = os.environ.get("RAY_ADDRESS", "auto")
    if address not in ("", "auto", "local"):
        return address
    temp = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    with suppress(OSError):
        noted = Path(temp, "ray/ray_current_cluster").read_text().strip()
        if noted and _may_be_running(noted):
            return noted
    return None


def _may_be_running(address: str) -> bool:
    """Whether anything listens at the address. Ray would take minutes to find that nothing does."""
    parts = re.fullmatch(r"(?:\w+://)?\[?(.+?)\]?:(\d{1,5})/?", address)
    if parts is None:
        return False
    host, port = parts.groups()
    try:
        socket.create_connection((host, int(port)), _CONNECT_TIMEOUT_S).close()
    except (OSError, OverflowError, UnicodeError):
        return False
    return True


def _uses_haproxy(address: str, configured: str) -> bool | None:
    """Asks the cluster from a process of its own, which keeps Ray out of this one. None if no answer comes."""
    command = [sys.executable, "-m", "kvgrid.cluster.serve_proxy", address, configured]
    try:
        printed = subprocess.run(command, capture_output=True, text=True, timeout=_ANSWER_TIMEOUT_S).stdout
    except subprocess.TimeoutExpired:
        return None
    answer = re.search(f"^{ANSWER_MARK}(True|False)$", printed, re.MULTILINE)
    return answer[1] == "True" if answer else None
