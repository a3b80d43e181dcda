"""What a gateway and a replica send each other. Nothing here imports vLLM.

The relay sends these tuples as MessagePack arrays, and Ray pickles them by their module and name. In a rolling update
two releases read each other's, so the order and the number of their fields must stay as they are.
"""

import hashlib
import secrets
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from kvgrid.config.engine_flags import without_token
from kvgrid.config.settings import ModelSettings, Restore
from kvgrid_cache.types.groups import Groups
from kvgrid_cache.types.keys import part_key
from kvgrid_cache.types.protocol import Stage

TOKEN_IDS_KEY = "kvgrid.token_ids"
"""The key under which an ASGI scope holds `TokenisedPrompt.token_ids`."""
RANK_HEADER = b"x-data-parallel-rank"
"""vLLM's header for a request that one data-parallel rank must serve."""
SHARE_HEADER = b"x-kvgrid-share"
"""It carries a `Share`. Only a gateway sets it."""
_RANK_SEPARATOR = "."
_STAGE_ID_BITS = 62


class Geometry(NamedTuple):
    """The shape of a running engine's chunks. Each replica publishes it, since vLLM settles it only at start-up."""

    namespace: bytes
    block_tokens: int
    chunk_tokens: int
    chunk_bytes: int
    groups: Groups = Groups()
    lookahead_tokens: int = 0
    """How many of the tokens after a block its hash covers. The KV of an MTP or EAGLE drafter depends on them."""
    parts: int = 1
    """Under how many keys a chunk is stored. An engine that spans nodes may store a part for each node."""
    identity: tuple[tuple[str, str], ...] = ()
    """A name and a short digest for each file and setting that the namespace covers. It serves messages alone."""

    def keys_by_part(self, keys: Sequence[bytes]) -> list[list[bytes]]:
        """For each part, the keys under which shards hold it."""
        return [[part_key(key, part) for key in keys] for part in range(self.parts)]

    def stored_keys(self, keys: Sequence[bytes]) -> list[bytes]:
        """The keys of all parts, with each chunk's together."""
        return [part_key(key, part) for key in keys for part in range(self.parts)]

    def keyed_depths(self, tokens: int) -> int:
        """How many depths of a prompt of so many tokens have keys."""
        return max(0, tokens - self.lookahead_tokens) // self.chunk_tokens

    def restorable_depths(self, tokens: int) -> int:
        """The greatest depth that a prompt of so many tokens can restore."""
        return min(self.keyed_depths(tokens), self.groups.restorable(tokens, self.chunk_tokens))

    def stage_request(self, keys: list[bytes], tokens: int, first: int = 0, deadline_s: float = 0.0) -> Stage:
        """Builds the request that asks a shard to stage a prompt of `tokens` tokens, from depth `first` on."""
        return Stage(
            secrets.randbits(_STAGE_ID_BITS),
            keys,
            first,
            self.chunk_bytes,
            self.chunk_tokens,
            deadline_s,
            groups=self.groups,
            limit=self.restorable_depths(tokens),
            pipelined=True,
        )


class TokenisedPrompt(NamedTuple):
    """A request's prompt as the gateway's renderer has tokenised it, so that the replica need not do so again.

    A completion may have several prompts. `tokens`, `keys` and `block_hashes` then describe the first.
    """

    token_ids: list[bytes]
    """Each prompt's ids, as the bytes of an `array("I")`. Empty if vLLM needs the prompt's text."""
    short_body: bytes | None
    """The request's body without the prompt that `token_ids` replace. None if vLLM needs the whole body."""
    namespace: bytes
    """The namespace that `keys` were derived for. A replica with another one ignores them."""
    prompts: int
    """How many prompts the request has."""
    tokens: int
    keys: list[bytes]
    adapter: str | None
    """The content digest of the LoRA adapter that the request names."""
    block_hashes: Sequence[bytes] = ()
    """vLLM's hash of each block. Only the gateway needs them, so the relay leaves this last field out."""


class Call(NamedTuple):
    """One HTTP request, on its way to a replica."""

    method: str
    path: str
    headers: list[tuple[bytes, bytes]]
    body: bytes
    tenant: str
    """The tenant whose cache the request uses."""
    tokenised: TokenisedPrompt | None = None
    """None if the replica must tokenise the prompt itself."""
    beam_search: bool = False
    restore: Restore | None = None
    """Overrides the setting `cache.restore` for this request."""
    stores: bool = True
    """False if nothing of this request may be stored."""


class Share(NamedTuple):
    """Whose request this is, as an engine needs to know it to treat tenants fairly."""

    tenant: str
    """Its own name, even if it uses another tenant's cache."""
    priority: int = 0
    """A higher one goes first."""
    low_latency: bool = True
    """Whether another tenant's flood must run in short steps while this tenant is active."""


class Head(NamedTuple):
    """The status and headers of an answer."""

    status: int
    headers: list[tuple[bytes, bytes]]


def rank_name(replica: str, rank: int | None) -> str:
    """What the router and the index call one data-parallel rank. A replica with only one keeps its own id."""
    return replica if rank is None else f"{replica}{_RANK_SEPARATOR}{rank}"


def split_rank_name(name: str) -> tuple[str, int | None]:
    """The inverse of `rank_name`."""
    replica, _, rank = name.partition(_RANK_SEPARATOR)
    return replica, int(rank) if rank else None


def asked_rank(call: Call, ranks: int) -> int | None:
    """The rank that a call's header names, if it has one. Raises ValueError if there is no such rank."""
    value = dict(call.headers).get(RANK_HEADER)
    if value is None:
        return None
    if value not in {b"%d" % rank for rank in range(ranks)}:
        raise ValueError(f"{RANK_HEADER.decode()} must be a number from 0 to {ranks - 1}.")
    return int(value)


def to_rank(call: Call, rank: int) -> Call:
    others = [header for header in call.headers if header[0] != RANK_HEADER]
    return call._replace(headers=[*others, (RANK_HEADER, b"%d" % rank)])


def with_share(call: Call, share: Share) -> Call:
    """It goes in a header, since a replica of an earlier release would refuse another field of `Call`."""
    others = [header for header in call.headers if header[0] != SHARE_HEADER]
    return call._replace(headers=[*others, (SHARE_HEADER, msgspec.json.encode(share))])


def share_of(call: Call) -> Share:
    """The gateway's own calls have no share, nor have those of an earlier release."""
    try:
        return msgspec.json.decode(dict(call.headers).get(SHARE_HEADER, b""), type=Share)
    except msgspec.DecodeError:
        return Share(call.tenant)


def settings_digest(settings: ModelSettings) -> str:
    """A gateway and a replica with the same digest tokenise alike."""
    identity = repr((settings.model, without_token(settings.engine_args)))
    if settings.restart:  # the files at the model's path may have changed
        identity += f" restart {settings.restart}"
    return hashlib.sha256(identity.encode()).hexdigest()
