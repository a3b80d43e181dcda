"""The config that makes vLLM load kvgrid's connector, without treating the engine as half of a prefill/decode pair."""

import logging
import os

from vllm import AsyncEngineArgs
from vllm.config import KVTransferConfig

from kvgrid.config.flag_names import flag_name
from kvgrid.engine.connector.options import OPTIONS_FIELD, ConnectorOptions
from kvgrid.engine.environment import ALLOCATOR_VARIABLE
from kvgrid.engine.patches.config import leave_mm_embeds_to_the_user

_CONNECTOR_MODULE = "kvgrid.engine.connector.spec"
logger = logging.getLogger("vllm.kvgrid")


class ArenaTransferConfig(KVTransferConfig):
    """Marks kvgrid's connector in a vLLM config."""


# Each of the engine's processes imports this module when it receives its config, and so gets the patch in time.
leave_mm_embeds_to_the_user(ArenaTransferConfig)


def transfer_config(options: ConnectorOptions) -> ArenaTransferConfig:
    return ArenaTransferConfig(
        kv_connector="ArenaConnector",
        kv_connector_module_path=_CONNECTOR_MODULE,
        # Only for a consumer does the scheduler keep a freed block from being loaded into while an earlier step may
        # still write to it.
        kv_role="kv_both",
        kv_load_failure_policy="recompute",
        kv_connector_extra_config={
            "spec_name": "ArenaSpec",
            "spec_module_path": _CONNECTOR_MODULE,
            "offload_prompt_only": False,
            OPTIONS_FIELD: list(options),
        },
    )


def set_connector(arguments: AsyncEngineArgs, options: ConnectorOptions | None, flags: list[str]) -> None:
    """Gives the engine kvgrid's connector, unless `options` is None. `flags` are the user's."""
    if options is None:  # only keys need `sha256_cbor`, and vLLM's default is quicker
        arguments.prefix_caching_hash_algo = AsyncEngineArgs.prefix_caching_hash_algo
        return
    arguments.kv_transfer_config = transfer_config(options)
    allow_expandable_segments(arguments, flags)


def allow_expandable_segments(engine_arguments: AsyncEngineArgs, flags: list[str]) -> None:
    """With a connector, vLLM accepts PyTorch's expandable segments only if the KV cache has an allocator of its own."""
    if "expandable_segments:True" not in os.environ.get(ALLOCATOR_VARIABLE, ""):
        return
    if any(flag_name(flag) in ("--no-enable-cumem-allocator", "--disable-cumem-allocator") for flag in flags):
        return  # vLLM then explains the conflict
    logger.info("%s has expandable_segments, so the KV cache uses vLLM's cumem allocator", ALLOCATOR_VARIABLE)
    engine_arguments.enable_cumem_allocator = True
