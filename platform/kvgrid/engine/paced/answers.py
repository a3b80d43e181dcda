"""What the paced model says: always the same token, with placeholder logprobs."""

from typing import Any

import numpy as np
import torch
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput

from kvgrid.paced.tokenizer import ANSWER_TOKEN_ID, VOCABULARY_SIZE

_UNLIKELY = -20.0


class Answers:
    """Follows the requests in the batch, and makes each step's output."""

    def __init__(self) -> None:
        self._requests: dict[str, Any] = {}
        self._wanting_logprobs: set[str] = set()

    def update(self, step: Any) -> None:
        """A preempted request comes back as a new one."""
        for request_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self._requests.pop(request_id, None)
            self._wanting_logprobs.discard(request_id)
        for request in step.scheduled_new_reqs:
            self._requests[request.req_id] = _Request(request)
            if request.sampling_params.num_logprobs is not None:
                self._wanting_logprobs.add(request.req_id)

    def output(self, step: Any, contexts: dict[str, int], grammars: Any) -> Any:
        """`contexts` has the tokens that each request had computed before this step."""
        allowed = _first_allowed(grammars)
        output = ModelRunnerOutput(req_ids=list(step.num_scheduled_tokens))
        for request_id, new in step.num_scheduled_tokens.items():
            request = self._requests[request_id]
            prefilled = contexts[request_id] + new >= request.prefill_tokens
            output.sampled_token_ids.append([allowed.get(request_id, ANSWER_TOKEN_ID)] if prefilled else [])
            if prefilled and request.scored_prompt is not None:
                output.prompt_logprobs_dict[request_id] = request.take_prompt_logprobs()
        if wanting := self._wanting_logprobs.intersection(output.req_ids):
            counts = [_count(self._requests[request_id].params.num_logprobs) for request_id in wanting]
            tokens = [sampled[0] if sampled else ANSWER_TOKEN_ID for sampled in output.sampled_token_ids]
            output.logprobs = _logprobs(tokens, max(counts))
            for request_id in wanting:
                if named := self._requests[request_id].params.logprob_token_ids:
                    row = output.req_ids.index(request_id)
                    output.logprobs.logprob_token_ids[row, 1 : 1 + len(named)] = named
        return output


class _Request:
    """What a request's answer depends on."""

    def __init__(self, request: Any) -> None:
        self.params = request.sampling_params
        self.prefill_tokens = len(request.prefill_token_ids)
        has_answered = self.prefill_tokens > request.prompt_len
        wants_scores = self.params.prompt_logprobs is not None and not has_answered
        first_scored = 1 + (self.params.prompt_logprob_start or 0)
        self.scored_prompt = request.prefill_token_ids[first_scored : request.prompt_len] if wants_scores else None

    def take_prompt_logprobs(self) -> Any:
        lists = _logprobs(self.scored_prompt or [], _count(self.params.prompt_logprobs))
        self.scored_prompt = None
        return LogprobsTensors(*map(torch.from_numpy, lists[:3]))


def _count(logprobs: int) -> int:
    return VOCABULARY_SIZE if logprobs == -1 else logprobs


def _logprobs(tokens: list[int], count: int) -> Any:
    """A row holds the chosen token, and then the `count` likeliest. The chosen one is certain."""
    chosen = np.array(tokens, np.int32)[:, None]
    likeliest = (chosen + np.arange(count, dtype=np.int32)) % VOCABULARY_SIZE
    token_ids = np.concatenate([chosen, likeliest], axis=1)
    logprobs = np.where(token_ids == chosen, 0.0, _UNLIKELY).astype(np.float32)
    return LogprobsLists(token_ids, logprobs, np.ones(len(tokens), np.int32))


def _first_allowed(grammars: Any) -> dict[str, int]:
    """For each request with a grammar, the lowest token id that it allows."""
    if grammars is None:
        return {}
    bits = np.unpackbits(grammars.grammar_bitmask.view(np.uint8), axis=1, bitorder="little")
    return dict(zip(grammars.structured_output_request_ids, bits.argmax(axis=1).tolist(), strict=False))
