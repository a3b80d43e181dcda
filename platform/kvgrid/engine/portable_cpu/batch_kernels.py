"""Batch bookkeeping. A `row` indexes this step's batch, a `request` the runner's lasting state.

vLLM passes arguments by position, so some go unused. Most of those serve speculative decoding, which does not run here
but in interpreter.py.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor


def _spans(requests: Tensor, query_starts: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each row's request, with the start and end of its tokens in the flat batch."""
    starts = query_starts.tolist()
    return zip(requests.tolist(), starts, starts[1:], strict=False)


def gather_block_table(table: Tensor, out: Tensor, requests: Tensor, num_blocks: Tensor, padded_rows: int) -> None:
    """Copies only live entries: the caller has zeroed `out`, and the rest of a row is a past request's."""
    counts = num_blocks[requests].tolist()
    for row, (request, count) in enumerate(zip(requests.tolist(), counts, strict=True)):
        out[row, :count] = table[request, :count]


def compute_slot_mapping(
    table: Tensor,
    slots: Tensor,
    requests: Tensor,
    query_starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    pad_slot: int,
) -> None:
    """Fills `slots` with the place in the KV cache of each token in the batch."""
    slots.fill_(pad_slot)
    for request, start, end in _spans(requests, query_starts):
        if enabled and request >= 0:
            span = positions[start:end]
            slots[start:end] = table[request, span // block_size].long() * block_size + span % block_size


def prepare_prefill_inputs(
    input_ids: Tensor,
    next_tokens: Tensor,
    requests: Tensor,
    query_starts: Tensor,
    all_tokens: Tensor,
    prefill_lens: Tensor,
    computed: Tensor,
) -> None:
    for request, start, end in _spans(requests, query_starts):
        done = int(computed[request])
        if done < prefill_lens[request]:
            input_ids[start:end] = all_tokens[request, done : done + end - start]


def prompt_logprob_targets(
    num_tokens: int, query_starts: Tensor, requests: Tensor, computed: Tensor, all_tokens: Tensor
) -> Tensor:
    """The token that follows each one in the batch, or 0 past the longest sequence."""
    targets = torch.zeros(num_tokens, dtype=torch.int64)
    for request, start, end in _spans(requests, query_starts):
        following = all_tokens[request, int(computed[request]) + 1 :][: end - start]
        targets[start : start + len(following)] = following
    return targets


def prepare_positions(
    requests: Tensor, query_starts: Tensor, computed: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    seq_lens[len(requests) :] = 0
    for row, (request, start, end) in enumerate(_spans(requests, query_starts)):
        done = int(computed[request])
        seq_lens[row] = done + end - start
        positions[start:end] = torch.arange(done, done + end - start)


def prepare_multimodal_positions(
    positions: Tensor,
    prefill_positions: Tensor,
    offsets: Tensor,
    requests: Tensor,
    query_starts: Tensor,
    prefill_lens: Tensor,
    computed: Tensor,
) -> None:
    """M-RoPE: a prompt has a position on each axis, and generated tokens count on from its offset on all of them."""
    by_request = prefill_positions.unflatten(0, (-1, len(positions)))
    for request, start, end in _spans(requests, query_starts):
        done = int(computed[request])
        span = torch.arange(done, done + end - start)
        in_prompt = done < prefill_lens[request]
        positions[:, start:end] = by_request[request][:, span] if in_prompt else span + offsets[request]


def insert_sampled_tokens(
    input_ids: Tensor,
    requests: Tensor,
    last_sampled: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    prefill_lens: Tensor,
    *unused: object,
) -> Tensor:
    """Feeds decoding requests their last token, and returns where in the batch each row's logits are."""
    for row, (request, _, end) in enumerate(_spans(requests, query_starts)):
        if seq_lens[row] > prefill_lens[request]:
            input_ids[end - 1] = last_sampled[request].item()
    return query_starts[1 : len(requests) + 1].long() - 1


def record_step(
    requests: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_starts: Tensor | None,
    all_tokens: Tensor,
    total_lens: Tensor,
) -> None:
    """Appends each sampled token to its request, and counts the tokens that the step computed."""
    for row, request in enumerate(requests.tolist()):
        if request < 0:
            continue
        if num_sampled[row] > 0:  # A prefill samples nothing until its last chunk.
            token = sampled[row, 0]
            last_sampled[request] = token
            all_tokens[request, total_lens[request]] = token
            total_lens[request] += 1
            if token_counts is not None:
                token_counts[request, token] += 1
        if query_starts is not None:
            computed[request] += query_starts[row + 1] - query_starts[row] - num_rejected[row]


KERNELS: dict[str, Callable[..., object]] = {
    "gather_block_table_cpu": gather_block_table,
    "compute_slot_mapping_cpu": compute_slot_mapping,
    "prepare_prefill_inputs_cpu": prepare_prefill_inputs,
    "get_prompt_logprobs_token_ids_cpu": prompt_logprob_targets,
    "prepare_pos_seq_lens_cpu": prepare_positions,
    "prepare_mrope_positions_cpu": prepare_multimodal_positions,
    "combine_sampled_and_draft_tokens_cpu": insert_sampled_tokens,
    "post_update_cpu": record_step,
}
"""By the name under which vLLM looks each up in `torch.ops._C`."""
