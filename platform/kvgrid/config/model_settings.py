"""The settings of one model."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from kvgrid.config.engine_flags import EngineFlags, flag_problems, to_flags
from kvgrid.config.ray_llm_keys import MODEL_HINTS
from kvgrid.config.redis_url import REDIS_URL_VARIABLE
from kvgrid.config.section import Count, Names, NotBool, Section, refuse_all
from kvgrid.config.vllm_file import with_file_inlined
from kvgrid_cache.types.json import JsonObject

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_REPLICAS_PER_NODE = 100
"""Serve refuses a higher limit."""
SERVER_VARIABLES = ("KVGRID_API_KEY", "KVGRID_ADMIN_KEY", REDIS_URL_VARIABLE)
"""They are for the whole application. As one model's, they would have no effect."""
_MIN_GPU_FRACTION = 0.01


class ModelSettings(Section):
    """One entry of `models`: what to serve, on how many replicas, and with which flags for vLLM."""

    hints = MODEL_HINTS

    model: str = Field(min_length=1)
    alias: Names = Field([])
    """The names by which clients ask for the model, in place of `model`."""
    replicas: int = Field(1, ge=1)
    autoscaling: JsonObject | None = None
    """Serve's `autoscaling_config`. If it is set, `replicas` has no effect, and `Settings.warnings` says so."""
    max_ongoing_requests: Count | None = None
    """How many requests one replica gives its engine at a time."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    accelerator_type: str | None = Field(None, pattern=r"^[\w.-]+$")
    gpu_fraction: Annotated[float, NotBool] | None = Field(None, ge=_MIN_GPU_FRACTION, le=1)
    runtime_env: JsonObject = Field({}, repr=False)  # it may hold a token
    """Laid over the application's, for this model's replicas."""
    threads: int | None = Field(None, ge=1)
    node_selector: dict[str, str] = Field({})
    max_replicas_per_node: int | None = Field(None, ge=1, le=MAX_REPLICAS_PER_NODE)
    caching: Literal["proved", "unproved", "none"] = "proved"
    fair_scheduling: bool = True
    restart: Annotated[int, NotBool] = Field(0, ge=0)
    """Changing it restarts the model's engines, as for new weights at the same path."""
    engine_args: Annotated[list[str], BeforeValidator(to_flags)] = Field([], repr=False)  # it may hold a token

    @field_validator("engine_args")
    @classmethod
    def _check_flags(cls, flags: list[str], info: ValidationInfo) -> list[str]:
        flags = with_file_inlined(flags, info.data.get("model"))
        refuse_all(flag_problems(flags, allow_connector=True))
        return flags

    @field_validator("runtime_env")
    @classmethod
    def _check_env_vars(cls, runtime_env: JsonObject) -> JsonObject:
        """Ray checks the other keys."""
        variables = runtime_env.get("env_vars", {})
        if not isinstance(variables, dict):
            raise ValueError("env_vars must be a mapping of names to values")
        not_text = [name for name, value in variables.items() if not isinstance(value, str)]
        refuse_all(f"env_vars.{name} must be text; put it in quotes" for name in not_text)
        refuse_all(
            f"env_vars.{name} has no effect on one model; "
            f"set {name.replace('VLLM', 'KVGRID')} on every node, or in the application's runtime_env"
            for name in (*SERVER_VARIABLES, "VLLM_API_KEY")
            if name in variables
        )
        return runtime_env

    @field_validator("autoscaling")
    @classmethod
    def _check_min_replicas(cls, autoscaling: JsonObject | None) -> JsonObject | None:
        """Serve checks the other keys."""
        if autoscaling is None:
            return None
        min_replicas = autoscaling.get("min_replicas", 1)
        if type(min_replicas) is not int:  # `isinstance` would accept True
            raise ValueError("min_replicas must be a whole number")
        return autoscaling

    @model_validator(mode="before")
    @classmethod
    def _imply_a_gpu(cls, data: object) -> object:
        if not isinstance(data, Mapping) or data.get("device", "auto") != "auto":
            return data
        asks_for_a_gpu = data.get("accelerator_type") or data.get("gpu_fraction")
        return {**data, "device": "cuda"} if asks_for_a_gpu else data

    @model_validator(mode="after")
    def _check_placement(self) -> Self:
        refuse_all(self._placement_problems())
        return self

    def _placement_problems(self) -> Iterator[str]:
        flags = self.flags
        for key in ("accelerator_type", "gpu_fraction"):
            if self.device == "cpu" and getattr(self, key) is not None:
                yield f"{key} cannot be set with `device: cpu`"
        if self.gpu_fraction is not None and flags.gpus > 1:
            yield f"gpu_fraction is for a replica on one GPU, and the parallel sizes in engine_args take {flags.gpus}"
        if self.max_replicas_per_node is not None and flags.topology.nodes > 1:
            yield f"a replica spans {flags.topology.nodes} nodes, and Serve then allows no max_replicas_per_node"

    @model_serializer(mode="wrap")
    def _omit_unused_default(self, dump: SerializerFunctionWrapHandler) -> JsonObject:
        """Otherwise a dump would read as if the user had given both `replicas` and `autoscaling`."""
        fields: JsonObject = dump(self)
        if self.autoscaling is not None and "replicas" not in self.model_fields_set:
            fields.pop("replicas", None)
        return fields

    @property
    def env_vars(self) -> dict[str, str]:
        return dict(self.runtime_env.get("env_vars", {}))

    @property
    def flags(self) -> EngineFlags:
        return EngineFlags.read(self.engine_args)

    @property
    def least_replicas(self) -> int:
        """The fewest replicas that Serve runs."""
        if self.autoscaling is None:
            return self.replicas
        return int(self.autoscaling.get("min_replicas", 1))

    @property
    def names(self) -> list[str]:
        """The names by which clients ask for this model."""
        given = [*self.alias, *(self.flags.served_model_name or ())]
        return list(dict.fromkeys(given)) or [self.model]
