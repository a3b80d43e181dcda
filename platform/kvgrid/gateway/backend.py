"""One model's replicas, as a gateway reaches them."""

import asyncio
import hashlib
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import closing
from contextvars import Context
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import RayServeException

from kvgrid.config.settings import ModelSettings
from kvgrid.gateway.attempt import Attempt
from kvgrid.gateway.body import Body
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.metrics import GatewayMetrics
from kvgrid.gateway.recorder import Recorder
from kvgrid.gateway.waiting_room import Permit
from kvgrid.messages import Call, Geometry, Head, TokenisedPrompt, settings_digest
from kvgrid.relay.client import RelayClient, Reply
from kvgrid_router.cost import Prompt
from kvgrid_router.roster import Roster, get_roster
from kvgrid_router.router import Router
from kvgrid_router.serve_adapter import Preference

if TYPE_CHECKING:
    from kvgrid.engine.render.renderer import Renderer

_ATTEMPTS = 4
_CHARACTERS_PER_TOKEN, _TOKENS_PER_TURN = 4, 256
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
        metrics: GatewayMetrics,
    ) -> None:
        self.recorder, self.router, self._metrics = recorder, router, metrics
        self._deployment, self._handle, self._renderer = deployment, handle, renderer
        self._relay = RelayClient()
        handle.options()  # this starts the handle's router, which keeps the roster
        self._settings_digest = settings_digest(settings)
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
        async with asyncio.timeout(timeout_s):
            return await self._ask(method, Preference([replica], strict=True), *arguments)

    async def render(self, call: Call, body: Body, session: str | None) -> tuple[Call, Prompt]:
        geometry, adapter, tokenised = self.geometry, self.adapters.get(body.model), None
        session = ascii((call.tenant, named)) if (named := session or body.session) else None
        if body.media_turns is not None:  # the turns stand in for blocks, so that a chat still finds its replica
            turns = [hashlib.sha256(call.tenant.encode() + turn).digest() for turn in body.media_turns]
            return call, Prompt(len(turns) * _TOKENS_PER_TURN, block_hashes=turns, session=session)
        if geometry is not None and body.fields is not None and (adapter or body.model not in self.adapters):
            tokenised = await self._renderer.tokenise(call, body.fields, geometry, adapter)
        if geometry is None or tokenised is None:
            return call, Prompt(len(body.content) // _CHARACTERS_PER_TOKEN, session=session)
        tokens, hashes, keys = tokenised.tokens, tokenised.block_hashes, tokenised.keys
        routing_keys, chunk_bytes = (
            geometry.groups.routing_keys(keys),
            geometry.chunk_bytes * geometry.groups.windows.count(None),
        )
        prompt = Prompt(
            tokens, routing_keys, geometry.chunk_tokens, chunk_bytes, hashes, session, geometry.block_tokens
        )
        rendered = TokenisedPrompt(  # SHIM
            tokenised.token_ids,
            tokenised.short_body,
            geometry.namespace,
            tokenised.prompts,
            tokens,
            keys,
            adapter,
            hashes,
        )
        return call._replace(tokenised=rendered), prompt

    async def relay(
        self, call: Call, prompt: Prompt, only: str | None = None, permit: Permit | None = None
    ) -> AsyncGenerator[Head | bytes, None]:
        """Yields the head and then the body. A replica that dies before its first byte is replaced by another.

        With `only`, no other replica will do.
        """
        failed: set[str] = set()
        tries_left = 1 if only else _ATTEMPTS
        try:
            while tries_left:
                attempt = Attempt(self.router, prompt, self.roster, failed, only)
                reply = None
                head = None
                try:
                    reply = await self._send(call, attempt, permit)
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
                    found_dead = reply is None and attempt.replica is not None and attempt.replica not in failed
                    if only or not found_dead:
                        tries_left -= 1
                    failed.add(attempt.replica or "")
                finally:
                    attempt.finished()
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"No replica of {self.names[0]} could answer. Try again.")
        finally:
            if permit is not None:
                permit.release()

    async def fetch(self, call: Call, prompt: Prompt) -> tuple[Head, bytes]:
        head, *pieces = [part async for part in self.relay(call, prompt)]
        assert isinstance(head, Head)
        return head, b"".join(piece for piece in pieces if isinstance(piece, bytes))

    async def _send(self, call: Call, attempt: Attempt, permit: Permit | None) -> Reply:
        replica, metadata = await self._choose(call, attempt.preference)
        attempt.sent_to(replica)
        if "endpoint" not in metadata:
            raise ConnectionError(f"replica {replica} runs an older kvgrid, and is about to be replaced")
        if metadata["settings_digest"] != self._settings_digest:  # in a rolling update it may run another tokenizer
            call = call._replace(tokenised=None)
        elif call.tokenised is not None and call.tokenised.short_body is not None:
            call = call._replace(body=call.tokenised.short_body, tokenised=call.tokenised._replace(short_body=None))
        return await self._relay.open(metadata["endpoint"], call, partial(self._first_token, attempt, permit))

    async def _choose(self, call: Call, preference: Preference) -> tuple[str, dict[str, Any]]:
        """The router's first choice, with its metadata. If the router has none, Serve chooses.

        Serve also holds the request while no replica is running, and its autoscaler counts it as queued.
        """
        if not preference.ranking:
            body = call.body if self.router.policy == "prefix_affinity" else b""  # only Ray's own router reads it
            shown = call._replace(body=body, tokenised=None)
            chosen: tuple[str, dict[str, Any]] = await self._ask("identify", preference, shown)
            return chosen
        replica = preference.ranking[0]
        if replica not in self.roster.metadata:
            raise ConnectionError(f"replica {replica} has stopped")
        return replica, self.roster.metadata[replica]

    async def _ask(self, method: str, preference: Preference, *arguments: object) -> Any:
        # In a context of its own: Serve's router mixes up, and spins on, concurrent calls that share a request's id.
        response = Context().run(self._handle.options(method_name=method).remote, *arguments, prefer=preference)
        try:
            return await response
        except BaseException:
            response.cancel()
            raise

    def _first_token(self, attempt: Attempt, permit: Permit | None) -> None:
        if not attempt.queued:  # each of a request's prompts and samples has a first token
            return
        error_s = attempt.prefilled()
        if permit is not None:
            permit.release()
            self._metrics.first_token(self.names[0], attempt.decision.reason, time.monotonic() - permit.since, error_s)
