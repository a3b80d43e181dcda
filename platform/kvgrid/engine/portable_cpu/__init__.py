"""Runs the official CUDA wheel of vLLM on any CPU, with plain PyTorch in place of its compiled kernels.

vLLM imports this module in every process to look for platforms, so it must stay free of heavy imports.
"""

import os


def detect_platform() -> str | None:
    """The `vllm.platform_plugins` entry point: names the platform class when KVGRID_PORTABLE_CPU=1."""
    if os.environ.get("KVGRID_PORTABLE_CPU") != "1":
        return None
    return "kvgrid.engine.portable_cpu.platform.PortablePlatform"
