"""A private Redis and private Ray nodes, all on loopback."""

import json
import os
import secrets
import shutil
import site
import sys
from functools import partial
from pathlib import Path

from kvgrid.cluster.gpus import visible_gpus
from kvgrid.config.settings import SUBDIR_LABEL
from kvgrid.engine.environment import QUIET_SERVE
from kvgrid.tools.up.haproxy import CONNECTIONS_VARIABLE, connection_limit, haproxy_environment
from kvgrid.tools.up.preflight import subdirectory
from kvgrid.tools.up.processes import Processes, free_port

RAY_HEAD = "ray-0"
"""The name of the head node's process."""
_REDIS = "redis"
_OBJECT_STORE_BYTES = 1 << 30
_REDIS_START_TIMEOUT_S = 30
_RAY_START_TIMEOUT_S = 180


def start_redis(processes: Processes, run_directory: Path) -> str | None:
    """Returns its URL, or None if there is no redis-server. Only this user can reach its socket."""
    server = shutil.which("redis-server")
    if server is None:
        return None
    path = run_directory / "redis.sock"
    options = ["--port", "0", "--unixsocket", str(path), "--save", "", "--dir", str(run_directory)]
    processes.start(_REDIS, [server, *options], os.environ)
    processes.wait_until(_REDIS, path.exists, _REDIS_START_TIMEOUT_S)
    return f"unix://{path}"


def ray_environment(run_directory: Path) -> dict[str, str]:
    """The variables for every Ray process. They keep Ray on loopback, and stop it from calling other hosts."""
    # Ray asks cloud metadata addresses where it runs unless it finds this file in HOME. Workers get the real HOME back.
    (run_directory / "ray_bootstrap_config.yaml").write_text("{}\n")
    inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    defaults = {
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "NCCL_SOCKET_IFNAME": "lo",
        "UCX_NET_DEVICES": "lo",
        "UCX_TLS": "tcp",
        "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
        **QUIET_SERVE,
        **haproxy_environment(run_directory),
    }
    required = {
        CONNECTIONS_VARIABLE: str(connection_limit()),
        "RAY_AUTH_MODE": "token",  # or Ray's ports would lead around the API key
        "HOME": str(run_directory),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONUNBUFFERED": "1",
        "RAY_TMPDIR": str(run_directory),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",
        "TMPDIR": str(run_directory),
    }
    return defaults | inherited | required


def start_ray(processes: Processes, environment: dict[str, str], nodes: int, dashboard_port: int | None) -> str:
    """Returns the cluster's address. The machine's GPUs are shared out among the nodes."""
    port = free_port()
    address = f"127.0.0.1:{port}"
    gpus = visible_gpus()
    for node in range(nodes):
        first_gpu = node * len(gpus) // nodes
        end_gpu = (node + 1) * len(gpus) // nodes
        own_gpus = gpus[first_gpu:end_gpu]
        node_environment = dict(environment)
        if gpus:
            node_environment["CUDA_VISIBLE_DEVICES"] = ",".join(own_gpus)

        if node == 0:
            module = "ray.scripts.scripts"
            role_flags = _head_flags(port, dashboard_port)
        else:
            module = "kvgrid.tools.up.ray_worker_node"
            role_flags = [f"--address={address}", f"--labels={SUBDIR_LABEL}={subdirectory(node)}"]
        command = [sys.executable, "-m", module, "start", *_node_flags(len(own_gpus)), *role_flags]

        name = _node_name(node)
        processes.start(name, command, node_environment)
        processes.wait_until(name, partial(_has_started, processes, name), _RAY_START_TIMEOUT_S)
    return address


def restartable(nodes: int, has_private_redis: bool) -> dict[str, str]:
    """The processes that the cluster can outlive, which are all but the head, and what the death of each costs."""
    losses = {_node_name(node): "Its replicas and its shard's DRAM are lost." for node in range(1, nodes)}
    if has_private_redis:
        losses[_REDIS] = "Stored responses are lost, and the index will be rebuilt."
    return losses


def _node_name(node: int) -> str:
    return f"ray-{node}"


def _node_flags(num_gpus: int) -> list[str]:
    return [
        "--block",
        "--disable-usage-stats",
        "--node-ip-address=127.0.0.1",
        "--min-worker-port=0",
        "--max-worker-port=0",
        "--num-cpus=1",
        f"--num-gpus={num_gpus}",
        f"--object-store-memory={_OBJECT_STORE_BYTES}",
        "--dashboard-agent-listen-port=0",
        "--include-log-monitor=false",
    ]


def _head_flags(port: int, dashboard_port: int | None) -> list[str]:
    return [
        "--head",
        f"--port={port}",
        f"--include-dashboard={json.dumps(dashboard_port is not None)}",
        f"--dashboard-port={dashboard_port or free_port()}",
    ]


def _has_started(processes: Processes, name: str) -> bool:
    return "Ray runtime started" in processes.output(name)
