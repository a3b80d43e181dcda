"""Turns a request's body into the tokens that a replica needs, and into the prompt that the router sees."""

import hashlib
from http import HTTPStatus
from typing import TYPE_CHECKING, NamedTuple

from kvgrid.engine.render.errors import PromptTooLong
from kvgrid.gateway.body import MAX_BAD_BODY_BYTES, Body
from kvgrid.gateway.errors import ErrorDetails, Refusal
from kvgrid.gateway.replica_set import ReplicaSet
from kvgrid.messages import Call, Geometry, TokenisedPrompt
from kvgrid_router.cost import Prompt

if TYPE_CHECKING:
    from kvgrid.engine.render.renderer import Renderer

_CHARACTERS_PER_TOKEN = 4
_TOKENS_PER_TURN = 256
"""These two give the router a rough length for a prompt that the gateway has not tokenised."""


class RenderedCall(NamedTuple):
    """A request that is ready to be routed."""

    call: Call
    """Its `tokenised` is set, unless tokenising is left to the replica."""
    prompt: Prompt


class ContextExceeded(Refusal):
    """In vLLM's words. It spares a replica from tokenising a long prompt again."""

    def __init__(self, error: PromptTooLong) -> None:
        super().__init__(HTTPStatus.BAD_REQUEST, str(error))
        self._parameter = error.parameter

    @property
    def details(self) -> ErrorDetails:
        return super().details | {"param": self._parameter}


class CallRenderer:
    """Renders one model's requests, for the geometry and the adapters that its replicas have published."""

    def __init__(self, renderer: "Renderer", replicas: ReplicaSet) -> None:
        self._renderer = renderer
        self._replicas = replicas
        self.reuses_tokens = renderer.reuses_tokens
        self.context_tokens = renderer.context_tokens
        self.cors_options = renderer.cors_options

    async def render(self, call: Call, body: Body, session_header: str | None) -> RenderedCall:
        session_name = session_header or body.session
        session = ascii((call.tenant, session_name)) if session_name else None
        if body.media_turns is not None:
            return RenderedCall(call, _media_prompt(call.tenant, body.media_turns, session))

        geometry = self._replicas.geometry or self._replicas.routing_geometry
        tokenised = await self._tokenise(call, body, geometry) if geometry else None
        if geometry is None or tokenised is None:
            return RenderedCall(call, Prompt(len(body.content) // _CHARACTERS_PER_TOKEN, session=session))
        return RenderedCall(call._replace(tokenised=tokenised), _routing_prompt(tokenised, geometry, session))

    async def _tokenise(self, call: Call, body: Body, geometry: Geometry) -> TokenisedPrompt | None:
        if body.fields is None:
            return None
        adapters = self._replicas.adapters
        adapter = None
        if body.model in adapters:
            adapter = adapters[body.model]
            if self._replicas.geometry is None:  # the keys serve routing alone, for which a name will do
                adapter = body.model
            if not adapter:  # this adapter bypasses the cache
                return None
        try:
            return await self._renderer.tokenise(call, body.fields, geometry, adapter)
        except PromptTooLong as error:
            if len(body.content) > MAX_BAD_BODY_BYTES:
                raise ContextExceeded(error) from None
            return None


def _routing_prompt(tokenised: TokenisedPrompt, geometry: Geometry, session: str | None) -> Prompt:
    """The router sees one key for each depth, which stands for the chunks of all full-attention groups.

    Of an engine that spans nodes it sees the first node's part. The other nodes restore theirs at the same time.
    """
    is_cached = geometry.chunk_bytes > 0
    return Prompt(
        tokens=tokenised.tokens,
        keys=geometry.groups.routing_keys(tokenised.keys),
        chunk_tokens=geometry.chunk_tokens,
        chunk_bytes=geometry.chunk_bytes * geometry.groups.full_attention_count // geometry.parts,
        block_hashes=tokenised.block_hashes,
        session=session,
        block_tokens=geometry.block_tokens,
        may_split=is_cached and geometry.groups.is_single and geometry.parts == 1 and tokenised.adapter is None,
    )


def _media_prompt(tenant: str, turns: list[bytes], session: str | None) -> Prompt:
    """The digests of the turns stand in for block hashes, so that a chat with media still finds its replica."""
    hashes = [hashlib.sha256(tenant.encode() + turn).digest() for turn in turns]
    return Prompt(len(hashes) * _TOKENS_PER_TURN, block_hashes=hashes, session=session)
