"""The kernels that MLA and Mamba-2 layers need. A, B, C, D and dt are named as in the Mamba papers."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus


def mla_decode(out: Tensor, query: Tensor, cache: Tensor, scale: float, block_tables: Tensor, seq_lens: Tensor) -> None:
    """A cached latent is the key of every head, and its front is their value."""
    for row, length in enumerate(seq_lens.tolist()):
        blocks = block_tables[row, : (length - 1) // cache.shape[1] + 1]
        latents = cache[blocks].flatten(0, 1)[:length]
        weights = (query[row] @ latents.T * scale).softmax(-1)
        out[row] = weights @ latents[:, : out.shape[-1]]


def convolve_one_token(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    slots: Tensor,
    *unused: object,
) -> Tensor:
    slots = slots.flatten()
    window = torch.cat([states[slots], x[..., None]], -1)
    states[slots] = window[..., 1:]
    out = (window * weight).sum(-1)
    if bias is not None:
        out = out + bias
    return silu(out) if activation else out


def scan_prompt(
    out: Tensor,
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    gate: Tensor | None,
    starts: Tensor,
) -> None:
    """Moves each sequence's state over its prompt tokens, one at a time, and fills `out`."""
    if gate is not None:
        raise NotImplementedError("The portable CPU platform has no gated state-space scan")
    for row, state in enumerate(states):
        for t in range(starts[row], starts[row + 1]):
            out[t] = _advance(state, x[t], dt[t, :, None], A[:, None, None], B[t], C[t], D.view(len(A), -1))


def scan_one_token(
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    gate: Tensor | None,
    dt_bias: Tensor,
    dt_softplus: bool,
    sources: Tensor,
    targets: Tensor | None,
    null_slot: int,
    out: Tensor,
    *unused: object,
) -> None:
    """Moves each sequence's state on by one token, from its slot in `sources` to its slot in `targets`."""
    if gate is not None:
        raise NotImplementedError("The portable CPU platform has no gated state-space scan")
    dt = dt + dt_bias
    if dt_softplus:
        dt = softplus(dt)
    if targets is None:
        targets = sources
    for row, (source, target) in enumerate(zip(sources.flatten().tolist(), targets.flatten().tolist(), strict=True)):
        states[target] = states[source]
        out[row] = _advance(states[target], x[row], dt[row], A, B[row], C[row], D)


def _advance(state: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor) -> Tensor:
    """Moves a [head, channel, state] tensor on by one token, in place, and returns the output."""
    B = _by_head(B, heads=len(state))
    C = _by_head(C, heads=len(state))
    state.mul_((dt[..., None] * A).exp())
    state.add_((dt * x)[..., None] * B)
    return (state * C).sum(-1) + D * x


def _by_head(by_group: Tensor, heads: int) -> Tensor:
    """Repeats [group, state] as [head, 1, state]."""
    return by_group.repeat_interleave(heads // len(by_group), 0)[:, None]


KERNELS: dict[str, Callable[..., object]] = {
    "mla_decode_kvcache": mla_decode,
    "causal_conv1d_update_cpu_vec": convolve_one_token,
    "mamba_chunk_scan_fwd_cpu": scan_prompt,
    "selective_state_update_cpu": scan_one_token,
}
