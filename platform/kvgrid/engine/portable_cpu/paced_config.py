"""vLLM's settings for a paced model: a GPU's defaults, and a refusal of what the pace does not simulate."""

from functools import partial
from typing import TYPE_CHECKING

from kvgrid.paced.pace import Pace

# vLLM loads this module with the platform, which these need in turn.
if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.usage.usage_lib import UsageContext

WORKER_CLASS = "kvgrid.engine.paced.worker.PacedWorker"
_PACED_SPECS = ("ArenaSpec", "PacedDramSpec", "PacedTieringSpec")
_LimitByContext = dict["UsageContext | None", int]


def use_gpu_defaults(arguments: "EngineArgs", pace: Pace) -> None:
    """Changes the `EngineArgs` that were not given. vLLM still fits the batch limits to the other settings."""
    tokens = dict.fromkeys(_usage_contexts(), pace.max_num_batched_tokens)
    sequences = dict.fromkeys(_usage_contexts(), pace.max_num_seqs)
    arguments.get_batch_defaults = partial(_batch_defaults, tokens, sequences)
    if arguments.max_model_len is None:
        arguments.max_model_len = pace.context_tokens


def _usage_contexts() -> list["UsageContext | None"]:
    from vllm.usage.usage_lib import UsageContext

    return [None, *UsageContext]


def _batch_defaults(
    tokens: _LimitByContext, sequences: _LimitByContext, world_size: int
) -> tuple[_LimitByContext, _LimitByContext]:
    """Stands in for `EngineArgs.get_batch_defaults`."""
    return tokens, sequences


def check_paced_config(config: "VllmConfig") -> None:
    parallel = config.parallel_config
    transfer = config.kv_transfer_config
    extra = transfer.kv_connector_extra_config if transfer is not None else {}
    tiers = [tier.get("type") for tier in extra.get("secondary_tiers", [])]
    has_other_connector = transfer is not None and extra.get("spec_name") not in _PACED_SPECS
    refused = {
        "parallelism; name several GPUs in the pace, as in h100x4:llama-70b": parallel.world_size > 1,
        "an executor other than `uni`": parallel.distributed_executor_backend not in (None, "uni"),
        "speculative decoding": config.speculative_config is not None,
        "LoRA": config.lora_config is not None,
        "pooling": config.model_config.runner_type != "generate",
        "a choice of --dtype": str(config.model_config.dtype) != "torch.float32",
        "a choice of --kv-cache-dtype": config.cache_config.cache_dtype != "auto",
        "--kv-offloading-size; use PacedDramSpec": config.cache_config.kv_offloading_size is not None,
        "this KV connector; use PacedDramSpec or PacedTieringSpec": has_other_connector,
        "this secondary tier; use PacedFileTier": any(tier != "PacedFileTier" for tier in tiers),
    }
    for feature, present in refused.items():
        if present:
            raise ValueError(f"The paced engine does not simulate {feature}")
