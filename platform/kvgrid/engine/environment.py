"""What must be settled before vLLM is imported. This module does not import it."""

import logging
import os
import subprocess
import sys
import sysconfig
from collections.abc import MutableMapping
from importlib.metadata import version
from multiprocessing import resource_tracker
from pathlib import Path

import psutil

from kvgrid_cache.types.errors import SetupError

SUPPORTED_VLLM = "0.35"
QUIET_SERVE = {"RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000"}
"""Serve's default of ten exports a second takes CPU from the engines."""
_KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
"""oneDNN and PyTorch each keep a CPU kernel for every size of batch. At their default of 1,024, that is up to 1 GiB."""
_KERNEL_CACHE_ENTRIES = 128
ALLOCATOR_VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
_CPU_CACHE_FOLDER = "kvgrid-cpu"
logger = logging.getLogger("ray.serve")


def check_vllm_version() -> None:
    found = version("vllm")
    if not found.startswith(f"{SUPPORTED_VLLM}."):
        raise SetupError(
            f"kvgrid supports vLLM {SUPPORTED_VLLM}.x, and vLLM {found} is installed. "
            f"Run: pip install 'vllm=={SUPPORTED_VLLM}.*'"
        )


def prepare_process(
    on_gpu: bool,
    threads: int | None = None,
    environment: MutableMapping[str, str] = os.environ,
    host: str | None = None,
) -> None:
    """Sets the environment, by default this process's, which the engine's processes inherit.

    `host` is this node's address, if the engine has processes on other nodes. Otherwise they need only loopback.
    """
    check_vllm_version()
    environment.pop("PYTHONHASHSEED", None)  # vLLM would seed its block hashes with it
    environment.pop("VLLM_API_KEY", None)  # the gateway checks keys, and passes none on
    environment.pop("VLLM_ENABLE_RESPONSES_API_STORE", None)  # that store knows no tenants, and lives in one replica
    environment.setdefault("VLLM_NO_USAGE_STATS", "1")
    environment.setdefault("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0")  # a redirect could leave the allowed hosts
    environment.setdefault("VLLM_HOST_IP", host or "127.0.0.1")
    if "GLOO_SOCKET_IFNAME" not in environment:
        environment["GLOO_SOCKET_IFNAME"] = _interface_with(environment["VLLM_HOST_IP"]) if host else "lo"
    environment["KVGRID_PORTABLE_CPU"] = "0" if on_gpu else "1"
    _add_programs_to_path(environment)
    _separate_vllm_caches(on_gpu, environment)
    if not on_gpu:
        environment.pop(ALLOCATOR_VARIABLE, None)  # nothing here allocates on a GPU, but vLLM would check it anyway
        for name in _KERNEL_CACHES:
            environment.setdefault(name, str(_KERNEL_CACHE_ENTRIES))
    if threads is not None:
        environment["OMP_NUM_THREADS"] = str(threads)
    elif on_gpu:
        _drop_launcher_thread_limit(environment)


def _interface_with(host: str) -> str:
    """Gloo would otherwise listen on the address of the host's name, which is often a loopback one."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            return interface
    raise SetupError(f"No network interface has this node's address, {host}. Set GLOO_SOCKET_IFNAME.")


def _add_programs_to_path(environment: MutableMapping[str, str]) -> None:
    """vLLM builds GPU kernels with the `ninja` that pip installed, which is on PATH only in an activated venv."""
    folders = environment.get("PATH", os.defpath).split(os.pathsep)
    programs = sysconfig.get_path("scripts")
    if programs not in folders:
        environment["PATH"] = os.pathsep.join([*folders, programs])


def _separate_vllm_caches(on_gpu: bool, environment: MutableMapping[str, str]) -> None:
    """vLLM saves what it learns of a model's class without noting the platform, and some classes differ on a CPU.

    So gateways and CPU engines get a folder of their own, which no GPU engine reads.
    """
    default = Path(environment.get("XDG_CACHE_HOME", "~/.cache"), "vllm")
    root = Path(environment.get("VLLM_CACHE_ROOT", default))
    if root.name == _CPU_CACHE_FOLDER:  # the parent process was prepared too
        root = root.parent
    environment["VLLM_CACHE_ROOT"] = str(root if on_gpu else root / _CPU_CACHE_FOLDER)


def _drop_launcher_thread_limit(environment: MutableMapping[str, str]) -> None:
    """`ray up` exports these two variables to every node. The first would make vLLM load weights on one thread."""
    if environment.get("OMP_NUM_THREADS") == "1" and environment.get("PYTHONWARNINGS") == "ignore":
        logger.info("Unsetting the OMP_NUM_THREADS=1 of Ray's cluster launcher. To keep it, set `threads: 1`.")
        del environment["OMP_NUM_THREADS"]


def cpu_threads(engine_processes: int) -> int:
    """Each process's equal share of the cores that this process may use."""
    return max(1, len(os.sched_getaffinity(0)) // engine_processes)


def detach_resource_tracker() -> None:
    """Starts Python's resource tracker outside this process's tree, so that it outlives a killed replica.

    The tracker removes the shared memory that a dead engine leaves, but Ray kills a worker's children too.
    """
    tracker = resource_tracker._resource_tracker
    if getattr(tracker, "_fd", None) is not None:
        return
    read_end, write_end = os.pipe()
    code = f"import os; from multiprocessing.resource_tracker import main; os.fork() or main({read_end})"
    subprocess.run([sys.executable, "-c", code], pass_fds=[read_end], start_new_session=True, check=True)
    os.close(read_end)
    vars(tracker)["_fd"] = write_end  # as multiprocessing does in a spawned child; the tracker ends with its last user
