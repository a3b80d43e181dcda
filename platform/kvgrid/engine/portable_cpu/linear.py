"""Linear layers through PyTorch's oneDNN. For the few rows of a decode step, its default takes up to 3x as long."""

from collections.abc import Callable

import torch
from torch import Tensor

_TYPICAL_ROWS = 64
Linear = Callable[[Tensor, Tensor | None], Tensor]


def prepare(transposed: Tensor, *unused: object) -> Linear:
    """Stands in for vLLM's `create_onednn_mm`. vLLM passes the result to `apply` and does nothing else with it."""
    weight = transposed.t().detach()
    if weight.dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return lambda x, bias: torch.nn.functional.linear(x, weight, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    return lambda x, bias: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


def apply(linear: Linear, x: Tensor, bias: Tensor | None) -> Tensor:
    """Stands in for vLLM's `onednn_mm`."""
    return linear(x, bias)
