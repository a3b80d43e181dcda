"""What the scenarios hand to the tests. Importing this module does not import vLLM."""

from pathlib import Path
from typing import NamedTuple

from kvgrid.engine.without_gpu.report import KvReport


class Page(NamedTuple):
    """One layer's part of one block, on one worker."""

    worker: int
    group: int
    layer: str
    block: int
    """The block's index in the request's block table."""


class Outcome(NamedTuple):
    """What became of one request."""

    prompt_tokens: int
    hit_tokens: int
    loads: int
    """How often the connector loaded for it. The rest of a hit lay in the engine's own cache."""
    tiers: list[str]
    """Where the shard had the prompt's chunks."""
    pages: int
    """How many pages were compared."""
    wrong: list[Page]


class RoundTrip(NamedTuple):
    """One model's run of `scenarios.round_trip`."""

    folder: Path
    """It holds the model's config.json."""
    flags: list[str]
    report: KvReport
    stored_tokens: int
    """The tokens in the first prompt's whole chunks."""
    stored_bytes: list[dict[str, int]]
    """For each depth of that prompt, what lay on disk of `full` attention and of the `other` groups."""
    left_out: Page
    """The controls leave out this page, its worker, and its group."""
    outcomes: dict[str, Outcome]
