"""Finds the file system on which a path lies."""

from pathlib import Path
from typing import NamedTuple

import psutil


class Mount(NamedTuple):
    """A file system's type and mount options, as /proc/mounts names them."""

    kind: str
    options: list[str]


def mount_of(path: Path) -> Mount:
    """Of several mounts on one folder, the last hides the others."""
    mounts = {Path(mount.mountpoint): mount for mount in psutil.disk_partitions(all=True)}
    real_path = path.resolve()
    for place in (real_path, *real_path.parents):
        if place in mounts:
            return Mount(mounts[place].fstype, mounts[place].opts.split(","))
    return Mount("unknown", [])
