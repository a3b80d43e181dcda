"""The machine that the benchmark runs on, and its GPUs' energy counters."""

import os
import platform
import re
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import TypedDict

import psutil
import pynvml

from kvgrid.cluster.gpus import visible_gpus


class Hardware(TypedDict):
    """Describes the machine that sends the requests, and its software's versions, in the journal and the reports."""

    cpu: str
    cores: int
    """Those that this process may run on."""
    memory_bytes: int
    gpus: list[str]
    kernel: str
    python: str
    vllm: str
    ray: str


class Gpus:
    """Reads the names and energy counters of the first `count` visible GPUs. It has none if NVML cannot be loaded."""

    def __init__(self, count: int | None = None) -> None:
        self._handles: list[object] = []
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._handles = [_nvml_handle(gpu) for gpu in visible_gpus()[:count]]

    @property
    def names(self) -> list[str]:
        return [pynvml.nvmlDeviceGetName(handle) for handle in self._handles]

    def joules(self) -> float | None:
        """The energy that they have used since the driver was loaded. None with no counter, as before Volta."""
        if not self._handles:
            return None
        try:
            millijoules = sum(pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) for handle in self._handles)
        except pynvml.NVMLError:
            return None
        return float(millijoules) / 1000


def _nvml_handle(index_or_uuid: str) -> object:
    if index_or_uuid.isdigit():
        return pynvml.nvmlDeviceGetHandleByIndex(int(index_or_uuid))
    return pynvml.nvmlDeviceGetHandleByUUID(index_or_uuid)


def describe_hardware() -> Hardware:
    model_name = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return Hardware(
        cpu=model_name[1] if model_name else platform.machine(),
        cores=len(os.sched_getaffinity(0)),
        memory_bytes=psutil.virtual_memory().total,
        gpus=Gpus().names,
        kernel=platform.release(),
        python=platform.python_version(),
        vllm=version("vllm"),
        ray=version("ray"),
    )
