"""Keeps vLLM from treating an engine with kvgrid's connector as one half of a prefill/decode pair.

The connector's role has to be `kv_both`: only for a consumer does the scheduler keep a freed block from being loaded
into while an earlier step may still write to it.
"""

import logging
import os
from typing import Any

from vllm.config import KVTransferConfig, VllmConfig

from kvgrid.engine.environment import ALLOCATOR_VARIABLE

logger = logging.getLogger("vllm.kvgrid")


class ArenaTransferConfig(KVTransferConfig):
    """Marks kvgrid's connector. Each of the engine's processes imports this module when it receives its config."""


def allow_expandable_segments(engine_arguments: Any, flags: list[str]) -> None:
    """With a connector, vLLM accepts PyTorch's expandable segments only if the KV cache has an allocator of its own."""
    if "expandable_segments:True" not in os.environ.get(ALLOCATOR_VARIABLE, ""):
        return
    if any(flag.replace("_", "-") == "--no-enable-cumem-allocator" for flag in flags):
        return  # vLLM then explains the conflict
    logger.info("%s has expandable_segments, so the KV cache uses vLLM's cumem allocator", ALLOCATOR_VARIABLE)
    engine_arguments.enable_cumem_allocator = True


def _leave_mm_embeds_to_the_user() -> None:
    """vLLM turns `enable_mm_embeds` on for every consumer, and with it a client's bad tensor can crash the engine.

    Every process of the engine works that out anew, so resetting it in the replica would not last.
    """
    resolve = VllmConfig._resolve_mm_embedding_inputs

    def resolve_without_connector(config: Any) -> None:
        transfer = config.kv_transfer_config
        if isinstance(transfer, ArenaTransferConfig):
            config.kv_transfer_config = None
        try:
            resolve(config)
        finally:
            config.kv_transfer_config = transfer

    VllmConfig._resolve_mm_embedding_inputs = resolve_without_connector


_leave_mm_embeds_to_the_user()
