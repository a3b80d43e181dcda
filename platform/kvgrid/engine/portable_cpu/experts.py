"""The kernels of mixture-of-experts layers whose weights are not quantised."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn.functional import gelu, linear, silu

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
}


def pack_weight(weight: Tensor, packed: Tensor, instruction_set: str) -> None:
    """`run_experts` takes the weights as they are."""
    packed.copy_(weight)


def run_experts(
    out: Tensor,
    tokens: Tensor,
    gate_up_weights: Tensor,
    down_weights: Tensor,
    gate_up_biases: Tensor | None,
    down_biases: Tensor | None,
    routing_weights: Tensor,
    chosen_experts: Tensor,
    is_input_weighted: bool,
    activation: str,
    instruction_set: str,
) -> None:
    """Fills `out` with the weighted sum of each token's chosen experts. Expert -1 is one of another rank."""
    if activation not in _ACTIVATIONS:
        raise NotImplementedError(f"The portable CPU platform has no experts with the activation {activation}")
    total = tokens.new_zeros(out.shape)  # `out` may be the memory of `tokens`
    for expert in chosen_experts[chosen_experts >= 0].unique().tolist():
        rows, choices = (chosen_experts == expert).nonzero(as_tuple=True)
        gate, up = _project(tokens[rows], gate_up_weights, gate_up_biases, expert).chunk(2, -1)
        result = _project(_ACTIVATIONS[activation](gate) * up, down_weights, down_biases, expert)
        if not is_input_weighted:
            result *= routing_weights[rows, choices, None]
        total.index_add_(0, rows, result)
    out.copy_(total)


def with_local_numbers(apply: Callable[..., None]) -> Callable[..., None]:
    """Under expert parallelism a rank holds only some experts, and vLLM's layer for CPUs ignores which."""

    def renumber_and_apply(layer: object, *, topk_ids: Tensor, expert_map: Tensor | None, **others: object) -> None:
        if expert_map is not None:
            topk_ids = expert_map[topk_ids.long()]
        apply(layer, topk_ids=topk_ids, expert_map=None, **others)

    return renumber_and_apply


def _project(tokens: Tensor, weights: Tensor, biases: Tensor | None, expert: int) -> Tensor:
    return linear(tokens, weights[expert], None if biases is None else biases[expert])


KERNELS: dict[str, Callable[..., object]] = {"prepack_moe_weight": pack_weight, "cpu_fused_moe": run_experts}
