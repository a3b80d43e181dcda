"""Undoes a default that vLLM derives from a KV connector's role."""

from vllm.config import KVTransferConfig, VllmConfig


def leave_mm_embeds_to_the_user(config_class: type[KVTransferConfig]) -> None:
    """Hides a connector of this class from vLLM while vLLM decides on `enable_mm_embeds`.

    vLLM turns that setting on for every consumer, and with it a client's bad tensor can crash the engine. Every process
    of the engine decides anew, so each must call this. Resetting the setting in the replica would not last.
    """
    resolve = VllmConfig._resolve_mm_embedding_inputs

    def resolve_without_connector(config: VllmConfig) -> None:
        transfer = config.kv_transfer_config
        if isinstance(transfer, config_class):
            config.kv_transfer_config = None
        try:
            resolve(config)
        finally:
            config.kv_transfer_config = transfer

    VllmConfig._resolve_mm_embedding_inputs = resolve_without_connector
