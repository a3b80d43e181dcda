"""Finds and reads the files that decide a model's KV size."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from kvgrid.weights import is_local_path
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

_CONFIG_FILE = "config.json"
_QUANTIZATION_FILE = "hf_quant_config.json"


class ModelFiles(NamedTuple):
    """The content of a model's config files."""

    config: JsonObject
    quantization: JsonObject | None = None
    """From hf_quant_config.json, where older ModelOpt checkpoints say that their KV is quantised."""

    @property
    def whole_config(self) -> JsonObject:
        """As vLLM sees it: hf_quant_config.json counts only if config.json has no `quantization_config`."""
        if self.config.get("quantization_config") is None:
            return self.config | {"quantization_config": self.quantization}
        return self.config

    def write_to(self, folder: Path) -> None:
        (folder / _CONFIG_FILE).write_text(json.dumps(self.config))
        if self.quantization is not None:
            (folder / _QUANTIZATION_FILE).write_text(json.dumps(self.quantization))


def read_model_files(model: str) -> ModelFiles:
    """`model` is a config.json, a folder with one, or a Hugging Face name."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if not path.exists():
        if is_local_path(model) or model.endswith(".json"):
            raise SetupError(f"The model {model} does not exist.")
        path = _download_configs(model)
    if path.is_dir():
        path = path / _CONFIG_FILE
    config = _read_object(path)
    quantization_path = path.with_name(_QUANTIZATION_FILE)
    # A config under another name has been taken out of its model's folder, so the files beside it are not its own.
    if path.name == _CONFIG_FILE and quantization_path.exists():
        return ModelFiles(config, _read_object(quantization_path))
    return ModelFiles(config)


def _read_object(path: Path) -> JsonObject:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object.")
    return content


def _download_configs(model: str) -> Path:
    """Returns the folder that holds them."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=[_CONFIG_FILE, _QUANTIZATION_FILE]))
    except Exception as error:
        raise SetupError(
            f"{model} is not a file or folder here, and Hugging Face did not supply it ({type(error).__name__})."
        ) from None
