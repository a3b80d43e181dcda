"""One model's replicas, as a gateway reaches them."""

import asyncio
import hashlib
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from contextvars import Context
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayActorError
from ray.serve.exceptions import RayServeException

from kvgrid.config import ModelSettings
from kvgrid.gateway.attempt import Attempt
from kvgrid.gateway.body import Body
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.metrics import GatewayMetrics
from kvgrid.gateway.recorder import Recorder
from kvgrid.gateway.waiting_room import Seat
from kvgrid.messages import Call, Geometry, Head, Prefilled, Rendered, settings_digest
from kvgrid_cache.tasks import Background
from kvgrid_router.cost import Prompt
from kvgrid_router.roster import Roster, get_roster
from kvgrid_router.router import Router
from kvgrid_router.serve_adapter import Preference

if TYPE_CHECKING:
    from kvgrid.engine.renderer import Renderer

_ATTEMPTS = 3
_CHARACTERS_PER_TOKEN, _TOKENS_PER_TURN = 4, 256
_ABORT_TIMEOUT_S = 10.0
_NAMED_REPLICA_TIMEOUT_S = 30.0
logger = logging.getLogger("ray.serve")


def _has_token(call: Call, head: Head | None, part: bytes) -> bool:
    if head is None or head.status != HTTPStatus.OK or not call.path.startswith("/v1/"):
        return False
    return call.path != "/v1/responses" or b".delta" in part or b'"usage":{' in part  # it streams before its first


class Backend:
    def __init__(
        self,
        deployment: str,
        settings: ModelSettings,
        handle: Any,
        renderer: "Renderer",
        router: Router,
        recorder: Recorder | None,
        metrics: GatewayMetrics,
    ) -> None:
        self.recorder, self.router, self._metrics = recorder, router, metrics
        self._deployment, self._handle, self._renderer = deployment, handle, renderer
        self._http = handle.options(method_name="http", stream=True)
        self._settings_digest = settings_digest(settings)
        self._background, self._actor_name = Background(), ray.get_runtime_context().get_actor_name()
        self.names, self.reuses_tokens = settings.names, renderer.reuses_tokens
        self.least_replicas = settings.least_replicas

    @property
    def roster(self) -> Roster:
        return get_roster(self._deployment)

    @property
    def geometry(self) -> Geometry | None:
        return next(filter(None, (meta.get("geometry") for meta in self.roster.metadata.values())), None)

    @property
    def adapters(self) -> dict[str | None, str | None]:
        """Content digests by name; None for one that bypasses the cache."""
        return {
            name: digest for meta in self.roster.metadata.values() for name, digest in meta.get("adapters", {}).items()
        }

    def serves(self, model: str | None) -> bool:
        return model in self.names or model in self.adapters

    async def call(self, replica: str, method: str, *arguments: object, timeout_s: float) -> Any:
        # In a context of its own: Serve's router mixes up, and spins on, concurrent calls that share a request's id.
        response = Context().run(
            self._handle.options(method_name=method).remote, *arguments, prefer=Preference([replica], strict=True)
        )
        try:
            async with asyncio.timeout(timeout_s):
                return await response
        except BaseException:
            response.cancel()
            raise

    async def render(self, call: Call, body: Body, session: str | None) -> tuple[Call, Prompt]:
        geometry, adapter, tokenised = self.geometry, self.adapters.get(body.model), None
        session = ascii((call.tenant, named)) if (named := session or body.session) else None
        if body.media_turns is not None:  # the turns stand in for blocks, so that a chat still finds its replica
            turns = [hashlib.sha256(call.tenant.encode() + turn).digest() for turn in body.media_turns]
            return call, Prompt(len(turns) * _TOKENS_PER_TURN, block_hashes=turns, session=session)
        if geometry is not None and body.is_object and (adapter or body.model not in self.adapters):
            tokenised = await self._renderer.tokenise(call, geometry, adapter)
        if geometry is None or tokenised is None:
            return call, Prompt(len(body.content) // _CHARACTERS_PER_TOKEN, session=session)
        patch, prompts, tokens, hashes, keys = tokenised
        spine, chunk_bytes = (
            geometry.groups.spine_keys(keys),
            geometry.chunk_bytes * geometry.groups.windows.count(None),
        )
        prompt = Prompt(tokens, spine, geometry.chunk_tokens, chunk_bytes, hashes, session, geometry.block_tokens)
        rendered = Rendered(self._settings_digest, patch, geometry.namespace, prompts, tokens, keys, adapter)
        return call._replace(rendered=rendered), prompt

    async def relay(
        self, call: Call, prompt: Prompt, only: str | None = None, seat: Seat | None = None
    ) -> AsyncGenerator[Head | bytes, None]:
        """Yields the head and then the body. A replica that dies before its first byte is replaced by another.

        With `only`, no other replica will do.
        """
        try:
            async with aclosing(self._try_replicas(call, prompt, only, seat)) as parts:
                async for part in parts:
                    yield part
        finally:
            if seat is not None:
                seat.leave()

    async def fetch(self, call: Call, prompt: Prompt) -> tuple[Head, bytes]:
        head, *pieces = [part async for part in self.relay(call, prompt)]
        assert isinstance(head, Head)
        return head, b"".join(piece for piece in pieces if isinstance(piece, bytes))

    async def _try_replicas(
        self, call: Call, prompt: Prompt, only: str | None, seat: Seat | None
    ) -> AsyncGenerator[Head | bytes, None]:
        failed: set[str] = set()
        for _ in range(_ATTEMPTS):
            attempt = Attempt(self.router, prompt, self.roster, failed, only)
            reply = self._http.remote(call, self._actor_name, prefer=attempt.preference)
            head: Head | None = None
            answering = complete = False
            try:
                async with asyncio.timeout(_NAMED_REPLICA_TIMEOUT_S if only else None):
                    attempt.accepted(await anext(reply))
                async for part in reply:
                    if isinstance(part, Head):
                        head = part
                        continue
                    if attempt.queued and (isinstance(part, Prefilled) or _has_token(call, head, part)):
                        self._first_token(attempt, seat)
                    if isinstance(part, Prefilled):
                        continue
                    if head is not None and not answering:
                        answering = True
                        yield head
                    yield part
                complete = True
                if answering:
                    return
            except (RayActorError, RayServeException, TimeoutError, StopAsyncIteration) as error:
                logger.warning("Replica %s failed a request: %r", attempt.replica, error)
                if answering:
                    raise
            finally:
                attempt.finished()
                if not complete:
                    reply.cancel()
                    self._abort(call.id, attempt.replica)
            if only:
                break
            failed.add(attempt.replica or "")
            call = call._replace(id=f"{call.id}+")
        raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"No replica of {self.names[0]} could answer. Try again.")

    def _first_token(self, attempt: Attempt, seat: Seat | None) -> None:
        error_s = attempt.prefilled()
        if seat is not None:
            seat.leave()
            self._metrics.first_token(self.names[0], attempt.decision.reason, time.monotonic() - seat.since, error_s)

    def _abort(self, call_id: str, replica: str | None) -> None:
        async def abort(name: str) -> None:
            with suppress(Exception):
                await self.call(name, "abort", call_id, timeout_s=_ABORT_TIMEOUT_S)

        for candidate in self.roster.candidates:
            if replica in (None, candidate.replica):
                self._background.spawn(abort(candidate.replica))
