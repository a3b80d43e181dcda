"""Gated DeltaNet (Qwen3.5), token by token. vLLM's own CPU path is compiled and takes only bfloat16."""

import torch
from torch import Tensor
from torch.nn.functional import conv1d, silu, softplus
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

_NORM_EPSILON = 1e-6


def gated_delta_core(qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType) -> None:
    """Fills `core_attn_out`, and moves each sequence's state on. `a` sets the decay, and `b` an update's strength."""
    context = get_forward_context()
    if context.attn_metadata is None:  # Memory profiling runs before the cache exists.
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    metadata = context.attn_metadata[layer.prefix]
    starts = metadata.non_spec_query_start_loc.tolist()
    decay = (-layer.A_log.exp() * softplus(a + layer.dt_bias)).exp()
    strength = b.sigmoid()
    heads = core_attn_out.shape[1]
    key_width = layer.key_dim // layer.tp_size
    histories, states = layer.kv_cache

    for row, slot in enumerate(metadata.non_spec_state_indices_tensor.tolist()):
        start = starts[row]
        end = starts[row + 1]
        history = histories[slot] if is_conv_state_dim_first() else histories[slot].T
        state = states[slot]
        if metadata.has_initial_state is not None and not metadata.has_initial_state[row]:
            history.zero_()
            state.zero_()

        mixed = _convolve(qkv[start:end], history, layer.conv1d.weight, layer.conv1d.bias)
        query_key = mixed[:, : 2 * key_width].unflatten(1, (2, -1, layer.head_k_dim))
        query_key = query_key * (query_key.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()
        query_key = query_key.repeat_interleave(heads // query_key.shape[2], 2)
        values = mixed[:, 2 * key_width :].unflatten(1, (heads, -1))

        # The state is [head, value, key]. Each token fades it, then corrects what it recalls for that token's key.
        for t, (query, key), value in zip(range(start, end), query_key[:, :, :, None], values, strict=True):
            state *= decay[t, :, None, None]
            recalled = (state * key).sum(-1)
            correction = strength[t, :, None] * (value - recalled)
            state += correction[..., None] * key
            core_attn_out[t] = (state * query).sum(-1) * layer.head_k_dim**-0.5


def _convolve(tokens: Tensor, history: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolves [token, channel] causally, and leaves the last inputs in `history` for the next step."""
    window = torch.cat([history, tokens.T], 1)
    history.copy_(window[:, len(tokens) :])
    return silu(conv1d(window, weight, bias, groups=len(window))).T
