"""Sampling. A seed repeats its tokens on this platform, but they are not the tokens a GPU would draw."""

from collections.abc import Callable

import torch
from torch import Tensor
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch


def gumbel_sample(
    logits: Tensor,
    requests: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    *unused: object,
) -> Tensor:
    tokens = logits.argmax(-1)
    for row, request in enumerate(requests.tolist()):
        temperature = float(temperatures[request])
        if not temperature:
            continue
        # Noise depends on seed and position alone, so batching, preemption and cache hits cannot change it.
        seed = hash((int(seeds[request]), int(positions[row])))
        generator = torch.Generator().manual_seed(seed)
        noise = -torch.empty(logits.shape[1], dtype=torch.float64).exponential_(generator=generator).log()
        scores = logits[row] / temperature if apply_temperature else logits[row]
        tokens[row] = (scores + noise).argmax()
    return tokens


def apply_logit_bias(
    logits: Tensor,
    requests: Tensor,
    positions: Tensor,
    num_allowed: Tensor,
    allowed: Tensor,
    num_biases: Tensor,
    bias_tokens: Tensor,
    biases: Tensor,
    min_lens: Tensor,
    num_stops: Tensor,
    restore_if_all_masked: Tensor,
    stop_tokens: Tensor,
    check_all_masked: bool,
) -> None:
    """Applies `allowed_token_ids`, `logit_bias` and `min_tokens`, in that order."""
    for scores, request, position in zip(logits, requests.tolist(), positions.tolist(), strict=True):
        allowed_count = int(num_allowed[request])
        if allowed_count:
            is_allowed = torch.isin(torch.arange(len(scores)), allowed[request, :allowed_count])
            scores[~is_allowed] = -torch.inf
        bias_count = int(num_biases[request])
        scores[bias_tokens[request, :bias_count]] += biases[request, :bias_count]
        if position + 1 < min_lens[request]:
            stops = stop_tokens[request, : num_stops[request]]
            stop_scores = scores[stops]
            scores[stops] = -torch.inf
            # A finished grammar allows nothing but a stop token, so `min_tokens` has to give way.
            if check_all_masked and restore_if_all_masked[request] and scores.isneginf().all():
                scores[stops] = stop_scores


def token_logprobs(logits: Tensor, tokens: Tensor) -> Tensor:
    """Stands in for a Triton kernel that would take half of an interpreted step's time."""
    return logits.float().log_softmax(-1).gather(-1, tokens.long())


KERNELS: dict[str, Callable[..., object]] = {
    "gumbel_sample_cpu": gumbel_sample,
    "apply_logit_bias_cpu": apply_logit_bias,
    # On x86 vLLM filters in PyTorch by itself. Other CPUs call these.
    "cpu_topk_sampling": lambda logits, k: apply_top_k_top_p_pytorch(logits, k, None),
    "cpu_topp_sampling": lambda logits, p: apply_top_k_top_p_pytorch(logits, None, p),
    "cpu_topk_topp_sampling": apply_top_k_top_p_pytorch,
}
