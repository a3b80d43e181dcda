"""Private copies of an engine's LoRA adapters, and the digests of their content.

vLLM maps an adapter's file, and may read it again at any time, so only a copy is sure to go on matching its digest.
"""

import hashlib
import json
import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from vllm.config import LoRAConfig
from vllm.entrypoints.openai.models.protocol import LoRAModulePath
from vllm.lora.utils import get_adapter_absolute_path

from kvgrid.weights import digest_files, files_in
from kvgrid_cache.types.errors import SetupError


class Adapter(NamedTuple):
    """This replica's copy of a LoRA adapter."""

    folder: str
    digest: str
    """Of the copy's files, and of the settings that decide how vLLM applies them."""


def copy_adapters(modules: list[LoRAModulePath], config: LoRAConfig, resources: ExitStack) -> dict[str, Adapter]:
    """Returns the copies by the adapters' names. Closing `resources` removes them."""
    settings = [str(config.lora_dtype), config.enable_tower_connector_lora, config.target_modules]
    adapters = {}
    for module in modules:
        folder = _copy_files(module, resources)
        file_digests = digest_files(files_in(folder), None)
        identity = json.dumps([file_digests, settings])
        adapters[module.name] = Adapter(str(folder), hashlib.sha256(identity.encode()).hexdigest())
    return adapters


def _copy_files(module: LoRAModulePath, resources: ExitStack) -> Path:
    """The copies have no names, and the folder holds links to them. So a killed replica leaves only links behind."""
    folder = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="kvgrid-adapter-")))
    files = files_in(Path(get_adapter_absolute_path(module.path)))
    if not files:
        raise SetupError(f"The adapter {module.name} has no weights in {module.path}.")
    for path in files:
        copy = resources.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        link = folder / path.name
        link.symlink_to(f"/proc/{os.getpid()}/fd/{copy.fileno()}")
        shutil.copyfile(path, link)
    return folder
