"""Gated DeltaNet (Qwen3.5), token by token. vLLM's own CPU path is compiled and takes only bfloat16."""

import torch
from torch import Tensor
from torch.nn.functional import conv1d, silu, softplus
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name


def gated_delta_core(qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType) -> None:
    context = get_forward_context()
    if context.attn_metadata is None:  # Memory profiling runs before the cache exists.
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    metadata = context.attn_metadata[layer.prefix]
    starts = metadata.non_spec_query_start_loc.tolist()
    decay, strength = (-layer.A_log.exp() * softplus(a + layer.dt_bias)).exp(), b.sigmoid()
    heads, key_width = core_attn_out.shape[1], layer.key_dim // layer.tp_size

    for row, slot in enumerate(metadata.non_spec_state_indices_tensor.tolist()):
        start, end = starts[row], starts[row + 1]
        history, state = (cache[slot] for cache in layer.kv_cache)
        history = history if is_conv_state_dim_first() else history.T
        if metadata.has_initial_state is not None and not metadata.has_initial_state[row]:
            history.zero_()
            state.zero_()

        mixed = _convolve(qkv[start:end], history, layer.conv1d.weight, layer.conv1d.bias)
        query_key = mixed[:, : 2 * key_width].unflatten(1, (2, -1, layer.head_k_dim))
        query_key = query_key * (query_key.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        query_key = query_key.repeat_interleave(heads // query_key.shape[2], 2)
        values = mixed[:, 2 * key_width :].unflatten(1, (heads, -1))

        # The state is [head, value, key]. Each token fades it, then corrects what it recalls for that token's key.
        for t, (query, key), value in zip(range(start, end), query_key[:, :, :, None], values, strict=True):
            state *= decay[t, :, None, None]
            state += (strength[t, :, None] * (value - (state * key).sum(-1)))[..., None] * key
            core_attn_out[t] = (state * query).sum(-1) * layer.head_k_dim**-0.5


def _convolve(tokens: Tensor, history: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolves [token, channel] causally, and leaves the last inputs in `history` for the next step."""
    window = torch.cat([history, tokens.T], 1)
    history.copy_(window[:, len(tokens) :])
    return silu(conv1d(window, weight, bias, groups=len(window))).T
