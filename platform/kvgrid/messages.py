"""What gateway and replica send each other. Nothing here imports vLLM."""

import hashlib
import secrets
from typing import NamedTuple

from kvgrid.config import ModelSettings, Restore
from kvgrid_cache.groups import Groups
from kvgrid_cache.protocol import Stage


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

    settings_digest: str
    """During a rolling update the replica may run another tokenizer, and must then ignore all this."""
    patch: bytes
    """JSON members that make vLLM take the token ids in place of the text."""
    namespace: bytes
    prompts: int
    tokens: int
    keys: list[bytes]
    """This and `tokens` are of the first prompt."""
    adapter: str | None


class Call(NamedTuple):
    id: str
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


class Accepted(NamedTuple):
    """A reply's first part. Then come Prefilled (at most once), Head, and the body's bytes."""

    replica: str


class Prefilled(NamedTuple):
    """An answer that is not streamed has its first token."""


class Head(NamedTuple):
    status: int
    headers: list[tuple[bytes, bytes]]


Part = Accepted | Prefilled | Head | bytes


def settings_digest(settings: ModelSettings) -> str:
    return hashlib.sha256(repr((settings.model, settings.engine_args)).encode()).hexdigest()
