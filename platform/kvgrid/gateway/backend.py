"""Sends one model's requests to its replicas, and tries another replica when one fails."""

import logging
import time
from collections.abc import AsyncGenerator
from contextlib import closing
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

from ray.exceptions import RayActorError
from ray.serve.exceptions import RayServeException

from kvgrid.config.settings import ModelSettings
from kvgrid.gateway.attempt import Attempt
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.metrics import GatewayMetrics
from kvgrid.gateway.recorder import Recorder
from kvgrid.gateway.rendering import CallRenderer
from kvgrid.gateway.replica_set import ReplicaSet
from kvgrid.gateway.request_record import RequestRecord
from kvgrid.gateway.tenant_backlogs import TenantBacklogs
from kvgrid.gateway.waiting_room import Permit
from kvgrid.messages import Call, Head, asked_rank, settings_digest, share_of, split_rank_name, to_rank
from kvgrid.relay.client import RelayClient, Reply
from kvgrid.replica.api import Identity
from kvgrid_router.cost import Candidate, Prompt
from kvgrid_router.router import Policy, Router
from kvgrid_router.serve_adapter import Preference

_MAX_TRIES = 4
"""A request that itself breaks replicas reaches no more of them than this."""
logger = logging.getLogger("ray.serve")


class WholeAnswer(NamedTuple):
    """A replica's answer, read to its end."""

    head: Head
    body: bytes


class Backend:
    """One model, as a gateway serves it. It holds the model's parts, and relays its requests."""

    def __init__(
        self,
        settings: ModelSettings,
        replicas: ReplicaSet,
        renderer: CallRenderer,
        router: Router,
        recorder: Recorder | None,
        metrics: GatewayMetrics,
    ) -> None:
        self.names = settings.names
        self.name = settings.names[0]
        self.least_replicas = settings.least_replicas
        self.replicas = replicas
        self.renderer = renderer
        self.router = router
        self.recorder = recorder
        self._metrics = metrics
        self._settings_digest = settings_digest(settings)
        self._data_parallel_size = settings.flags.data_parallel_size
        self._backlogs = TenantBacklogs() if settings.fair_scheduling else None
        self._relay = RelayClient()

    def configure(self, settings: ModelSettings, routing: Policy) -> None:
        """Takes what can change while the gateway runs. Any other change of the model replaces the gateway."""
        self.least_replicas = settings.least_replicas
        self.router.policy = routing

    def serves(self, model: str | None) -> bool:
        return model in self.names or model in self.replicas.adapters

    async def relay(
        self,
        call: Call,
        prompt: Prompt,
        only: str | None = None,
        permit: Permit | None = None,
        record: RequestRecord | None = None,
    ) -> AsyncGenerator[Head | bytes, None]:
        """Yields the answer's head and then its body. If a replica fails before its first byte, another one answers.

        With `only`, no other replica or rank is tried. `permit` is released at the first token, or else when the
        generator ends. The caller must close the generator, which stops the request.
        """
        failed: set[str] = set()
        tries_left = 1 if only else _MAX_TRIES
        try:
            while tries_left:
                candidates = self._candidates(call, failed, only)
                attempt = Attempt(self.router, prompt, candidates, only, self._backlogs, share_of(call))
                reply = None
                head = None
                try:
                    reply = await self._send(call, attempt, permit)
                    if record is not None:
                        record.sent_to(self.name, attempt.replica, reply)
                    with closing(reply):
                        head = await reply.head()
                        yield head
                        while piece := await reply.read():
                            yield piece
                        return
                except (OSError, RayActorError, RayServeException) as error:
                    logger.warning("Replica %s failed a request: %r", attempt.replica, error)
                    if head is not None:
                        raise
                    # A lost node leaves all its replicas on the roster for a few seconds. Passing one costs no try.
                    replica = split_rank_name(attempt.replica)[0] if attempt.replica else None
                    found_dead = reply is None and replica is not None and replica not in failed
                    if only or not found_dead:
                        tries_left -= 1
                    if replica is not None:
                        failed.add(replica)
                finally:
                    attempt.finished()
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"No replica of {self.name} could answer. Try again.")
        finally:
            if permit is not None:
                permit.release()

    async def fetch(self, call: Call, prompt: Prompt) -> WholeAnswer:
        """Like `relay`, for the gateway's own requests."""
        head, *pieces = [part async for part in self.relay(call, prompt)]
        assert isinstance(head, Head)
        return WholeAnswer(head, b"".join(piece for piece in pieces if isinstance(piece, bytes)))

    def _candidates(self, call: Call, failed: set[str], only: str | None) -> list[Candidate]:
        """The ranks that may get this call. A replica's ranks fail together."""
        try:
            asked = asked_rank(call, self._data_parallel_size) if self._data_parallel_size > 1 else None
        except ValueError as error:
            raise Refusal(HTTPStatus.BAD_REQUEST, str(error)) from None
        if not failed and only is None and asked is None:
            return self.replicas.ranks
        candidates = []
        for candidate in self.replicas.ranks:
            replica, rank = split_rank_name(candidate.replica)
            is_wanted = only in (None, replica, candidate.replica) and (asked is None or rank in (None, asked))
            if is_wanted and replica not in failed:
                candidates.append(candidate)
        return candidates

    async def _send(self, call: Call, attempt: Attempt, permit: Permit | None) -> Reply:
        replica, metadata = await self._choose(call, attempt.preference)
        attempt.sent_to(replica)
        _, rank = split_rank_name(replica)
        if rank is not None:
            call = to_rank(call, rank)
        if "endpoint" not in metadata:
            raise ConnectionError(f"replica {replica} runs an older kvgrid, and is about to be replaced")
        tokenised = call.tokenised
        if metadata["settings_digest"] != self._settings_digest:  # in a rolling update it may run another tokenizer
            call = call._replace(tokenised=None)
        elif tokenised is not None and tokenised.short_body is not None:
            call = call._replace(body=tokenised.short_body, tokenised=tokenised._replace(short_body=None))
        on_first_token = partial(self._on_first_token, attempt, permit)
        return await self._relay.open(metadata["endpoint"], call, on_first_token)

    async def _choose(self, call: Call, preference: Preference) -> Identity:
        """The router's first choice. If the router has none, Serve chooses."""
        if not preference.ranking:
            body = call.body if self.router.policy == "prefix_affinity" else b""  # only Ray's own router reads it
            return await self.replicas.let_serve_choose(call._replace(body=body, tokenised=None), preference)
        replica, _ = split_rank_name(preference.ranking[0])
        metadata = self.replicas.roster.metadata
        if replica not in metadata:
            raise ConnectionError(f"replica {replica} has stopped")
        return Identity(preference.ranking[0], metadata[replica])

    def _on_first_token(self, attempt: Attempt, permit: Permit | None) -> None:
        if not attempt.queued:  # each of a request's prompts and samples has a first token
            return
        prediction_error_s = attempt.prefilled()
        if permit is not None:
            permit.release()
            ttft_s = time.monotonic() - permit.since
            self._metrics.first_token(self.name, attempt.decision.reason, ttft_s, prediction_error_s)
