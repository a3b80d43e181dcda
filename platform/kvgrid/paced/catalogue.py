"""The GPUs and models that a pace can name, and how their figures become one."""

import re
from typing import NamedTuple

from kvgrid.config.settings import suggest
from kvgrid.paced.pace import Pace
from kvgrid_cache.types.errors import SetupError

FITTED_PACE = "h200:llama-8b"
# With these, the fitted pace matches two prefills measured on an H200: 32,768 tokens in 1.25 s, and 98,304 in 6.22 s.
_MATMUL_EFFICIENCY = 0.634
_ATTENTION_EFFICIENCY = 0.692
# Decoding is estimated.
_BANDWIDTH_EFFICIENCY = 0.83
_LAUNCH_S = 0.97e-3
_ACTIVATION_BYTES = 4 << 30
_BYTES_PER_VALUE = 2
_HEAD_SIZE = 128
_NAME = re.compile(r"(?P<gpu>[^:]+?)(?:x(?P<count>[248]))?:(?P<model>[^:]+)")


class Gpu(NamedTuple):
    """A GPU's nominal speeds in bfloat16, and the batch limits that `vllm serve` picks for it."""

    flops: float
    hbm_bytes_per_s: float
    memory_gib: int
    pcie_bytes_per_s: float
    max_num_batched_tokens: int
    max_num_seqs: int


class Model(NamedTuple):
    """A dense model with full attention."""

    parameters: float
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    context_tokens: int


GPUS = {
    "a100": Gpu(312e12, 2.0e12, 79, 25e9, 2048, 256),
    "h100": Gpu(989e12, 3.35e12, 79, 55e9, 8192, 1024),
    "h200": Gpu(989e12, 4.8e12, 140, 55e9, 8192, 1024),
    "b200": Gpu(2250e12, 7.7e12, 178, 55e9, 16384, 1024),
}
MODELS = {
    "llama-8b": Model(8.03e9, 32, 4096, 32, 8, 131_072),
    "qwen3-32b": Model(32.8e9, 64, 5120, 64, 8, 40_960),
    "llama-70b": Model(70.6e9, 80, 8192, 64, 8, 131_072),
}


def named_pace(name: str) -> Pace:
    """From `h200:llama-8b`, or from `h100x4:llama-70b` for four GPUs that act as one."""
    name = name.lower()
    parts = _NAME.fullmatch(name)
    if parts is None:
        raise SetupError(f"{name!r} is not a pace; write it like {FITTED_PACE}, or h100x4:llama-70b for four GPUs.")
    if parts["gpu"] not in GPUS:
        raise SetupError(f"Unknown GPU {parts['gpu']!r}; the choices are {', '.join(GPUS)}, alone or with x2, x4, x8.")
    if parts["model"] not in MODELS:
        raise SetupError(f"Unknown model {parts['model']!r}; {suggest(parts['model'], MODELS)}")
    pace = _derive(name, GPUS[parts["gpu"]], int(parts["count"] or 1), MODELS[parts["model"]])
    if pace.reserved_bytes > 0.9 * pace.memory_bytes:
        raise SetupError(f"The model of {name} does not fit in the memory: use more GPUs, as in h100x4:llama-70b.")
    return pace


def _derive(name: str, gpu: Gpu, count: int, model: Model) -> Pace:
    flops = gpu.flops * count
    bandwidth = gpu.hbm_bytes_per_s * count * _BANDWIDTH_EFFICIENCY
    weight_bytes = int(model.parameters * _BYTES_PER_VALUE)
    kv_bytes_per_token = 2 * model.layers * model.kv_heads * _HEAD_SIZE * _BYTES_PER_VALUE
    flops_per_pair = 4 * model.layers * model.heads * _HEAD_SIZE
    return Pace(
        name=name,
        step_s=_LAUNCH_S + weight_bytes / bandwidth,
        token_s=2 * model.parameters / (flops * _MATMUL_EFFICIENCY),
        pair_s=flops_per_pair / (flops * _ATTENTION_EFFICIENCY),
        context_token_s=kv_bytes_per_token / bandwidth,
        pcie_bytes_per_s=int(gpu.pcie_bytes_per_s * count),
        kv_bytes_per_token=kv_bytes_per_token,
        hidden_size=model.hidden_size,
        context_tokens=model.context_tokens,
        memory_bytes=count * gpu.memory_gib << 30,
        reserved_bytes=weight_bytes + count * _ACTIVATION_BYTES,
        max_num_batched_tokens=gpu.max_num_batched_tokens,
        max_num_seqs=gpu.max_num_seqs,
    )
