"""Runs vLLM's Triton kernels in Triton's interpreter, for speculative decoding.

vLLM's model runner for CPUs without Triton cannot speculate. So such an engine gets the model runner of a GPU, whose
kernels the interpreter runs in NumPy. That is slow, and every other engine keeps the runner for CPUs.
"""

import os

_VARIABLE = "KVGRID_INTERPRETS_TRITON"
"""The process that makes an engine's config sets it for the engine's own processes."""


def is_interpreting() -> bool:
    return os.environ.get(_VARIABLE) == "1"


def set_interpreting(interpret: bool) -> None:
    """Takes effect in the processes that start from now on."""
    os.environ[_VARIABLE] = "1" if interpret else "0"
    if interpret:
        os.environ["TRITON_INTERPRET"] = "1"
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # vLLM looks for Triton only when it is imported
