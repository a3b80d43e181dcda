"""What a replica reports about itself. These members appear under the same names in the answer of /cache/status.

Importing this module imports neither Ray nor vLLM.
"""

from typing import NotRequired, TypedDict

from kvgrid.engine.connector.control import EngineStatus

HISTORY_STEP_S = 10
HISTORY_STEPS = 90
COMPUTED = "computed"
"""In a step of the history, this name stands beside the tiers, for the tokens that missed."""

TokenHistory = dict[int, dict[str, int]]
"""Prompt tokens by tier or `COMPUTED`, under the start of each step in seconds since 1970."""


class TokenTotals(TypedDict):
    """What prompts have hit and missed."""

    cached: dict[str, int]
    """Prompt tokens by tier."""
    missed: dict[str, int]
    """Prompt tokens by reason."""
    prefill_saved_s: float


class ReplicaTotals(TokenTotals):
    """What one replica has counted since it started."""

    waited_for_shard_s: float
    history: NotRequired[TokenHistory]
    """Empty, since the gateways keep the history. One of an older release reads it, and /cache/status leaves it out."""


class ReplicaStatus(ReplicaTotals):
    """The status of any replica."""

    id: str
    node: str
    nodes: list[str]
    """All nodes of its engine. The first is `node`."""
    ranks: int
    """The data-parallel ranks that gateways choose among. The counts below are sums over them."""
    address: str
    model: str
    pid: int
    on_gpu: bool
    hbm_bytes: int | None
    """The size of the engine's own KV cache. None if the engine bypasses kvgrid's tiers."""
    problems: list[str]
    bypass: str | None
    """Why the engine bypasses kvgrid's tiers."""
    requests_served: int
    requests_running: int
    prefill_tokens_per_s: float | None
    """None until a prefill has been measured."""


class CachingReplicaStatus(ReplicaStatus, EngineStatus):
    """The status of a replica whose `bypass` is None."""

    namespace: str
    chunk_tokens: int
    chunk_bytes: int
    hbm_chunks: int
