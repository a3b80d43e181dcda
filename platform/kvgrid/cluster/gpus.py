"""Finds this machine's GPUs, without importing Ray or PyTorch."""

import os
import subprocess


def visible_gpus() -> list[str]:
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return []
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return chosen.split(",") if chosen else [str(index) for index in range(listing.count("GPU "))]
