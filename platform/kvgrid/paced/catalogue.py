"""The GPUs and models that a pace can name, and how their figures become one."""

import re
from typing import NamedTuple

from kvgrid.config.section import suggest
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
_MAX_RESERVED_SHARE = 0.9
"""Of a GPU's memory, weights and activations may take this much. The rest is for KV."""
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
    """The shape of a dense model with full attention."""

    parameters: float
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    context_tokens: int


GPUS = {
    "a100": Gpu(
        flops=312e12,
        hbm_bytes_per_s=2.0e12,
        memory_gib=79,
        pcie_bytes_per_s=25e9,
        max_num_batched_tokens=2048,
        max_num_seqs=256,
    ),
    "h100": Gpu(
        flops=989e12,
        hbm_bytes_per_s=3.35e12,
        memory_gib=79,
        pcie_bytes_per_s=55e9,
        max_num_batched_tokens=8192,
        max_num_seqs=1024,
    ),
    "h200": Gpu(
        flops=989e12,
        hbm_bytes_per_s=4.8e12,
        memory_gib=140,
        pcie_bytes_per_s=55e9,
        max_num_batched_tokens=8192,
        max_num_seqs=1024,
    ),
    "b200": Gpu(
        flops=2250e12,
        hbm_bytes_per_s=7.7e12,
        memory_gib=178,
        pcie_bytes_per_s=55e9,
        max_num_batched_tokens=16384,
        max_num_seqs=1024,
    ),
}
MODELS = {
    "llama-8b": Model(parameters=8.03e9, layers=32, hidden_size=4096, heads=32, kv_heads=8, context_tokens=131_072),
    "qwen3-32b": Model(parameters=32.8e9, layers=64, hidden_size=5120, heads=64, kv_heads=8, context_tokens=40_960),
    "llama-70b": Model(parameters=70.6e9, layers=80, hidden_size=8192, heads=64, kv_heads=8, context_tokens=131_072),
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
    pace = _derive(name, gpu=GPUS[parts["gpu"]], count=int(parts["count"] or 1), model=MODELS[parts["model"]])
    if pace.reserved_bytes > _MAX_RESERVED_SHARE * pace.memory_bytes:
        raise SetupError(f"The model of {name} does not fit in the memory: use more GPUs, as in h100x4:llama-70b.")
    return pace


def _derive(name: str, gpu: Gpu, count: int, model: Model) -> Pace:
    flops = gpu.flops * count
    bandwidth = gpu.hbm_bytes_per_s * count * _BANDWIDTH_EFFICIENCY
    weight_bytes = int(model.parameters * _BYTES_PER_VALUE)
    kv_bytes_per_token = 2 * model.layers * model.kv_heads * _HEAD_SIZE * _BYTES_PER_VALUE  # a key and a value
    flops_per_token = 2 * model.parameters  # a multiplication and an addition
    # The same two operations, once with the earlier token's key and once with its value.
    flops_per_pair = 4 * model.layers * model.heads * _HEAD_SIZE
    return Pace(
        name=name,
        step_s=_LAUNCH_S + weight_bytes / bandwidth,
        token_s=flops_per_token / (flops * _MATMUL_EFFICIENCY),
        pair_s=flops_per_pair / (flops * _ATTENTION_EFFICIENCY),
        context_token_s=kv_bytes_per_token / bandwidth,
        pcie_bytes_per_s=int(gpu.pcie_bytes_per_s * count),
        kv_bytes_per_token=kv_bytes_per_token,
        hidden_size=model.hidden_size,
        context_tokens=model.context_tokens,
        memory_bytes=(count * gpu.memory_gib) << 30,
        reserved_bytes=weight_bytes + count * _ACTIVATION_BYTES,
        max_num_batched_tokens=gpu.max_num_batched_tokens,
        max_num_seqs=gpu.max_num_seqs,
    )
