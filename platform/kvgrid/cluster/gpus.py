"""Finds this machine's GPUs, without importing Ray or PyTorch."""

import os
import threading

_DRIVER_TIMEOUT_S = 60.0


def visible_gpus() -> list[str]:
    """The GPUs that this process may use, named as CUDA_VISIBLE_DEVICES names them."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen in ("", "-1"):
        return []
    count = _count_gpus()
    if not count:
        return []
    if chosen:
        return chosen.split(",")
    return [str(index) for index in range(count)]


def _count_gpus() -> int:
    """0 if the machine has no working NVIDIA driver. A driver that hangs does not work."""
    counts: list[int] = []
    asking = threading.Thread(target=lambda: counts.append(_ask_nvml()), daemon=True)
    asking.start()
    asking.join(_DRIVER_TIMEOUT_S)
    return counts[0] if counts else 0


def _ask_nvml() -> int:
    """NVML does not initialise CUDA, so the process can still fork."""
    import pynvml  # here, so that the `kvgrid` command starts quickly

    try:
        pynvml.nvmlInit()
        try:
            return int(pynvml.nvmlDeviceGetCount())
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return 0
