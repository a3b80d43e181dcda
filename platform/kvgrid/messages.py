"""What gateway and replica send each other. Nothing here imports vLLM."""

import hashlib
import secrets
from typing import NamedTuple

from kvgrid.config.settings import ModelSettings, Restore
from kvgrid_cache.types.groups import Groups
from kvgrid_cache.types.protocol import Stage

TOKEN_IDS_KEY = "kvgrid.token_ids"
"""Where an ASGI scope holds `Rendered.token_ids`."""


class Geometry(NamedTuple):
    """What a running engine's chunks look like. Replicas publish it, since vLLM settles it only at start-up."""

    namespace: bytes
    block_tokens: int
    chunk_tokens: int
    chunk_bytes: int
    groups: Groups = Groups()

    def stage(self, keys: list[bytes], tokens: int, first: int = 0, deadline_s: float = 0.0) -> Stage:
        """The request to a shard for a prompt of so many tokens."""
        limit = self.groups.restorable(tokens, self.chunk_tokens)
        shape = self.chunk_bytes, self.chunk_tokens
        return Stage(secrets.randbits(62), keys, first, *shape, deadline_s, groups=self.groups, limit=limit)


class Rendered(NamedTuple):
    """The gateway's work on a request, which the replica need not repeat."""

    token_ids: list[bytes]
    """Each prompt's ids as an `array("I")`. Empty if vLLM needs the prompt's text."""
    short_body: bytes | None
    """The body without the prompt that `token_ids` replace, if vLLM can do without it."""
    namespace: bytes
    prompts: int
    tokens: int
    keys: list[bytes]
    """This and `tokens` are of the first prompt."""
    adapter: str | None


class Call(NamedTuple):
    """One HTTP request, on its way to a replica."""

    method: str
    path: str
    headers: list[tuple[bytes, bytes]]
    body: bytes
    tenant: str
    """Whose cache to use."""
    rendered: Rendered | None = None
    beam_search: bool = False
    restore: Restore | None = None
    """In place of the configured way."""
    stores: bool = True


class Head(NamedTuple):
    """The status and headers of an answer."""

    status: int
    headers: list[tuple[bytes, bytes]]


def settings_digest(settings: ModelSettings) -> str:
    return hashlib.sha256(repr((settings.model, settings.engine_args)).encode()).hexdigest()
