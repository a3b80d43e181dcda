"""An FP8 KV cache with static scales. Its pages hold bytes, as a GPU's do."""

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionLayer

FORMATS = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
"""By the value of `--kv-cache-dtype`."""


class Fp8Codec:
    """Converts [..., key + value] to the bytes of a page and back, with a layer's scales."""

    def __init__(self, kv_cache_dtype: str) -> None:
        self._format = FORMATS[kv_cache_dtype]
        self._largest = torch.finfo(self._format).max
        self._values = torch.arange(256, dtype=torch.uint8).view(self._format).float()

    def encode(self, layer: AttentionLayer, tokens: Tensor) -> Tensor:
        scaled = tokens / _scales(layer, tokens.shape[-1])
        saturated = scaled.clamp(-self._largest, self._largest)
        return saturated.to(self._format).view(torch.uint8)

    def decode(self, layer: AttentionLayer, stored: Tensor, dtype: torch.dtype) -> Tensor:
        scaled = self._values[stored.int()]
        return (scaled * _scales(layer, stored.shape[-1])).to(dtype)


def _scales(layer: AttentionLayer, width: int) -> Tensor:
    """The scale of each channel."""
    return torch.cat([layer._k_scale.expand(width // 2), layer._v_scale.expand(width // 2)])
