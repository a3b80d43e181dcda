"""Ray's own PrefixCacheAffinityRouter, as a baseline: `routing: prefix_affinity`."""

import json
from typing import Any

from ray.serve.request_router import PendingRequest, RunningReplica

from kvgrid.cluster.ray_compat import PromptFinder, prefix_affinity_router_class
from kvgrid.messages import Call
from kvgrid_router.serve_adapter import RankedRouter

PrefixCacheAffinityRouter: Any = prefix_affinity_router_class()


class AffinityRouter(RankedRouter, PromptFinder, PrefixCacheAffinityRouter):
    """Lets Ray's router choose with its default settings, except for calls that name their replica."""

    def initialize_state(self, deployment: str) -> None:
        RankedRouter.initialize_state(self, deployment)
        PrefixCacheAffinityRouter.initialize_state(self)

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        preference = pending_request and pending_request.kwargs.get("prefer")
        names_its_replica = preference and preference.strict
        chooser = RankedRouter if names_its_replica else PrefixCacheAffinityRouter
        return await chooser.choose_replicas(self, candidate_replicas, pending_request)

    def find_prompt(self, pending_request: PendingRequest) -> object:
        call = pending_request.args[0]
        if not isinstance(call, Call):
            raise ValueError("the call is not a client's request")
        fields = json.loads(call.body)
        return fields.get("messages") or fields.get("prompt") or fields.get("input")
