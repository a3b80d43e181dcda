"""Matches the engine's first tokens with the prompts that were admitted."""

from collections.abc import Sequence
from contextvars import ContextVar

import msgspec
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.metrics.stats import PrefillStats

from kvgrid.engine.connector.options import PARAMS_FIELD
from kvgrid.engine.prefill_meter import Prefill, PrefillMeter
from kvgrid.engine.prompts import AdmittedPrompt, Hits
from kvgrid.engine.rank import current_rank
from kvgrid_cache.client.params import RestoreOutcome

current_prompt: ContextVar[AdmittedPrompt | None] = ContextVar("kvgrid_prompt", default=None)
"""The prompt that this task is adding to the engine."""


class PrefillWatcher:
    """Tells each admitted prompt what it hit, and the meter how long it took. It runs on the replica's event loop."""

    def __init__(self, meters: Sequence[PrefillMeter]) -> None:
        """`meters` has one for each data-parallel rank."""
        self._meters = meters
        self._waiting: dict[str, AdmittedPrompt] = {}
        """By the engine's request id. An entry goes at its first token, or by `forget`."""

    def on_request(self, request_id: str) -> None:
        prompt = current_prompt.get()
        if prompt is not None:
            prompt.rank = current_rank.get() or 0
            prompt.request_ids.append(request_id)
            self._waiting[request_id] = prompt

    def on_outputs(self, outputs: list[EngineCoreOutput]) -> None:
        """vLLM passes the outputs of one step of one rank."""
        if not self._waiting:
            return
        prefills = []
        rank = 0
        for output in outputs:
            stats = output.prefill_stats
            if not stats:
                continue
            prompt = self._waiting.pop(output.request_id, None)
            if prompt is None:
                continue
            rank = prompt.rank
            outcome = _take_outcome(output)
            prompt.prefilled(Hits(hbm=stats.num_local_cached_tokens, loaded=stats.num_external_cached_tokens), outcome)
            computing_since = prompt.submitted_at + (outcome.loaded_after_s if outcome else 0.0)
            prefills.append(Prefill(computing_since, stats.num_cached_tokens, stats.num_prompt_tokens))
            _count_front_as_computed(prompt, stats)
        if prefills:
            self._meters[rank].observe(prefills)

    def forget(self, request_id: str) -> None:
        self._waiting.pop(request_id, None)


def _take_outcome(output: EngineCoreOutput) -> RestoreOutcome | None:
    """vLLM would pass the output's `kv_transfer_params` on to the client."""
    encoded = (output.kv_transfer_params or {}).get(PARAMS_FIELD)
    if encoded is None:
        return None
    output.kv_transfer_params = None
    return msgspec.msgpack.decode(encoded, type=RestoreOutcome)


def _count_front_as_computed(prompt: AdmittedPrompt, stats: PrefillStats) -> None:
    """Takes the front of a split restore off the scheduler's hit counts, from which every API's usage comes."""
    front_tokens = prompt.front_within(stats.num_cached_tokens)
    if not front_tokens:
        return
    front_in_hbm = prompt.front_within(stats.num_local_cached_tokens)
    front_loaded = front_tokens - front_in_hbm
    stats.set(
        num_prompt_tokens=stats.num_prompt_tokens,
        num_local_cached_tokens=stats.num_local_cached_tokens - front_in_hbm,
        num_external_cached_tokens=stats.num_external_cached_tokens - front_loaded,
    )
    stats.num_cache_creation_tokens += front_tokens
