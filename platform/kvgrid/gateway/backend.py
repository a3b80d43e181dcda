"""One model's replicas, as a gateway reaches them."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import suppress
from contextvars import Context
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import RayServeException

from kvgrid.config import ModelSettings
from kvgrid.gateway.body import Body
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.recorder import Recorder
from kvgrid.messages import Accepted, Call, Geometry, Head, Prefilled, Rendered, settings_digest
from kvgrid_cache.tasks import Background
from kvgrid_router.cost import Prompt
from kvgrid_router.roster import Roster, get_roster
from kvgrid_router.router import NO_DECISION, Router
from kvgrid_router.serve_adapter import Preference

if TYPE_CHECKING:
    from kvgrid.engine.renderer import Renderer

_ATTEMPTS = 3
_CHARACTERS_PER_TOKEN = 4
_ABORT_TIMEOUT_S = 10.0
_PINNED_TIMEOUT_S = 30.0
logger = logging.getLogger("ray.serve")


class Backend:
    def __init__(
        self,
        deployment: str,
        settings: ModelSettings,
        handle: Any,
        renderer: "Renderer",
        router: Router,
        recorder: Recorder | None,
    ) -> None:
        self.recorder = recorder
        self._deployment, self._handle, self._renderer, self._router = deployment, handle, renderer, router
        self._http = handle.options(method_name="http", stream=True)
        self._settings_digest = settings_digest(settings)
        self._background = Background()
        self.names, self.reuses_tokens = settings.names, renderer.reuses_tokens
        self.scales_to_zero = (settings.autoscaling or {}).get("min_replicas") == 0

    @property
    def roster(self) -> Roster:
        return get_roster(self._deployment)

    def serves(self, model: str | None) -> bool:
        return model in self.names or any(model in meta.get("adapters", ()) for meta in self.roster.metadata.values())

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
        geometry: Geometry | None = next((meta.get("geometry") for meta in self.roster.metadata.values()), None)
        tokenised = None
        if geometry is not None and body.is_object:
            tokenised = await self._renderer.tokenise(call.path, body.content, call.tenant, geometry)
        if geometry is None or tokenised is None:
            return call, Prompt(len(body.content) // _CHARACTERS_PER_TOKEN, session=session)
        patch, tokens, hashes, keys = tokenised
        prompt = Prompt(
            tokens, keys, geometry.chunk_tokens, geometry.chunk_bytes, hashes, session, geometry.block_tokens
        )
        return call._replace(rendered=Rendered(self._settings_digest, patch, geometry.namespace, keys)), prompt

    async def relay(self, call: Call, prompt: Prompt, pinned: str | None = None) -> AsyncGenerator[Head | bytes, None]:
        """Yields the head and then the body. A replica that dies before its first byte is replaced by another."""
        failed: set[str] = set()
        for _ in range(_ATTEMPTS):
            attempt = _Attempt(self._router, prompt, self.roster, failed, pinned)
            reply = self._http.remote(call, prefer=attempt.preference)
            head: Head | None = None
            answering = complete = False
            try:
                async with asyncio.timeout(_PINNED_TIMEOUT_S if pinned else None):
                    attempt.accepted(await anext(reply))
                async for part in reply:
                    if isinstance(part, Head):
                        head = part
                        continue
                    if isinstance(part, Prefilled):
                        attempt.prefilled()
                        continue
                    if call.path != "/v1/responses" or b".delta" in part:  # that API streams before its first token
                        attempt.prefilled()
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
            if pinned:
                break
            failed.add(attempt.replica or "")
            call = call._replace(id=f"{call.id}+")
        raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"No replica of {self.names[0]} could answer. Try again.")

    def _abort(self, call_id: str, replica: str | None) -> None:
        async def abort(name: str) -> None:
            with suppress(Exception):
                await self.call(name, "abort", call_id, timeout_s=_ABORT_TIMEOUT_S)

        for candidate in self.roster.candidates:
            if replica in (None, candidate.replica):
                self._background.spawn(abort(candidate.replica))


class _Attempt:
    """The routing decision for one try at a request, and the load it stands for."""

    def __init__(self, router: Router, prompt: Prompt, replicas: Roster, failed: set[str], pinned: str | None) -> None:
        self._router, self._prompt = router, prompt
        self.replica: str | None = None
        candidates = [c for c in replicas.candidates if c.replica not in failed and pinned in (None, c.replica)]
        try:
            self._decision = router.decide(prompt, candidates)
        except Exception:
            logger.exception("The router failed, so Serve picks the replica")
            self._decision = NO_DECISION
        ranking = [pinned] if pinned else self._decision.ranking
        self.preference = Preference(ranking, strict=pinned is not None)
        self._booking = router.book(prompt, self._decision, ranking[0]) if ranking else None
        self._queued = True

    def accepted(self, accepted: Accepted) -> None:
        self.replica = accepted.replica
        if self._booking is None or self._booking.replica != self.replica:
            self.finished()
            self._booking = self._router.book(self._prompt, self._decision, self.replica)

    def prefilled(self) -> None:
        if self._queued and self._booking is not None:
            self._queued = False
            self._router.loads.prefilled(self._booking)

    def finished(self) -> None:
        if self._booking is not None:
            self._router.loads.finished(self._booking)
            self._booking = None
