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


class DriverError(SetupError):
    """No engine could start on this machine's GPUs."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem} {fix}")
        self.problem = problem
        self.fix = fix


def torch_cuda() -> CudaVersion | None:
    """None if this build of PyTorch has no CUDA."""
    built_for = runpy.run_path(str(distribution("torch").locate_file("torch/version.py")))["cuda"]
    if built_for is None:
        return None
    major, minor, *_ = built_for.split(".")
    return CudaVersion(int(major), int(minor))


def driver_cuda() -> CudaVersion | None:
    """The newest CUDA that the driver supports, or None if its library cannot be loaded.

    It asks the library that an engine would load, so a forward-compatibility package counts.
    """
    try:
        library = ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return None
    number = ctypes.c_int()
    if library.cuDriverGetVersion(ctypes.byref(number)) != 0:
        return None
    return CudaVersion(number.value // 1000, number.value % 1000 // 10)


def require_driver() -> tuple[CudaVersion, CudaVersion]:
    """Returns the driver's CUDA and PyTorch's. Within one major version, a program also runs on an older driver."""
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
    return supported, needed
