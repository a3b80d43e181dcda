"""The options of `kvgrid plan`."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from kvgrid.config.section import Commas, Key, Section, Size
from kvgrid.tools.traces.time_units import TimeUnit
from kvgrid_router.router import Policy

Rate = Annotated[Size, Field(gt=0)]
NodeCount = Annotated[int, Field(ge=1, le=256)]

_SIMULATION_OPTIONS = {"dram", "disk", "network_rate", "shared", "shared_rate", "routing"}
_ADVICE_OPTIONS = {"hbm_tokens", "disk_rate", "prefill_tokens_per_s"}
_OWN_OPTION_BY_FLAG = {
    "--tensor-parallel-size": "--tensor-parallel",
    "--tensor-parallel": "--tensor-parallel",
    "-tp": "--tensor-parallel",
    "--chunk-tokens": "--chunk-tokens",
}
"""The planner itself needs these values, and would not see them among vLLM's flags."""


class PlanOptions(Section):
    """Holds and checks the options of `kvgrid plan`. The help texts in `command.py` explain each one."""

    trace: str | None = None
    preset: str | None = None
    trace_block_tokens: PositiveInt | None = None
    trace_time_unit: TimeUnit | None = None
    chunk_tokens: PositiveInt | None = None
    sessions: PositiveInt | None = None
    requests: PositiveInt | None = None
    requests_per_s: PositiveFloat | None = None
    capacity_tokens: Annotated[list[NonNegativeInt], Commas] | None = None

    model: str | None = Field(None, min_length=1)
    kv_dtype: Literal["auto", "float32", "float16", "bfloat16", "fp8"] = "auto"
    tensor_parallel: PositiveInt = 1
    guess: bool = False
    engine_args: list[str] = Field([])
    """The flags after `--`."""
    hbm_tokens: NonNegativeInt = 0
    replicas: PositiveInt = 1

    measure: bool = False
    cache_dir: str | None = None
    url: str | None = None
    api_key: Key | None = Field(None, repr=False)
    disk_rate: Rate | None = None
    prefill_tokens_per_s: PositiveFloat | None = None

    nodes: Annotated[list[NodeCount], Commas] = Field([])
    dram: Size | None = None
    disk: Size | None = None
    network_rate: Rate = 10**10
    shared: Size = 0
    shared_rate: Rate = 2 * 10**9
    routing: Annotated[list[Policy], Commas] = Field(["cache_aware"])

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.trace or self.preset):
            raise ValueError("name a --trace, or a --preset of kvgrid bench")
        if self.measure != bool(self.cache_dir or self.url):
            raise ValueError("--measure goes with --cache-dir for the drive, --url for prefill, or both")
        if (self.measure or self.nodes) and not self.model:
            raise ValueError("--measure and --nodes need --model, for the size of a chunk")
        if self.nodes and not self.hbm_tokens:
            raise ValueError("--nodes needs --hbm-tokens, which vLLM logs at start as its KV cache size")
        if not self.nodes:
            self._refuse_any_of(_SIMULATION_OPTIONS, "is for the simulation, and needs --nodes")
        if not self.shared:
            self._refuse_any_of({"shared_rate"}, "is for the shared tier, and needs --shared")
        if not self.model:
            self._refuse_any_of(_ADVICE_OPTIONS, "is for the advice, and needs --model")
            self._refuse_any_of({"guess"}, "is for the size of the model's KV, and needs --model")
        return self

    @model_validator(mode="after")
    def _check_engine_args(self) -> Self:
        if self.engine_args and (self.guess or not self.model):
            raise ValueError("the flags after -- go to vLLM, so they need --model, and cannot go with --guess")
        for flag in self.engine_args:
            name = flag.replace("_", "-").partition("=")[0]
            if name.startswith("--trust-rem"):  # vLLM accepts the start of a name
                raise ValueError("kvgrid plan never runs a model's own code, so leave out --trust-remote-code")
            if name in _OWN_OPTION_BY_FLAG:
                raise ValueError(f"give {_OWN_OPTION_BY_FLAG[name]} before the --, and not {name} after it")
        return self

    def _refuse_any_of(self, names: set[str], reason: str) -> None:
        given = self.model_fields_set & names
        if given:
            flag = min(given).replace("_", "-")
            raise ValueError(f"--{flag} {reason}")
