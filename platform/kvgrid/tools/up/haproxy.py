"""Puts Serve's HAProxy in front of a local cluster, in place of its Python proxy, and keeps it private."""

import os
import resource
from pathlib import Path

from kvgrid.tools.up.processes import free_port
from kvgrid_cache.types.errors import SetupError

SETUP_HOOK = "kvgrid.cluster.ray_compat.keep_metrics_port_local"
"""Ray runs this function as each worker starts."""
CONNECTIONS_VARIABLE = "RAY_SERVE_HAPROXY_MAXCONN"
_AS_MANY_AS_FILES_ALLOW = 0
"""HAProxy then derives its limit from that on open files. Beyond Serve's default of 4,096, clients get no answer."""
_FILES_PER_CONNECTION = 3
"""Two sockets, and a share of the pipes that HAProxy sets aside for splicing."""
_MAX_THREADS = 4
_LONGEST_STREAM_S = 4 * 3600
"""HAProxy reloads when any gateway comes or goes, and cuts older streams this long after. Serve's default is 120 s."""
_SILENT_CLIENT_S = 60
"""HAProxy keeps the connection of a stalled upload this long, even once it is refused. Serve's default is an hour.

A client that waits for an answer, or for its next token, does not count as silent.
"""
_RETRIES = 128
"""After an update, a kept-alive connection still belongs to the old HAProxy, which knows only the stopped gateways.

It has to find each of them dead before it turns to Serve's fallback proxy. So it needs a retry for each gateway.
"""
_RETRY_ON_AND_NO_SPLICING = "conn-failure\n no option splice-request"
"""Once HAProxy 2.8 has spliced a request's body, it misses the client's disconnect until it has something to send.

Serve has no setting for splicing. It copies its retry rule into HAProxy's config, so the second line goes with that.
"""


def haproxy_environment(run_directory: Path) -> dict[str, str]:
    """The variables for every Ray node. Each run has its own files and ports, so two clusters can share a machine."""
    cores = len(os.sched_getaffinity(0))
    threads = max(1, min(_MAX_THREADS, cores // 2))
    return {
        "RAY_SERVE_ENABLE_HA_PROXY": "1",
        "RAY_SERVE_HAPROXY_NBTHREAD": str(threads),
        "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": str(_LONGEST_STREAM_S),
        "RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S": str(_SILENT_CLIENT_S),
        "RAY_SERVE_HAPROXY_RETRIES": str(_RETRIES),
        "RAY_SERVE_HAPROXY_OBSERVE_ERROR_LIMIT": "1",  # one failed connection marks a gateway as down
        "RAY_SERVE_HAPROXY_RETRY_ON": _RETRY_ON_AND_NO_SPLICING,
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "2",  # no load balancer has to learn that a gateway stops
        "RAY_SERVE_HAPROXY_LOG_TARGET": "ring@buf0",  # in memory; syslog would open a UDP port on every interface
        "RAY_SERVE_HAPROXY_METRICS_PORT": str(free_port()),
        "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": str(free_port()),
        # Serve puts a node's id before each name, and a socket's path has room for little more.
        "RAY_SERVE_HAPROXY_CONFIG_FILE_LOC": str(run_directory / "haproxy.cfg"),
        "RAY_SERVE_HAPROXY_SERVER_STATE_BASE": str(run_directory),
        "RAY_SERVE_HAPROXY_SERVER_STATE_FILE": str(run_directory / "state"),
        "RAY_SERVE_HAPROXY_SOCKET_PATH": str(run_directory / "a"),
        "RAY_SERVE_HAPROXY_EXPORTER_SOCKET_PATH": str(run_directory / "e"),
        "RAY_SERVE_HAPROXY_METRICS_SOCKET_PATH": str(run_directory / "m"),
    }


def connection_limit() -> int:
    """The limit that the environment asks for, capped by that on open files. With more, HAProxy would not start."""
    return min(_connections_asked_for(), connections_that_files_allow())


def connections_that_files_allow() -> int:
    """HAProxy can hold at least so many."""
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max_files // _FILES_PER_CONNECTION


def connection_limit_warning() -> str | None:
    asked = _connections_asked_for()
    allowed = connection_limit()
    if asked == allowed:
        return None
    return (
        f"{CONNECTIONS_VARIABLE} is {asked}, and the limit on open files allows {allowed} connections. "
        "Raise `ulimit -Hn` for more."
    )


def _connections_asked_for() -> int:
    text = os.environ.get(CONNECTIONS_VARIABLE, str(_AS_MANY_AS_FILES_ALLOW))
    if not text.isdecimal():
        raise SetupError(f"{CONNECTIONS_VARIABLE} is {text!r}. Give a number, or 0 for as many as open files allow.")
    return int(text)
