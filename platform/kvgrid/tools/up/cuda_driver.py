"""Compares the NVIDIA driver with the CUDA that PyTorch was built for, without importing PyTorch."""

import ctypes
import runpy
from importlib.metadata import distribution
from typing import NamedTuple

from kvgrid_cache.types.errors import SetupError

DRIVER_LIBRARY = "libcuda.so.1"


class CudaVersion(NamedTuple):
    """A version of CUDA, such as 13.0."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


class CudaVersions(NamedTuple):
    """The newest CUDA that the driver supports, and the CUDA that PyTorch was built for."""

    driver: CudaVersion
    torch: CudaVersion


class DriverError(SetupError):
    """Says why no engine could start on this machine's GPUs, and how to fix that."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem} {fix}")
        self.problem = problem
        self.fix = fix


def torch_cuda() -> CudaVersion | None:
    """None if this build of PyTorch has no CUDA."""
    version_file = distribution("torch").locate_file("torch/version.py")
    built_for = runpy.run_path(str(version_file))["cuda"]
    if built_for is None:
        return None
    major, minor, *_ = built_for.split(".")
    return CudaVersion(int(major), int(minor))


def driver_cuda() -> CudaVersion | None:
    """The newest CUDA that the driver supports, or None if its library cannot be loaded.

    It asks libcuda and not NVML, because an engine loads libcuda. So a forward-compatibility package counts.
    """
    try:
        library = ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return None
    number = ctypes.c_int()
    if library.cuDriverGetVersion(ctypes.byref(number)) != 0:
        return None
    major, rest = divmod(number.value, 1000)  # 12.4 is given as 12040
    return CudaVersion(major, minor=rest // 10)


def require_driver() -> CudaVersions:
    """Raises `DriverError` unless PyTorch can use the driver. A driver of the same major version is new enough."""
    needed = torch_cuda()
    if needed is None:
        raise DriverError("This PyTorch was built without CUDA.", "Install the build that vLLM requires.")
    supported = driver_cuda()
    if supported is None:
        fix = "Add the driver's folder to LD_LIBRARY_PATH. On GKE it is /usr/local/nvidia/lib64."
        raise DriverError(f"The NVIDIA driver's {DRIVER_LIBRARY} cannot be loaded.", fix)
    if supported.major < needed.major:
        fix = f"Upgrade the driver, or install vLLM and PyTorch as built for CUDA {supported.major}."
        raise DriverError(f"The NVIDIA driver supports CUDA {supported}, and PyTorch was built for {needed}.", fix)
    return CudaVersions(driver=supported, torch=needed)
