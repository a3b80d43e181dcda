"""`journal.jsonl`: everything a benchmark saw, written as it happens. Reports are made from this alone."""

import asyncio
from collections.abc import Iterator
from math import inf
from pathlib import Path
from typing import NamedTuple, cast

import aiofiles
import msgspec

from kvgrid.paced.steps import StepCounts
from kvgrid.tools.bench.hardware import Hardware
from kvgrid.tools.bench.study import SavedStudy
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

RESULT_FORMAT = 1
JOURNAL_FILE = "journal.jsonl"


class Header(msgspec.Struct, tag="header"):
    """The journal's first line, which says what was run, when and where."""

    format: int
    kvgrid: str
    """The version that wrote the journal."""
    started: str
    study: SavedStudy
    hardware: Hardware


class _UncheckedHeader(msgspec.Struct, tag="header"):
    """Decodes a header with `study` and `hardware` exactly as they were written.

    Decoding them as TypedDicts would drop the members that those do not name, and the reports show every member. It
    would also call a header of a later format damaged.
    """

    format: int
    kvgrid: str
    started: str
    study: JsonObject
    hardware: JsonObject

    def to_header(self) -> Header:
        return Header(
            format=self.format,
            kvgrid=self.kvgrid,
            started=self.started,
            study=cast(SavedStudy, self.study),
            hardware=cast(Hardware, self.hardware),
        )


class RunStart(msgspec.Struct, tag="run"):
    """Begins a run, which is one arm at one load. The times in the run's entries count from its start."""

    arm: str
    load: float
    model: str
    gpus: int
    duration_s: float | None = None
    """The time at which the run stops sending, unless it has no requests left before that."""
    simulated: bool = False


class Sample(msgspec.Struct, tag="request", omit_defaults=True):
    """The measurements of one request."""

    lane: str
    sent_s: float
    total_s: float
    prompt_tokens: int
    ceiling_tokens: int
    """The tokens of this prompt that a cache without limit would have hit."""
    ttft_s: float | None = None
    output_tokens: int = 0
    cached: dict[str, int] | None = None
    """Cached prompt tokens by tier. None if the server does not say."""
    replica: str | None = None
    shortfall: str | None = None
    error: str | None = None
    stalled: bool = False

    @property
    def ended_s(self) -> float:
        return self.sent_s + self.total_s

    @property
    def cached_tokens(self) -> int:
        return sum(self.cached.values()) if self.cached else 0

    def succeeded_within(self, duration_s: float | None) -> bool:
        """Whether it counts toward the throughput of a run of this duration."""
        return self.error is None and self.ended_s <= (duration_s or inf)


class Energy(msgspec.Struct, tag="energy"):
    """One reading of the GPUs' energy counters."""

    at_s: float
    joules: float
    """The GPUs' running total."""


class RunEnd(msgspec.Struct, tag="end"):
    """Ends a run that was not cut short."""

    distinct_tokens: int
    """Of all the prompts, the warm-up's included."""
    left_out: int
    """The number of the trace's requests that do not fit the context."""
    failed_warm_ups: int = 0
    paced_steps: StepCounts | None = None
    """Of a paced arm's engines, without the warm-up."""


class ArmFailure(msgspec.Struct, tag="failure"):
    """Says why an arm did not start, or did not finish."""

    arm: str
    reason: str


Entry = RunStart | Sample | Energy | RunEnd | ArmFailure
"""A line after the header."""


class Run(NamedTuple):
    """The entries of one run."""

    start: RunStart
    samples: list[Sample]
    energy: list[Energy]
    end: RunEnd | None = None
    """None if it was cut short."""


class JournalContents(NamedTuple):
    """A journal that has been read back."""

    header: Header
    runs: list[Run]
    failures: list[ArmFailure]


class Journal:
    """Writes a new journal. `add` only buffers an entry, so that no request waits for the disk. `save` writes."""

    def __init__(self, directory: Path, header: Header) -> None:
        self._path = directory / JOURNAL_FILE
        self._unsaved = bytearray()
        self._saving = asyncio.Lock()
        try:
            directory.mkdir(parents=True, exist_ok=True)
            with self._path.open("xb") as file:
                file.write(msgspec.json.encode(header) + b"\n")
        except OSError as error:
            reason = "it already holds results" if self._path.exists() else error.strerror
            raise SetupError(f"Cannot write results to {directory}: {reason}. Choose another --out.") from None

    def add(self, entry: Entry) -> None:
        self._unsaved += msgspec.json.encode(entry) + b"\n"

    async def save(self) -> None:
        try:
            async with self._saving, aiofiles.open(self._path, "ab") as file:
                lines = self._unsaved
                self._unsaved = bytearray()
                await file.write(lines)
        except OSError as error:
            raise SetupError(f"Cannot write to {self._path}: {error.strerror}.") from None


def read_journal(directory: Path) -> JournalContents:
    path = directory / JOURNAL_FILE
    entries = _read_entries(path)
    header = next(entries, None)
    if not isinstance(header, _UncheckedHeader):
        raise SetupError(f"{path} is not a journal of kvgrid bench.")
    if header.format != RESULT_FORMAT:
        raise SetupError(f"{path} has format {header.format}, and this kvgrid reads {RESULT_FORMAT}. Upgrade it.")
    _check_study(header.study, path)
    runs: list[Run] = []
    failures = []
    for entry in entries:
        if isinstance(entry, RunStart):
            runs.append(Run(entry, samples=[], energy=[]))
        elif isinstance(entry, ArmFailure):
            failures.append(entry)
        elif not runs or isinstance(entry, _UncheckedHeader):
            raise SetupError(f"{path} is damaged: its entries are out of order.")
        elif isinstance(entry, Sample):
            runs[-1].samples.append(entry)
        elif isinstance(entry, Energy):
            runs[-1].energy.append(entry)
        else:
            runs[-1] = runs[-1]._replace(end=entry)
    return JournalContents(header.to_header(), runs, failures)


def _check_study(study: JsonObject, path: Path) -> None:
    """Raises SetupError unless the reports can use each setting that they read."""
    try:
        windows = msgspec.convert(study, SavedStudy)["windows"]
    except msgspec.ValidationError as error:
        raise SetupError(f"{path}, line 1 is damaged: its `study` is not valid: {error}.") from None
    if windows < 1:
        raise SetupError(f"{path}, line 1 is damaged: its `study` has {windows} windows.")


def _read_entries(path: Path) -> Iterator[_UncheckedHeader | Entry]:
    decoder = msgspec.json.Decoder(_UncheckedHeader | Entry)
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                try:
                    yield decoder.decode(line)
                except msgspec.DecodeError as error:
                    if line.endswith(b"\n"):  # a killed run may leave half a line
                        raise SetupError(f"{path}, line {number} is damaged: {error}.") from None
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
