"""Ray's own PrefixCacheAffinityRouter, as a baseline: `routing: prefix_affinity`."""

import json
from contextlib import suppress
from typing import Any

# The public path, ray.serve.llm.request_router, imports all of Ray's LLM stack, which needs more packages.
from ray.llm._internal.serve.routing_policies.prefix_aware.prefix_aware_router import PrefixCacheAffinityRouter

from kvgrid.messages import Call
from kvgrid_router.serve_adapter import RankedRouter


class AffinityRouter(RankedRouter, PrefixCacheAffinityRouter):
    """Ray chooses, with its default settings, except for calls that name their replica."""

    def initialize_state(self, deployment: str) -> None:
        RankedRouter.initialize_state(self, deployment)
        PrefixCacheAffinityRouter.initialize_state(self)

    async def choose_replicas(self, candidate_replicas: list[Any], pending_request: Any = None) -> Any:
        preference = pending_request and pending_request.kwargs.get("prefer")
        chooser = RankedRouter if preference and preference.strict else PrefixCacheAffinityRouter
        return await chooser.choose_replicas(self, candidate_replicas, pending_request)

    def _extract_text_from_request(self, pending_request: Any) -> str | None:
        """Ray would see no text in a list of token ids, so they are spelt out."""
        with suppress(ValueError, AttributeError, IndexError, RecursionError):
            if isinstance(call := pending_request.args[0], Call):
                fields = json.loads(call.body)
                prompt = fields.get("messages") or fields.get("prompt") or fields.get("input")
                return self._normalize_prompt_to_string(prompt) or json.dumps(prompt)
        return None
