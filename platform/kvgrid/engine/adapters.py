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
from typing import Any, NamedTuple

from vllm.lora.utils import get_adapter_absolute_path

from kvgrid.weights import digest_files, files_in
from kvgrid_cache.types.errors import SetupError


class Adapter(NamedTuple):
    folder: str
    digest: str


def copy_adapters(modules: list[Any], config: Any, resources: ExitStack) -> dict[str, Adapter]:
    """The copies have no names, and are reached by links, so that a killed replica leaves only those behind."""
    adapters = {}
    for module in modules:
        folder = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="kvgrid-adapter-")))
        if not (files := files_in(Path(get_adapter_absolute_path(module.path)))):
            raise SetupError(f"The adapter {module.name} has no weights in {module.path}.")
        for path in files:
            copy = resources.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            (folder / path.name).symlink_to(f"/proc/{os.getpid()}/fd/{copy.fileno()}")
            shutil.copyfile(path, folder / path.name)
        settings = [str(config.lora_dtype), config.enable_tower_connector_lora, config.target_modules]
        identity = json.dumps([digest_files(files_in(folder), None), settings])
        adapters[module.name] = Adapter(str(folder), hashlib.sha256(identity.encode()).hexdigest())
    return adapters
