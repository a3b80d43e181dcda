"""`journal.jsonl`: everything a benchmark saw, written as it happens. Reports are made from this alone."""

import asyncio
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import aiofiles
import msgspec

from kvgrid.paced.steps import StepCounts
from kvgrid_cache.types.errors import SetupError

RESULT_FORMAT = 1
JOURNAL_FILE = "journal.jsonl"


class Header(msgspec.Struct, tag="header"):
    format: int
    kvgrid: str
    started: str
    study: dict[str, Any]
    hardware: dict[str, Any]


class RunStart(msgspec.Struct, tag="run"):
    """One arm at one load. The entries up to the next are its own, and their times count from its start."""

    arm: str
    load: float
    model: str
    gpus: int
    duration_s: float | None = None
    """When it stops sending, if its requests last that long."""
    simulated: bool = False


class Sample(msgspec.Struct, tag="request", omit_defaults=True):
    lane: str
    sent_s: float
    total_s: float
    prompt_tokens: int
    ceiling_tokens: int
    """What a cache without limit would have had of this prompt."""
    ttft_s: float | None = None
    output_tokens: int = 0
    cached: dict[str, int] | None = None
    """By tier. None if the server does not say."""
    replica: str | None = None
    shortfall: str | None = None
    error: str | None = None
    stalled: bool = False

    @property
    def ended_s(self) -> float:
        return self.sent_s + self.total_s


class Energy(msgspec.Struct, tag="energy"):
    at_s: float
    joules: float
    """The GPUs' running total."""


class RunEnd(msgspec.Struct, tag="end"):
    distinct_tokens: int
    """Of all the prompts, the warm-up's included."""
    left_out: int
    failed_warm_ups: int = 0
    paced_steps: StepCounts | None = None
    """Of a paced arm's engines, without the warm-up."""


class ArmFailure(msgspec.Struct, tag="failure"):
    arm: str
    reason: str


Entry = Header | RunStart | Sample | Energy | RunEnd | ArmFailure


class Run(NamedTuple):
    start: RunStart
    samples: list[Sample]
    energy: list[Energy]
    end: RunEnd | None = None
    """None if it was cut short."""


class Journal:
    def __init__(self, directory: Path, header: Header) -> None:
        self._path, self._unsaved = directory / JOURNAL_FILE, bytearray()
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
                lines, self._unsaved = self._unsaved, bytearray()
                await file.write(lines)
        except OSError as error:
            raise SetupError(f"Cannot write to {self._path}: {error.strerror}.") from None


def read_journal(directory: Path) -> tuple[Header, list[Run], list[ArmFailure]]:
    path = directory / JOURNAL_FILE
    entries = _entries(path)
    if not isinstance(header := next(entries, None), Header):
        raise SetupError(f"{path} is not a journal of kvgrid bench.")
    if header.format != RESULT_FORMAT:
        raise SetupError(f"{path} has format {header.format}, and this kvgrid reads {RESULT_FORMAT}. Upgrade it.")
    runs: list[Run] = []
    failures = []
    for entry in entries:
        if isinstance(entry, RunStart):
            runs.append(Run(entry, [], []))
        elif isinstance(entry, ArmFailure):
            failures.append(entry)
        elif not runs or isinstance(entry, Header):
            raise SetupError(f"{path} is damaged: its entries are out of order.")
        elif isinstance(entry, Sample):
            runs[-1].samples.append(entry)
        elif isinstance(entry, Energy):
            runs[-1].energy.append(entry)
        else:
            runs[-1] = runs[-1]._replace(end=entry)
    return header, runs, failures


def _entries(path: Path) -> Iterator[Entry]:
    decoder = msgspec.json.Decoder(Entry)
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    yield decoder.decode(line)
                except msgspec.DecodeError as error:
                    if line.endswith(b"\n"):  # a killed run may leave half a line
                        raise SetupError(f"{path}, line {number} is damaged: {error}.") from None
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
