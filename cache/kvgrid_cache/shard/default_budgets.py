"""The DRAM and disk budgets of a node whose config gives none, from what its machine has."""

import bisect
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from kvgrid_cache.disk.drive import slot_file_limit
from kvgrid_cache.disk.format import SLOT_FILE, load_manifest
from kvgrid_cache.dram.arena import SHARED_MEMORY_DIR
from kvgrid_cache.types.errors import SetupError

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
_MIB = 1 << 20
_GIB = 1 << 30
_MEMORY_FOR_PROCESSES = 16 * _GIB
"""Set aside before the rest is halved: Ray, a gateway and an engine need it on the smallest GPU node too."""
_SMALL_MACHINE_DRAM = 2 * _GIB
_RAY_MARGIN_DIVISOR = 20
_MIN_DRAM = 256 * _MIB
"""Where not even this fits, an error that says so is of more use than a cache."""
_MIN_SHM_HEADROOM = 2 * _GIB
_ROUND_TO_GIB_FROM = 16 * _GIB
_STAT_BLOCK_BYTES = 512


class Memory(NamedTuple):
    """The memory of a machine or of a cgroup, in bytes."""

    total: int
    available: int

    @property
    def spare(self) -> int:
        """What may still be taken. Ray kills workers when less than 5% of the memory is left."""
        return max(0, self.available - self.total // _RAY_MARGIN_DIVISOR)


class _CgroupFiles(NamedTuple):
    """What one version of cgroups calls the limits, the usage, and the page cache's counters in memory.stat."""

    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, str]


_CGROUP_V1 = _CgroupFiles(
    ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_CGROUP_V2 = _CgroupFiles(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))
"""Beyond memory.high the kernel throttles every process, since it cannot reclaim the arena."""


def default_dram(shards_on_machine: int = 1, last_arena_bytes: int = 0) -> int:
    """Half of the memory beyond 16 GiB, as far as it is free and /dev/shm has room.

    `last_arena_bytes` counts as free: engines can take a while to let go of the arena of the shard before this one.
    """
    memory = usable_memory()
    shm = shutil.disk_usage(SHARED_MEMORY_DIR)
    on_large_machine = (memory.total - _MEMORY_FOR_PROCESSES) // 2
    on_small_machine = min(_SMALL_MACHINE_DRAM, memory.total // 4)
    wanted = max(on_large_machine, on_small_machine)
    share = min(wanted, _leave_room_in_shm(shm.total)) // shards_on_machine
    free = min(memory.available * 3 // 4, memory.spare, _leave_room_in_shm(shm.free)) // shards_on_machine
    available = max(free, last_arena_bytes)
    return max(_MIN_DRAM, _round_down(min(share, available)))


def default_disk(directories: Sequence[Path], shards_on_machine: int = 1) -> int:
    """Half of the room on the drives, and never so little that a directory would lose a chunk.

    What the cache already holds counts as room, so the budget stays the same from one start to the next.
    """
    devices = [nearest_existing(directory).stat().st_dev for directory in directories]
    directories_on_device = Counter(devices)
    shares = []
    for directory, device in zip(directories, devices, strict=True):
        free = shutil.disk_usage(nearest_existing(directory)).free // (
            directories_on_device[device] * shards_on_machine
        )
        shares.append((free + _allocated_bytes(directory)) // 2)
    # Every directory gets the same part of the budget.
    each = max(_MIB, _round_down(min(shares)), *map(_budget_that_keeps, directories))
    return each * len(directories)


def usable_memory() -> Memory:
    """The machine's memory, within the limits of this process's cgroup and of all those above it."""
    machine = psutil.virtual_memory()
    limits = [Memory(machine.total, machine.available), *_cgroup_limits()]
    return Memory(min(limit.total for limit in limits), min(limit.available for limit in limits))


def require_memory(dram: int, for_processes: int = 0, held: int = 0) -> None:
    """Raises `SetupError` unless an arena of `dram` bytes fits. Reserving it would otherwise get a process killed.

    `for_processes` is for those that have yet to start. `held` is the size of the arena that this one replaces.
    """
    memory = usable_memory()
    room = max(0, memory.spare + held - for_processes)
    if dram <= room:
        return
    besides = f" beside {for_processes / _GIB:.2f} GiB for Ray, gateways and engines" if for_processes else ""
    raise SetupError(
        f"The DRAM cache needs {dram / _GIB:.2f} GiB, but only {room / _GIB:.2f} GiB of memory is free{besides}. "
        f"This machine or its cgroup allows {memory.total / _GIB:.2f} GiB. "
        "Lower cache.dram (--dram), or raise the memory limit."
    )


def nearest_existing(directory: Path) -> Path:
    return next(path for path in (directory, *directory.parents) if os.path.lexists(path))


def _cgroup_limits() -> Iterator[Memory]:
    """Ray reads only the top cgroup, which misses the limit of a systemd service or a Slurm job."""
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files = _CGROUP_V1 if controllers else _CGROUP_V2
        own = Path(name.lstrip("/"))
        for cgroup in (own, *own.parents):
            folder = CGROUP_ROOT / controllers / cgroup
            for limit_file in files.limits:
                with suppress(OSError, ValueError):  # it is not mounted in this container, or its limit is "max"
                    yield _read_cgroup(folder, limit_file, files)


def _read_cgroup(folder: Path, limit_file: str, files: _CgroupFiles) -> Memory:
    limit = int((folder / limit_file).read_text())
    used = 0
    with suppress(OSError):
        counters = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        page_cache = sum(int(counters.get(name, 0)) for name in files.page_cache)
        used = int((folder / files.usage).read_text()) - page_cache
    return Memory(limit, limit - used)


def _leave_room_in_shm(size: int) -> int:
    """Ray's object store and vLLM's queues live there too."""
    headroom = max(_MIN_SHM_HEADROOM, size // 8)
    return max(size // 2, size - headroom)


def _round_down(size: int) -> int:
    unit = _GIB if size >= _ROUND_TO_GIB_FROM else _MIB
    return size - size % unit


def _allocated_bytes(directory: Path) -> int:
    try:
        return (directory / SLOT_FILE).stat().st_blocks * _STAT_BLOCK_BYTES
    except OSError:
        return 0


def _budget_that_keeps(directory: Path) -> int:
    """A budget with room for all of the directory's extents."""
    try:
        manifest = load_manifest(directory)
    except OSError:
        return 0  # opening the drive reports it
    extents = manifest.extents if manifest else []
    end = max((start + slot_bytes * count for start, slot_bytes, count in extents), default=0)
    # The smallest such budget, or a directory that is full would grow with every start.
    return bisect.bisect_left(range(2 * end + _MIB), end, key=slot_file_limit)
