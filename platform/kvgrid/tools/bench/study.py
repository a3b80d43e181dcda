"""What to send and to whom: the options of `kvgrid bench`, which are also the keys of a preset."""

import re
from fractions import Fraction
from math import inf
from pathlib import Path
from typing import Annotated, Literal, NotRequired, Self, TypedDict, cast

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from kvgrid.config.engine_flags import check_flags, to_flags
from kvgrid.config.section import Commas, Key, Section, Size, as_list
from kvgrid.config.settings import SharedLocation
from kvgrid.config.yaml_file import read_yaml
from kvgrid.paced.catalogue import named_pace
from kvgrid.paced.settings import DEFAULT_DISK, DEFAULT_DRAM, DEFAULT_DRIVE_RATE, parse_drive_rate
from kvgrid.tools.traces.time_units import TimeUnit
from kvgrid_cache.shared.storage import S3_SCHEME
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

PRESETS = Path(__file__).parent / "presets"
WorkloadName = Literal["agents", "trace", "documents", "chat", "unique"]
ArmName = Literal[
    "hbm", "vllm-dram", "vllm-fs", "dram", "nvme", "shared", "pooled", "round-robin", "least-loaded", "prefix-affinity"
]
_MIN_SCALE = 1e-6
_MAX_SCALE = 16


def parse_scale(value: object) -> float:
    try:
        scale = float(Fraction(str(value).replace(" ", "")))
    except (ValueError, ArithmeticError):
        scale = 0.0
    if not _MIN_SCALE <= scale <= _MAX_SCALE:
        raise ValueError(f"{value!r} is not a scale from 0.000001 to 16; write it like 0.25 or 1/64")
    return scale


Scale = Annotated[float, BeforeValidator(parse_scale)]
DriveRate = Annotated[int, BeforeValidator(parse_drive_rate)]
_PACED_DEFAULTS = {"dram": DEFAULT_DRAM, "disk": DEFAULT_DISK, "drive_rate": DEFAULT_DRIVE_RATE}


class SavedStudy(TypedDict):
    """A study as the journal and the reports hold it.

    It has every option of the release that wrote it, but the API key. Only those that the reports read are named here.
    """

    workload: WorkloadName
    trace: str | None
    sessions: int
    windows: int
    replicas: int
    hbm_tokens: int | None
    pace: NotRequired[str | None]
    drive_rate: NotRequired[int | None]
    """Journals of kvgrid 0.1.0 lack this and `pace`."""


class Study(Section):
    """Holds and checks the options of `kvgrid bench`. The help texts in `command.py` explain each one."""

    workload: WorkloadName
    trace: str | None = None
    trace_block_tokens: PositiveInt | None = None
    trace_time_unit: TimeUnit | None = None
    seed: int = 0
    scale: Scale = 1.0
    context_tokens: int | None = Field(None, ge=16)
    sessions: PositiveInt = 32
    back_to_back: int | None = Field(None, ge=0)
    warm_turns: int = Field(0, ge=0)
    join_midway: bool = False
    questions: PositiveInt = 8
    prompt_tokens: PositiveInt | None = None
    output_tokens: PositiveInt | None = None

    concurrency: Annotated[list[PositiveInt], Commas] = Field([8], min_length=1)
    speed: Annotated[list[PositiveFloat], Commas] = Field([1.0], min_length=1)
    sweep: bool = False
    duration_s: PositiveFloat | None = None
    requests: PositiveInt | None = None
    stall_s: PositiveFloat = 300.0
    windows: int = Field(8, ge=1, le=1000)

    url: str | None = None
    api_key: Key | None = Field(None, exclude=True, repr=False)
    model: str | None = Field(None, min_length=1)
    api: Literal["completions", "chat"] = "completions"
    ignore_eos: bool = True
    gpus: int | None = Field(None, ge=0)

    arms: Annotated[list[ArmName], Commas] = Field([])
    pace: str | None = None
    drive_rate: DriveRate | None = None
    replicas: PositiveInt = 1
    nodes: int = Field(2, ge=2)
    hbm_tokens: int | None = Field(None, ge=16)
    dram: Size = 2 << 30
    disk: Size = 20 << 30
    cache_dirs: Annotated[list[str], BeforeValidator(as_list)] = Field(["~/.cache/kvgrid-bench"], min_length=1)
    shared_dir: SharedLocation | None = None
    chunk_tokens: int = Field(256, ge=16, multiple_of=16)
    engine_args: Annotated[list[str], BeforeValidator(to_flags)] = Field([])

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_flags(self.engine_args)
        if self.url and self.arms:
            raise ValueError("give either url, for a running server, or arms, to start servers")
        if len(set(self.arms)) < len(self.arms):
            raise ValueError("arms names a set-up twice")
        if self.shared_dir and "shared" not in self.arms:
            raise ValueError("shared_dir is for the shared arm, which arms does not name")
        if self.trace and self.workload not in ("agents", "trace"):
            raise ValueError(f"the {self.workload} workload reads no trace; agents and trace do")
        if self.trace_time_unit and not self.trace:
            raise ValueError("trace_time_unit is the unit of a trace's times, so it needs trace")
        if self.workload == "agents" and (self.back_to_back or 0) > min(self.concurrency):
            raise ValueError("back_to_back counts slots among the concurrency, and cannot exceed it")
        for key in ("warm_turns", "join_midway"):
            if getattr(self, key) and self.workload != "agents":
                raise ValueError(f"{key} is for the agents workload, not for {self.workload}")
        if max(self.loads) > self.greatest_load:
            raise ValueError("a session has one request in flight at most, so raise sessions to the concurrency")
        return self

    @model_validator(mode="after")
    def _check_pace(self) -> Self:
        if self.pace is None:
            if self.drive_rate is not None:
                raise ValueError("drive_rate sets the speed of a simulated drive, so it needs pace")
            return self
        if not self.arms:
            raise ValueError("pace is for arms; to measure a running server, start it with `kvgrid up --pace`")
        if self.shared_dir and self.shared_dir.startswith(S3_SCHEME):
            raise ValueError("with pace the shared tier's speed is simulated, so shared_dir must be a folder")
        if self.model is not None:
            raise ValueError("give either model or pace, which brings a model of its own")
        named_pace(self.pace)
        return self

    @property
    def greatest_load(self) -> float:
        """A session has at most one request in flight, so the number of sessions limits the concurrency."""
        if self.workload in ("agents", "chat"):
            return self.sessions + (self.back_to_back or 0)
        return inf

    @property
    def loads(self) -> list[float]:
        """The levels to run: speeds of the clock for a trace, and otherwise numbers of requests in flight."""
        return list(self.speed if self.workload == "trace" else self.concurrency)

    def without_secrets(self) -> SavedStudy:
        """People share reports, so this leaves out the API key, a Hugging Face token and a password in the URL."""
        settings = self.model_dump()
        if self.url:
            settings["url"] = re.sub(r"//[^/]*@", "//", self.url)
        # No argument holds a NUL. Joined by one, `--hf-token X` and `--hf-token=X` match the same pattern.
        flags = re.sub(r"(--hf[-_]token[=\0])[^\0]+", r"\1...", "\0".join(self.engine_args))
        settings["engine_args"] = flags.split("\0") if flags else []
        return cast(SavedStudy, settings)


def load_study(preset: str | None, options: JsonObject) -> Study:
    """Lays the options over a preset, which is a built-in name or a file."""
    preset_keys = _read_preset(preset) if preset else {}
    if "workload" not in preset_keys | options:
        raise SetupError("Name a workload (agents, trace, documents, chat or unique), or a --preset.")
    # A study measures either a running server or arms. The options' choice replaces the preset's.
    if "url" in options:
        for key in ("arms", "pace", "drive_rate", "shared_dir"):
            preset_keys.pop(key, None)
    if "arms" in options:
        preset_keys.pop("url", None)
    keys = preset_keys | options
    if "engine_args" in options:
        try:
            preset_flags = to_flags(preset_keys.get("engine_args"))
        except ValueError as error:
            raise SetupError(f"Invalid configuration: engine_args: {error}") from None
        if isinstance(preset_flags, list):
            keys["engine_args"] = preset_flags + options["engine_args"]
    defaults = _PACED_DEFAULTS if keys.get("pace") else {}
    return Study.parse(defaults | keys)


def _read_preset(name: str) -> JsonObject:
    built_in = {path.stem: path for path in sorted(PRESETS.glob("*.yaml"))}
    path = built_in.get(name, Path(name))
    if not path.exists():
        raise SetupError(f"{name} is neither a file nor one of the presets: {', '.join(built_in)}.")
    keys = read_yaml(path)
    if not isinstance(keys, dict):
        raise SetupError(f"{path} must hold a mapping, with keys such as `workload` and `scale`.")
    return keys
