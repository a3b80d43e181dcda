"""Lets a user give the engine one of vLLM's own KV connectors. An engine has one connector, so kvgrid's is then off."""

from dataclasses import fields

from vllm import AsyncEngineArgs
from vllm.config import KVTransferConfig

from kvgrid.engine.patches.config import leave_mm_embeds_to_the_user


class OwnTransferConfig(KVTransferConfig):
    """Marks the user's connector in a vLLM config. Its clients are trusted no more than those of any other model."""


# Each of the engine's processes imports this module when it receives its config, and so gets the patch in time.
leave_mm_embeds_to_the_user(OwnTransferConfig)


def adopt_own_connector(arguments: AsyncEngineArgs) -> str | None:
    """If the arguments name a connector, marks it and returns the reason why the engine bypasses kvgrid's tiers."""
    if arguments.kv_offloading_size is not None:
        flag = "--kv-offloading-size"
    elif arguments.kv_offloading_backend != AsyncEngineArgs.kv_offloading_backend:
        raise ValueError("--kv-offloading-backend has no effect without --kv-offloading-size")
    elif arguments.kv_transfer_config is not None:
        flag = "--kv-transfer-config"
    else:
        return None
    if given := arguments.kv_transfer_config:
        members = {field.name: getattr(given, field.name) for field in fields(given) if field.init}
        arguments.kv_transfer_config = OwnTransferConfig(**members)
    return f"{flag} gives the engine vLLM's own KV connector in place of kvgrid's"
