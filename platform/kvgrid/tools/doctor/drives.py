"""Checks the cache directories. One that does not exist yet is judged by its nearest parent, and is not made."""

import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from kvgrid.tools.doctor.findings import Finding, failure, ok, warning
from kvgrid.units import size
from kvgrid_cache.disk.format import MANIFEST_FILE, SLOT_FILE, load_manifest
from kvgrid_cache.disk.mounts import mount_of
from kvgrid_cache.disk.slot_file import SlotFile, claim_directory
from kvgrid_cache.shard.default_budgets import default_disk, nearest_existing
from kvgrid_cache.types.chunk import PAGE_BYTES
from kvgrid_cache.types.errors import SetupError

_ELSEWHERE = "choose another directory with cache.dirs (--cache-dir)"
_STAT_BLOCK_BYTES = 512
_LOCAL_LOCK_OPTIONS = frozenset({"nolock", "local_lock=flock", "local_lock=all", "localflock", "nobrl"})
"""With one of these, NFS, Lustre or SMB keeps a lock to the machine that took it."""


def check_drives(directories: list[Path], budget: int | None) -> Iterator[Finding]:
    """`budget` is for all directories together. If it is None, the budget that a shard would choose is checked."""
    if not directories:
        yield ok("cache_dir", "cache.disk is 0, so no directory is used.")
    by_file_system: dict[int, list[Path]] = defaultdict(list)
    for directory in directories:
        try:
            direct_io = _takes_direct_io(nearest_existing(directory))
            _open_existing_files(directory)
        except OSError as error:
            fix = f"Make it a directory that this user can write to, with room in it, or {_ELSEWHERE}."
            yield failure("cache_dir", f"Cannot use {directory}: {error.strerror}.", fix)
            continue
        except SetupError as error:
            yield failure("cache_dir", str(error), f"Use the kvgrid that wrote it, or {_ELSEWHERE}.")
            continue
        yield _check_not_in_use(directory)
        yield from _check_locks(directory)
        yield _report_direct_io(directory, direct_io)
        device = nearest_existing(directory).stat().st_dev
        by_file_system[device].append(directory)

    usable = [directory for sharing in by_file_system.values() for directory in sharing]
    if not usable:
        return
    budget_each = default_disk(usable) // len(usable) if budget is None else budget // len(directories)
    for sharing in by_file_system.values():
        yield _check_space(sharing, budget_each * len(sharing))


def check_record_directory(directory: Path) -> Finding:
    try:
        tempfile.TemporaryFile(dir=nearest_existing(directory)).close()
    except OSError as error:
        fix = "Make it a directory that this user can write to, or change record_dir."
        return failure("record_dir", f"Cannot record to {directory}: {error.strerror}.", fix)
    return ok("record_dir", f"Traffic can be recorded to {directory}.")


def in_use(directory: Path) -> bool:
    """Whether a running shard has claimed the directory."""
    if not os.access(directory, os.R_OK) or not directory.is_dir():
        return False
    try:
        os.close(claim_directory(directory))
    except SetupError:
        return True
    return False


def _open_existing_files(directory: Path) -> None:
    """Raises `SetupError` if the cache there has another format, and `OSError` if a shard could not open it."""
    load_manifest(directory)
    with suppress(FileNotFoundError):
        os.close(os.open(directory / SLOT_FILE, os.O_RDWR))


def _check_not_in_use(directory: Path) -> Finding:
    if in_use(directory):
        fix = f"Before you start a second server, stop that one or {_ELSEWHERE}."
        return warning("cache_dir", f"{directory} is in use by a running shard.", fix)
    state = "is writable" if directory.exists() else "can be made"
    return ok("cache_dir", f"{directory} {state}.")


def _check_locks(directory: Path) -> Iterator[Finding]:
    mount = mount_of(directory)
    if mount.kind.partition(".")[0] == "fuse" or not _LOCAL_LOCK_OPTIONS.isdisjoint(mount.options):
        message = (
            f"{directory} is on a {mount.kind} mount whose locks may not keep other machines out. "
            "Shards that shared it would overwrite each other's chunks, and miss."
        )
        yield warning("locks", message, f"Make sure that no other node uses it, or {_ELSEWHERE}.")


def _report_direct_io(directory: Path, works: bool) -> Finding:
    if works:
        return ok("o_direct", f"Works in {directory}.")
    message = f"Refused in {directory}, so reads and writes pass through the page cache."
    return warning("o_direct", message, f"Put it on a local drive with ext4 or XFS, or {_ELSEWHERE}.")


def _takes_direct_io(directory: Path) -> bool:
    with (
        tempfile.TemporaryDirectory(prefix=".kvgrid-doctor-", dir=directory) as scratch,
        closing(SlotFile(Path(scratch), PAGE_BYTES)) as file,
    ):
        return file.direct


def _check_space(directories: list[Path], budget: int) -> Finding:
    """The directories must lie on one file system, whose free space they share."""
    free = shutil.disk_usage(nearest_existing(directories[0])).free
    files = [directory / name for directory in directories for name in (SLOT_FILE, MANIFEST_FILE)]
    # Count blocks and not sizes, because a file may have holes.
    held = sum(file.stat().st_blocks * _STAT_BLOCK_BYTES for file in files if file.exists())
    names = " and ".join(map(str, directories))
    message = f"{names} may take {size(budget)}: the cache holds {size(held)}, and {size(free)} is free."
    if held + free >= budget:
        return ok("disk_space", message)
    fix = f"Free {size(budget - held - free)} there, or lower cache.disk (--disk); otherwise the drive will fill up."
    return warning("disk_space", message, fix)
