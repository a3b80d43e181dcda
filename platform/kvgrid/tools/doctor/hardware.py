"""Checks the GPUs and the memory."""

import os
import re
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path

from kvgrid.cluster.gpus import visible_gpus
from kvgrid.config.settings import Settings
from kvgrid.tools.doctor.findings import Finding, failure, ok, warning
from kvgrid.tools.doctor.network import active_rdma_ports, uses_nixl
from kvgrid.tools.up.cuda_driver import DriverError, require_driver
from kvgrid.tools.up.preflight import gpus_wanted, process_memory
from kvgrid.units import size
from kvgrid_cache.dram.arena import SHARED_MEMORY_DIR, require_shared_memory
from kvgrid_cache.shard.default_budgets import default_dram, usable_memory
from kvgrid_cache.types.errors import SetupError

PROCESS_STATUS = Path("/proc/self/status")
_CAP_IPC_LOCK = 1 << 14
"""The capability that lifts the limit on locked memory, as a bit of `CapEff`."""
_MIN_OBJECT_STORE_BYTES = 1 << 30
ENGINE_NODE_BYTES = 4 << 30
"""For Ray, a gateway, a replica and its worker."""


def check_gpus(settings: Settings, clustered: bool) -> Finding:
    gpus = len(visible_gpus())
    wanted = gpus_wanted(settings, gpus)
    message = f"The replicas need {wanted} GPU(s), and this machine has {gpus}."
    hint = "check `nvidia-smi -L` and CUDA_VISIBLE_DEVICES"
    if wanted > gpus and clustered:
        return warning("gpu", message, f"Make sure that other nodes have the rest, or {hint}.")
    if wanted > gpus:
        return failure("gpu", message, f"Use fewer replicas or `device: cpu`, or {hint}.")
    if not gpus and any(model.device == "auto" for model in settings.models):
        return warning("gpu", "None found, so engines here run on the CPU.", f"Set `device: cpu`, or {hint}.")
    return ok("gpu", message)


def check_gpu_software(settings: Settings) -> Iterator[Finding]:
    """Checks the driver and the C compiler, but only if an engine would use a GPU of this machine."""
    if not visible_gpus() or all(model.device == "cpu" for model in settings.models):
        return
    yield _check_driver()
    compiler = shutil.which(os.environ.get("CC") or "gcc") or shutil.which("clang")
    if compiler:
        yield ok("compiler", compiler)
    else:
        yield failure("compiler", "None found, and Triton needs one to launch GPU kernels.", "Install gcc, or set CC.")


def _check_driver() -> Finding:
    try:
        cuda = require_driver()
    except DriverError as error:
        return failure("driver", error.problem, error.fix)
    message = f"It supports CUDA {cuda.driver}, and PyTorch was built for {cuda.torch}."
    if cuda.driver < cuda.torch:
        return warning("driver", f"{message} Kernels that are compiled at start may fail.", "Upgrade the driver.")
    return ok("driver", message)


def check_memory(settings: Settings, shard_running: bool, clustered: bool) -> Iterator[Finding]:
    """If cache.dram is not set, the budget that a shard would choose is checked."""
    cache = settings.cache
    try:
        dram = cache.dram or default_dram()
    except OSError as error:
        yield _no_shared_memory(error)
        return
    yield _check_room(settings, dram, shard_running, clustered)
    yield _check_shared_memory(dram, shard_running)
    yield _check_locked_memory(dram, cache.transport)


def _check_room(settings: Settings, dram: int, shard_running: bool, clustered: bool) -> Finding:
    """In a cluster, this machine may run any part of the gateways and engines, or none."""
    memory = usable_memory()
    name = "cache.dram" if settings.cache.dram else "cache.dram by default"
    message = f"This machine or its cgroup allows {size(memory.total)}, and {name} is {size(dram)}."
    fix = "Lower cache.dram (--dram), or raise the memory limit."
    if shard_running:  # the server's own processes hold much of what is in use
        memory = memory._replace(available=memory.total)
    if dram > memory.spare:
        return failure("memory", f"{message} Only {size(memory.spare)} is free for it.", fix)
    left = memory.spare - dram
    least = 0 if clustered else process_memory(settings)
    usual = max(2 * least, ENGINE_NODE_BYTES)
    if left >= usual:
        return ok("memory", message)
    report = failure if left < least else warning
    return report("memory", f"{message} That leaves {size(left)}, and Ray and the engines need {size(usual)}.", fix)


def _no_shared_memory(error: OSError) -> Finding:
    return failure("shm", f"Cannot use {SHARED_MEMORY_DIR}: {error.strerror}.", "Mount a tmpfs there.")


def _check_shared_memory(dram: int, shard_running: bool) -> Finding:
    fix = f"Lower cache.dram (--dram), or enlarge {SHARED_MEMORY_DIR} (--shm-size in Docker)."
    try:
        free = shutil.disk_usage(SHARED_MEMORY_DIR).free
    except OSError as error:
        return _no_shared_memory(error)
    message = f"{SHARED_MEMORY_DIR} has {size(free)} free, and cache.dram is {size(dram)}."
    try:
        require_shared_memory(dram)
    except SetupError:
        if shard_running and dram <= shutil.disk_usage(SHARED_MEMORY_DIR).total:
            return warning("shm", f"{message} A running shard holds some.", "Stop it, and run this again.")
        return failure("shm", message, fix)
    if free - dram < _MIN_OBJECT_STORE_BYTES:
        return warning("shm", f"{message} That leaves Ray's object store only {size(free - dram)}.", fix)
    return ok("shm", message)


def _check_locked_memory(dram: int, transport: str) -> Finding:
    """RDMA registers the whole arena, which counts against the limit on locked memory."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY or _may_lock_any_amount():
        return ok("memlock", "No limit applies.")
    if not uses_nixl(transport) or not active_rdma_ports():
        return ok("memlock", f"The limit is {size(limit)}, which matters only with RDMA.")
    message = f"The limit is {size(limit)}, and RDMA locks all {size(dram)} of cache.dram."
    if limit > dram:
        return ok("memlock", message)
    fix = "Run `ulimit -l unlimited` before Ray starts (LimitMEMLOCK=infinity in systemd, IPC_LOCK in a container)."
    return warning("memlock", message, fix)


def _may_lock_any_amount() -> bool:
    try:
        status = PROCESS_STATUS.read_text()
    except OSError:
        return False
    found = re.search(r"^CapEff:\s*(\w+)", status, re.MULTILINE)
    if found is None:
        return False
    capabilities = int(found[1], 16)
    return bool(capabilities & _CAP_IPC_LOCK)
