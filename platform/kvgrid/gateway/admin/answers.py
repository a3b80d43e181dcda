"""The JSON that the /cache routes answer with, as docs/api.md describes it.

The `kvgrid` command reads these too, so this module imports neither Ray nor vLLM nor FastAPI.
"""

from typing import Literal, NotRequired, TypedDict, final

from kvgrid.cluster.overview import Overview
from kvgrid.replica.status import ReplicaStatus, TokenTotals
from kvgrid_cache.types.status import ShardStatus, SpreadCounts


@final
class UnreachableReplica(TypedDict):
    """A replica that did not answer."""

    id: str
    node: str
    model: str
    problems: list[str]


@final
class UnreachableShard(TypedDict):
    """A shard that did not answer. Only the shard itself knows its id."""

    id: None
    node: str
    problems: list[str]


Unreachable = UnreachableReplica | UnreachableShard


# GET /cache/usage


class UsageCounts(TypedDict):
    """The sum of some requests' usage."""

    requests: int
    prompt_tokens: int
    """The cached ones included."""
    cached_tokens: int
    output_tokens: int
    cached: dict[str, int]
    """`cached_tokens` by tier."""


class TenantTotals(UsageCounts):
    """What one tenant has used of all models together, and of each."""

    models: dict[str, UsageCounts]


class UsageAnswer(TypedDict):
    """The answer of /cache/usage."""

    since: float
    """When the counts began, in seconds since 1970."""
    tenants: dict[str, TenantTotals]


# GET /cache/status

ReplicaEntry = ReplicaStatus | UnreachableReplica
ShardEntry = ShardStatus | UnreachableShard
"""It lacks the shard's `pins` and its tiers' `by_tenant`, which the answer adds up under `pins` and `tenants`."""
HistoryStep = dict[str, int]
"""`at`, the step's start in seconds since 1970, and its prompt tokens under each tier's name and under `computed`."""
Proxy = Literal["haproxy", "python"]


class IndexStatus(TypedDict):
    """The index, as the answering gateway's mirror shows it."""

    kind: Literal["redis", "embedded"]
    chunks: int
    lag_s: float
    problems: list[str]


class TenantUsage(TypedDict):
    """What one tenant holds, over all nodes."""

    dram_bytes: int
    disk_bytes: int


class UsageStatus(UsageAnswer, TokenTotals):
    """The usage of each tenant that has any, and the hits and misses of all together."""


class StatusAnswer(Overview):
    """The answer of /cache/status."""

    degraded: list[str]
    """Every problem, in words. Empty when all is well."""
    warnings: list[str]
    """What works, but is slower or hits less than the operator will expect."""
    replicas: list[ReplicaEntry]
    shards: list[ShardEntry]
    index: IndexStatus
    proxy: Proxy | None
    """None if Serve's controller did not answer."""
    reuses_tokens: dict[str, bool]
    """For each model, whether the gateway reuses the tokens of earlier turns."""
    totals: TokenTotals
    """Of the replicas that are running, since each started."""
    usage: UsageStatus
    history: list[HistoryStep]
    tenants: dict[str, TenantUsage]
    pins: dict[str, float]
    """When each pin ends, in seconds since 1970."""


# POST /cache/explain


class Holder(TypedDict):
    """One place where a chunk lies. It names a `replica` for `hbm`, and a `node` for `dram` and `disk`.

    The shared tier is `remote`, and names neither.
    """

    tier: str
    replica: NotRequired[str]
    node: NotRequired[str]


class Stretch(TypedDict):
    """The tokens from `start` up to `end`, whose chunks all lie in the same places."""

    start: int
    end: int
    held_by: list[Holder]


class RouteCandidate(TypedDict):
    """The router's prediction for one replica."""

    replica: str
    node: str
    hbm_tokens: int
    queue_s: float
    restore_s: float
    prefill_s: float


class Route(TypedDict):
    """Where the router would send a request."""

    replica: str | None
    """None if Serve would choose."""
    reason: str
    why: str
    """The reason in words."""
    candidates: list[RouteCandidate]


class ExplainAnswer(TypedDict):
    """The answer of /cache/explain."""

    model: str
    tenant: str
    prompt_tokens: int
    chunk_tokens: int
    restorable_tokens: int
    evicted_tokens: int
    prefix: list[Stretch]
    route: Route
    unreachable: list[Unreachable]


# The other POST routes


class WarmAnswer(TypedDict):
    """The answer of /cache/warm: `prompt_tokens`, and the `kvgrid` member of the request that it made."""

    prompt_tokens: int
    tenant: str
    replica: str
    node: str
    rank: NotRequired[int]
    cached: dict[str, int]
    missed: dict[str, int]
    bypass: NotRequired[str]
    shortfall: NotRequired[str]


class PinAnswer(TypedDict):
    """The answer of /cache/pin."""

    pin: str
    """The pin's name."""
    tenant: str
    model: str
    tokens: int
    bytes: int
    until: float
    """In seconds since 1970."""
    unreachable: list[Unreachable]


class UnpinAnswer(TypedDict):
    """The answer of /cache/unpin."""

    pin: str
    unreachable: list[Unreachable]


class EvictAnswer(TypedDict):
    """The answer of /cache/evict. It has `chunks` and `tenant` for a prompt, and else `tenant` or `model`."""

    chunks: NotRequired[int]
    tenant: NotRequired[str]
    model: NotRequired[str]
    unreachable: list[Unreachable]


class FlushAnswer(TypedDict):
    """The answer of /cache/flush."""

    dropped: int
    """The stores that were given up since the replicas and shards started."""
    indexed: bool
    """Whether the index shows all the other stores."""
    unreachable: list[Unreachable]


class ClearAnswer(TypedDict):
    """The answer of /cache/clear."""

    cleared: list[str]
    """The names of the tiers."""
    unreachable: list[Unreachable]


class DrainAnswer(SpreadCounts):
    """The answer of /cache/drain."""

    node: str
    draining: bool
