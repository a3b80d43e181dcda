"""What the paced model says: always the same token, with placeholder logprobs."""

import numpy as np
import torch
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput

from kvgrid.paced.tokenizer import ANSWER_TOKEN_ID, VOCABULARY_SIZE

_UNLIKELY_LOGPROB = -20.0
_ALL_LOGPROBS = -1
"""How a request asks vLLM for the whole vocabulary."""


class Answers:
    """Follows the requests in the batch, and makes each step's output."""

    def __init__(self) -> None:
        self._requests: dict[str, _BatchedRequest] = {}
        self._wanting_logprobs: set[str] = set()

    def update(self, step: SchedulerOutput) -> None:
        """A preempted request comes back as a new one."""
        for request_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self._requests.pop(request_id, None)
            self._wanting_logprobs.discard(request_id)
        for request in step.scheduled_new_reqs:
            self._requests[request.req_id] = _BatchedRequest(request)
            if request.sampling_params.num_logprobs is not None:
                self._wanting_logprobs.add(request.req_id)

    def output(
        self, step: SchedulerOutput, contexts: dict[str, int], grammars: GrammarOutput | None
    ) -> ModelRunnerOutput:
        """`contexts` has the tokens that each request had computed before this step."""
        allowed = _first_allowed(grammars)
        output = ModelRunnerOutput(req_ids=list(step.num_scheduled_tokens))
        for request_id, new_tokens in step.num_scheduled_tokens.items():
            request = self._requests[request_id]
            if contexts[request_id] + new_tokens < request.prefill_tokens:
                output.sampled_token_ids.append([])
                continue
            output.sampled_token_ids.append([allowed.get(request_id, ANSWER_TOKEN_ID)])
            if request.scored_prompt is not None:
                output.prompt_logprobs_dict[request_id] = request.take_prompt_logprobs()
        wanting_logprobs = self._wanting_logprobs.intersection(output.req_ids)
        if wanting_logprobs:
            self._add_logprobs(output, wanting_logprobs)
        return output

    def _add_logprobs(self, output: ModelRunnerOutput, request_ids: set[str]) -> None:
        """vLLM wants a row for every request in the batch, as wide as the widest that one of these asks for."""
        counts = [_count(self._requests[request_id].params.num_logprobs) for request_id in request_ids]
        tokens = [sampled[0] if sampled else ANSWER_TOKEN_ID for sampled in output.sampled_token_ids]
        output.logprobs = _logprobs(tokens, max(counts))
        for request_id in request_ids:
            named_tokens = self._requests[request_id].params.logprob_token_ids
            if named_tokens:
                row = output.req_ids.index(request_id)
                output.logprobs.logprob_token_ids[row, 1 : 1 + len(named_tokens)] = named_tokens


class _BatchedRequest:
    """Holds what the answer to one request in the batch depends on."""

    def __init__(self, request: NewRequestData) -> None:
        self.params = request.sampling_params
        self.prefill_tokens = len(request.prefill_token_ids)
        has_answered = self.prefill_tokens > request.prompt_len
        wants_scores = self.params.prompt_logprobs is not None and not has_answered
        first_scored = 1 + (self.params.prompt_logprob_start or 0)
        self.scored_prompt = request.prefill_token_ids[first_scored : request.prompt_len] if wants_scores else None

    def take_prompt_logprobs(self) -> LogprobsTensors:
        lists = _logprobs(self.scored_prompt or [], _count(self.params.prompt_logprobs))
        self.scored_prompt = None
        token_ids, logprobs, ranks = lists[:3]
        return LogprobsTensors(torch.from_numpy(token_ids), torch.from_numpy(logprobs), torch.from_numpy(ranks))


def _count(logprobs: int) -> int:
    return VOCABULARY_SIZE if logprobs == _ALL_LOGPROBS else logprobs


def _logprobs(tokens: list[int], count: int) -> LogprobsLists:
    """A row holds the chosen token, and then the `count` likeliest. The chosen one is certain."""
    chosen = np.array(tokens, np.int32)[:, None]
    likeliest = (chosen + np.arange(count, dtype=np.int32)) % VOCABULARY_SIZE
    token_ids = np.concatenate([chosen, likeliest], axis=1)
    logprobs = np.where(token_ids == chosen, 0.0, _UNLIKELY_LOGPROB).astype(np.float32)
    return LogprobsLists(token_ids, logprobs, np.ones(len(tokens), np.int32))


def _first_allowed(grammars: GrammarOutput | None) -> dict[str, int]:
    """For each request with a grammar, the lowest token id that it allows."""
    if grammars is None:
        return {}
    bits = np.unpackbits(grammars.grammar_bitmask.view(np.uint8), axis=1, bitorder="little")
    return dict(zip(grammars.structured_output_request_ids, bits.argmax(axis=1).tolist(), strict=False))
