"""Lets a user give the engine vLLM's own offloading to DRAM. An engine has one connector, so kvgrid's is then off."""

from dataclasses import fields

from vllm import AsyncEngineArgs, envs
from vllm.config import KVTransferConfig

from kvgrid.engine.patches.config import leave_mm_embeds_to_the_user

_CONNECTOR = "OffloadingConnector"
_DRAM_SPEC = "CPUOffloadingSpec"
_WHY_ONLY_DRAM = (
    "Of vLLM's own KV connectors, kvgrid allows only the native offloading to DRAM that --kv-offloading-size gives. "
    "Others may share KV between tenants, keep it after a purge, or store a request that must not be stored."
)


class OwnTransferConfig(KVTransferConfig):
    """Marks the user's connector in a vLLM config. Its clients are trusted no more than those of any other model."""


# Each of the engine's processes imports this module when it receives its config, and so gets the patch in time.
leave_mm_embeds_to_the_user(OwnTransferConfig)


def adopt_own_connector(arguments: AsyncEngineArgs) -> str | None:
    """If the arguments name a connector, marks it and returns the reason why the engine bypasses kvgrid's tiers.

    Raises `ValueError` for a connector with which kvgrid could not keep its promises to tenants.
    """
    if arguments.kv_offloading_size is not None:
        flag = "--kv-offloading-size"
    elif arguments.kv_offloading_backend != AsyncEngineArgs.kv_offloading_backend:
        raise ValueError("--kv-offloading-backend has no effect without --kv-offloading-size")
    elif arguments.kv_transfer_config is not None:
        flag = "--kv-transfer-config"
    else:
        return None
    if refused := _other_than_dram(arguments):
        raise ValueError(f"{refused} cannot be used. {_WHY_ONLY_DRAM}")
    if given := arguments.kv_transfer_config:
        members = {field.name: getattr(given, field.name) for field in fields(given) if field.init}
        arguments.kv_transfer_config = OwnTransferConfig(**members)
    return f"{flag} gives the engine vLLM's own KV connector in place of kvgrid's"


def _other_than_dram(arguments: AsyncEngineArgs) -> str | None:
    """The first setting that asks for more than vLLM's native offloading to DRAM."""
    has_size = arguments.kv_offloading_size is not None
    given = arguments.kv_transfer_config or KVTransferConfig()
    extra = given.kv_connector_extra_config
    settings = {
        f"--kv-offloading-backend {arguments.kv_offloading_backend}": arguments.kv_offloading_backend != "native",
        "VLLM_USE_SIMPLE_KV_OFFLOAD": has_size and envs.VLLM_USE_SIMPLE_KV_OFFLOAD,
        f"The kv_connector {given.kv_connector}": given.kv_connector not in (None, _CONNECTOR),
        "--kv-transfer-config with no kv_connector": given.kv_connector is None and not has_size,
        "kv_connector_module_path": given.kv_connector_module_path,
        f"The spec_name {extra.get('spec_name')}": extra.get("spec_name", _DRAM_SPEC) != _DRAM_SPEC,
        "spec_module_path": extra.get("spec_module_path"),
        "secondary_tiers": extra.get("secondary_tiers"),
    }
    return next((setting for setting, is_present in settings.items() if is_present), None)
