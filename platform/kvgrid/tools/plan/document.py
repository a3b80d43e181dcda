"""The JSON document that `kvgrid plan --json` prints. It is a public format: members may be added, but none changed."""

from typing import NotRequired, TypedDict

from kvgrid_router.router import Policy

PLAN_FORMAT = 1


class CurvePoint(TypedDict):
    """The hit rate of an LRU cache of one capacity."""

    capacity_tokens: int
    hit_rate: float
    capacity_bytes: NotRequired[int]
    """Only with `--model`."""


class GuessSection(TypedDict):
    """Says why the model's KV size is a guess. `Guess` explains the members."""

    reason: str
    unknown_keys: list[str]


class ModelSection(TypedDict):
    """The size of the model's KV. `KvShape` explains the members."""

    bytes_per_token: int
    attention: str
    kv_dtype: str
    hidden_size: int
    full_bytes_per_token: int
    window_bytes_per_token: int
    window_tokens: int | None
    state_bytes: int
    bypassed: bool
    bypass: str | None
    notes: list[str]
    guess: GuessSection | None


class PrefillPoint(TypedDict):
    """The measured time to first token of a new prompt of one length."""

    tokens: int
    seconds: float


class DriveSpeed(TypedDict):
    """A drive's measured speed, with reads and writes of whole chunks at the same time."""

    chunk_bytes: int
    reads: int
    p50_read_s: float
    p99_read_s: float
    read_bytes_per_s: float
    write_bytes_per_s: float
    direct_io: bool


class Advice(TypedDict):
    """Says whether to offload, and how large the tiers of all nodes together should be."""

    offloading_pays: bool
    verdict: str
    hbm_hit_rate: float
    hit_rate: float
    dram_bytes: int
    disk_bytes: int
    disk_read_bytes_per_s: float | None
    written_bytes_per_day: float | None
    drive_writes_per_day: float | None
    """This and the two before it are None unless a drive is advised and the traffic has times."""
    warnings: list[str]


class TtftPercentiles(TypedDict):
    """Simulated times to first token, in seconds."""

    p50: float
    p95: float
    p99: float


class SimulationResult(TypedDict):
    """The figures that one simulation gave."""

    hit_rate: float
    hit_rate_by_tier: dict[str, float]
    """It has a member for each `Tier`. The shared tier counts as `remote`."""
    split_rate: float
    """The part of `hit_rate` that split restores compute anyway."""
    ttft_s: TtftPercentiles
    prefill_load: float | None
    """The replicas' prefill time over the time that they had for it. None if all requests arrived at time 0."""
    written_bytes: int


class SimulatedRun(SimulationResult):
    """One simulated cluster, with its figures. `Cluster` explains the settings."""

    routing: Policy
    nodes: int
    replicas_per_node: int
    chunk_tokens: int
    chunk_bytes: int
    hbm_tokens: int
    dram_bytes: int
    disk_bytes: int
    disk_bytes_per_s: float
    network_bytes_per_s: float
    shared_bytes: int
    shared_bytes_per_s: float
    load_bytes_per_s: float
    prefill_tokens_per_s: float


class Plan(TypedDict):
    """The whole document. All of its optional members need `--model`."""

    format: int
    requests: int
    prompt_tokens: int
    output_tokens: int
    longest_prompt_tokens: int
    requests_per_s: float | None
    block_tokens: int
    working_set_tokens: int
    ideal_hit_rate: float
    curve: list[CurvePoint]
    model: NotRequired[ModelSection]
    working_set_bytes: NotRequired[int]
    prefill: NotRequired[list[PrefillPoint]]
    """Only with `--url`."""
    drive: NotRequired[DriveSpeed]
    """Only with `--cache-dir`."""
    crossover_tokens: NotRequired[int | None]
    """The length from which restoring beats recomputing, or None if it never does. It needs both speeds."""
    advice: NotRequired[Advice]
    simulated: NotRequired[list[SimulatedRun]]
    """Only with `--nodes`."""
