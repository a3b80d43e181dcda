"""Defaults for the engine arguments that were not given.

A platform sees the config only after vLLM has filled in its own defaults, when it cannot tell what was asked for.
"""

from functools import cache, wraps
from typing import TYPE_CHECKING

from kvgrid.engine.portable_cpu.paced_config import use_gpu_defaults
from kvgrid.paced.pace import read_pace

if TYPE_CHECKING:
    from vllm.config import ModelConfig


@cache
def install_defaults() -> None:
    """Hooks the first thing that vLLM does with its arguments. Only the first call has an effect."""
    from vllm.engine.arg_utils import EngineArgs

    create_model_config = EngineArgs.create_model_config

    @wraps(create_model_config)
    def with_defaults(arguments: EngineArgs) -> "ModelConfig":
        if pace := read_pace(arguments.model):
            use_gpu_defaults(arguments, pace)
        elif arguments.async_scheduling is None:
            arguments.async_scheduling = False  # a CPU has nothing to overlap with its scheduling
        return create_model_config(arguments)

    EngineArgs.create_model_config = with_defaults
