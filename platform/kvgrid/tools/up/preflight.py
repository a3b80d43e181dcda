"""Finds, in a moment, the mistakes that would otherwise show after a minute of starting up."""

import math
import os
import socket
from pathlib import Path

from kvgrid.cluster.dram_check import require_room_for_change
from kvgrid.cluster.gpus import visible_gpus
from kvgrid.config.settings import Settings
from kvgrid.engine.environment import check_vllm_version
from kvgrid.gateway.recorder import make_record_directory
from kvgrid.tools.up.cuda_driver import require_driver
from kvgrid_cache.disk.format import load_manifest
from kvgrid_cache.disk.slot_file import claim_directory
from kvgrid_cache.dram.arena import require_shared_memory
from kvgrid_cache.shard.default_budgets import default_dram, require_memory
from kvgrid_cache.shared.tier import open_storage
from kvgrid_cache.types.errors import SetupError

_BYTES_PER_PROCESS = 512 << 20
"""The least that a Ray node, a gateway, a replica or an engine's worker takes. Most take twice as much."""


def subdirectory(node: int) -> str:
    """A node's folder in each cache directory. The first has none, so that its chunks stay when nodes are added."""
    return f"node-{node}" if node else ""


def gpus_wanted(settings: Settings, present: int) -> int:
    """How many GPUs the replicas need at the start. `device: auto` needs none if no GPU is `present`."""
    on_gpu = [model for model in settings.models if model.device == "cuda" or (model.device == "auto" and present)]
    gpus = sum((model.gpu_fraction or model.flags.gpus) * model.least_replicas for model in on_gpu)
    return math.ceil(round(gpus, 4))  # Ray counts in ten-thousandths


def process_memory(settings: Settings, nodes: int = 1) -> int:
    """The least memory that Ray, the gateways and the engines need if they all run on this machine."""
    engines = sum((1 + model.flags.gpus) * model.least_replicas for model in settings.models)
    return (nodes + settings.gateways + engines) * _BYTES_PER_PROCESS


def selects_nodes(settings: Settings) -> bool:
    return bool(settings.cache.node_selector or any(model.node_selector for model in settings.models))


def check_machine(settings: Settings, host: str, port: int, nodes: int) -> None:
    """Raises `SetupError` for the first thing that would keep `nodes` local nodes from serving."""
    check_vllm_version()
    _check_port(host, port)
    require_shared_memory(_dram_bytes(settings, nodes))
    for directory in _cache_directories(settings, nodes):
        _check_cache_directory(directory)
    _check_settings(settings, nodes)
    require_memory(_dram_bytes(settings, nodes), process_memory(settings, nodes))


def check_change(running: Settings, settings: Settings, nodes: int) -> None:
    """Like `check_machine`, for a reload. It allows for the memory and the directories that the shards already hold."""
    if settings.cache.dram is not None:
        require_room_for_change(settings.cache.dram, running.cache.dram, nodes)
    in_use = _cache_directories(running, nodes)
    for directory in _cache_directories(settings, nodes):
        if directory not in in_use:
            _check_cache_directory(directory)
    if nodes > 1 and not settings.redis_url:
        raise SetupError("Several nodes need Redis, so redis_url cannot be removed.")
    _check_settings(settings, nodes)


def _dram_bytes(settings: Settings, nodes: int) -> int:
    return (settings.cache.dram or default_dram(nodes)) * nodes


def _cache_directories(settings: Settings, nodes: int) -> list[Path]:
    if not settings.cache.uses_disk:
        return []
    return [Path(directory, subdirectory(node)) for directory in settings.cache.dirs for node in range(nodes)]


def _check_settings(settings: Settings, nodes: int) -> None:
    if settings.cache.shared:
        open_storage(settings.cache.shared)  # raises if its client is missing, and touches no mount
    if settings.record_dir:
        make_record_directory(Path(settings.record_dir))
    _check_gpus(settings)
    for model in settings.models:
        if (needed := model.flags.topology.nodes) > nodes:
            raise SetupError(f"A replica of {model.names[0]} spans {needed} nodes. Give --nodes {needed}.")
    if selects_nodes(settings):
        raise SetupError("node_selector needs your own Ray cluster, with labelled nodes: use `serve deploy`.")


def _check_cache_directory(path: Path) -> None:
    os.close(claim_directory(path))  # raises if a running shard has it
    if not os.access(path, os.W_OK):
        raise SetupError(f"Cannot use {path} as a cache directory: it is not writable.")
    load_manifest(path)  # raises if it has another disk format


def _check_gpus(settings: Settings) -> None:
    gpus = len(visible_gpus())
    wanted = gpus_wanted(settings, gpus)
    if wanted > gpus:
        raise SetupError(
            f"The replicas need {wanted} GPU(s), and this machine has {gpus}. Use fewer, or `device: cpu`."
        )
    if wanted:
        require_driver()


def _check_port(host: str, port: int) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise SetupError(f"Cannot listen on port {port} of {host}: {reason}. Choose another with --port.") from None
