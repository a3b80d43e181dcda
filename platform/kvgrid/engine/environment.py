"""What must be settled before vLLM is imported. This module does not import it."""

import os
import subprocess
import sys
from collections.abc import MutableMapping
from importlib.metadata import version
from multiprocessing import resource_tracker

from kvgrid_cache.errors import SetupError

SUPPORTED_VLLM = "0.35"
QUIET_SERVE = {"RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000"}
"""Serve's default of ten exports a second takes CPU from the engines."""
_KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
"""oneDNN and PyTorch each keep a CPU kernel for every size of batch. At their default of 1,024, that is up to 1 GiB."""


def check_vllm_version() -> None:
    if not (found := version("vllm")).startswith(f"{SUPPORTED_VLLM}."):
        raise SetupError(
            f"kvgrid supports vLLM {SUPPORTED_VLLM}.x, and vLLM {found} is installed. "
            f"Run: pip install 'vllm=={SUPPORTED_VLLM}.*'"
        )


def prepare_process(
    on_gpu: bool, threads: int | None = None, environment: MutableMapping[str, str] = os.environ
) -> None:
    """Sets the environment, by default this process's, which the engine's processes inherit."""
    check_vllm_version()
    environment.pop("PYTHONHASHSEED", None)  # vLLM would seed its block hashes with it
    environment.pop("VLLM_API_KEY", None)  # the gateway checks keys, and passes none on
    environment.pop("VLLM_ENABLE_RESPONSES_API_STORE", None)  # that store knows no tenants, and lives in one replica
    environment.setdefault("VLLM_NO_USAGE_STATS", "1")
    environment.setdefault("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0")  # a redirect could leave the allowed hosts
    # An engine's processes share a node, so they need no other interface.
    environment.setdefault("VLLM_HOST_IP", "127.0.0.1")
    environment.setdefault("GLOO_SOCKET_IFNAME", "lo")
    environment["KVGRID_PORTABLE_CPU"] = "0" if on_gpu else "1"
    if not on_gpu:
        for name in _KERNEL_CACHES:
            environment.setdefault(name, "128")
    if threads is not None:
        environment["OMP_NUM_THREADS"] = str(threads)


def cpu_threads(engine_processes: int) -> int:
    return max(1, len(os.sched_getaffinity(0)) // engine_processes)


def detach_resource_tracker() -> None:
    """Python's tracker removes the shared memory that a dead engine leaves, but Ray kills a worker's children too."""
    tracker = resource_tracker._resource_tracker
    if getattr(tracker, "_fd", None) is None:
        inbox, outbox = os.pipe()
        code = f"import os; from multiprocessing.resource_tracker import main; os.fork() or main({inbox})"
        subprocess.run([sys.executable, "-c", code], pass_fds=[inbox], start_new_session=True, check=True)
        os.close(inbox)
        vars(tracker)["_fd"] = outbox  # as multiprocessing does in a spawned child; the tracker ends with its last user
