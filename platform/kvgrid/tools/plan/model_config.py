"""Finds a model's config.json, and looks up its settings."""

import json
import os
from pathlib import Path

from kvgrid.weights import is_local_path
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

_GEMMA3_DEFAULTS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096}
"""The published Gemma 3 configs leave out the keys that have these values."""


def read_model_config(model: str) -> JsonObject:
    """`model` is a config.json, a folder with one, or a Hugging Face name."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if not path.exists():
        if is_local_path(model) or model.endswith(".json"):
            raise SetupError(f"The model {model} does not exist.")
        path = _download_config(model)
    if path.is_dir():
        path = path / "config.json"
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(config, dict):
        raise SetupError(f"{path} must hold a JSON object.")
    return config


def _download_config(model: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:
        raise SetupError(
            f"{model} is not a file or folder here, and Hugging Face did not supply it ({type(error).__name__})."
        ) from None


class ModelConfig:
    """Looks up a language model's settings, which model families name in different ways.

    A multimodal config's nested language model overrides the top level. A key whose value is null counts as absent.
    """

    def __init__(self, config_json: JsonObject) -> None:
        merged = config_json
        for name in ("text_config", "llm_config"):
            if isinstance(config_json.get(name), dict):
                merged = config_json | config_json[name]
                break
        self._values: JsonObject = {name: value for name, value in merged.items() if value is not None}
        if self._values.get("model_type") == "gemma3_text":
            self._values = _GEMMA3_DEFAULTS | self._values

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def get(self, *names: str, default: object = None) -> object:
        """The value under the first of the names that the config has."""
        return self._values.get(self._first_present(names), default)

    def section(self, name: str) -> JsonObject:
        """A nested object. It is empty if the config has none under this name."""
        value = self._values.get(name)
        return value if isinstance(value, dict) else {}

    def count(self, *names: str, default: int | None = None) -> int:
        """Like `get`, for a positive integer. 0 is allowed only where it is the default."""
        name = self._first_present(names)
        value = self._values.get(name, default)
        if value is None:
            raise SetupError(f"The model's config has no {name}.")
        minimum = 0 if default == 0 else 1
        if type(value) is not int or value < minimum:
            raise SetupError(f"The model's config has {name} = {value!r}, which is not a positive whole number.")
        return value

    def _first_present(self, names: tuple[str, ...]) -> str:
        return next((name for name in names if name in self._values), names[0])
