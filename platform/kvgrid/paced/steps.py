"""Counts a paced engine's steps, and lets another process read the counts."""

import mmap
import os
import struct
from dataclasses import dataclass
from pathlib import Path

from kvgrid.units import percent, seconds

STEPS_FOLDER = "steps"
"""If a paced model's folder has this subfolder, each engine keeps its counts in a file there."""
STEPS_VARIABLE = "KVGRID_PACED_STEPS"
"""It names a folder for the same counts, by which `kvgrid up` tells its engines from others of the same model."""
_RECORD = struct.Struct("<qqdd")
"""The fields of a `StepCounts`, in order."""


@dataclass(slots=True)
class StepCounts:
    """Counts a paced engine's steps, to show whether the CPU keeps up with the simulated GPU.

    A step is late if the simulated GPU stood idle before it, because the CPU had not scheduled it in time.
    """

    steps: int = 0
    late_steps: int = 0
    late_s: float = 0.0
    busy_s: float = 0.0

    def since(self, earlier: "StepCounts") -> "StepCounts":
        return StepCounts(
            steps=self.steps - earlier.steps,
            late_steps=self.late_steps - earlier.late_steps,
            late_s=self.late_s - earlier.late_s,
            busy_s=self.busy_s - earlier.busy_s,
        )

    def describe(self) -> str:
        share = percent(self.late_steps / max(1, self.steps))
        return (
            f"the CPU fell behind the pace in {self.late_steps:,} of {self.steps:,} steps ({share}), "
            f"by {seconds(self.late_s)} in all against {seconds(self.busy_s)} of simulated GPU time"
        )


class StepFile:
    """Publishes one engine's counts in a file, which is mapped into memory so that an update costs no system call."""

    def __init__(self, folder: Path) -> None:
        with (folder / str(os.getpid())).open("w+b") as file:
            file.truncate(_RECORD.size)
            self._memory = mmap.mmap(file.fileno(), _RECORD.size)

    def write(self, counts: StepCounts) -> None:
        _RECORD.pack_into(self._memory, 0, counts.steps, counts.late_steps, counts.late_s, counts.busy_s)


def open_step_files(model: str) -> list[StepFile]:
    """One in each folder in which this engine is asked to keep its counts."""
    folders = [Path(model, STEPS_FOLDER)]
    if named := os.environ.get(STEPS_VARIABLE):
        folders.append(Path(named))
    return [StepFile(folder) for folder in folders if folder.is_dir()]


def read_steps(folder: Path) -> StepCounts:
    """The sum over all engines that have written to the folder."""
    records = [path.read_bytes() for path in folder.iterdir()]
    rows = [_RECORD.unpack(record) for record in records if len(record) == _RECORD.size]
    totals = [sum(column) for column in zip(*rows, strict=True)]
    return StepCounts(*totals)
