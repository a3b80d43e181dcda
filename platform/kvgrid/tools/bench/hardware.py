"""The machine that the benchmark runs on, and its GPUs' energy counters."""

import os
import platform
import re
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import pynvml

from kvgrid.cluster.gpus import visible_gpus


class Gpus:
    """The first `count` visible GPUs. There are none if NVML cannot be loaded."""

    def __init__(self, count: int | None = None) -> None:
        self._handles: list[Any] = []
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._handles = [
                pynvml.nvmlDeviceGetHandleByIndex(int(gpu)) if gpu.isdigit() else pynvml.nvmlDeviceGetHandleByUUID(gpu)
                for gpu in visible_gpus()[:count]
            ]

    @property
    def names(self) -> list[str]:
        return [pynvml.nvmlDeviceGetName(handle) for handle in self._handles]

    def joules(self) -> float | None:
        """Since the driver was loaded. None where there is no counter, as before Volta."""
        with suppress(pynvml.NVMLError):
            if self._handles:
                return float(sum(map(pynvml.nvmlDeviceGetTotalEnergyConsumption, self._handles))) / 1000
        return None


def describe_hardware() -> dict[str, Any]:
    named = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "cpu": named[1] if named else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": Gpus().names,
        "kernel": platform.release(),
        "python": platform.python_version(),
        "vllm": version("vllm"),
        "ray": version("ray"),
    }
