"""Reads the file that vLLM's `--config` names. kvgrid must see its flags to place a replica, and to refuse some."""

import warnings
from pathlib import Path
from typing import NamedTuple

from kvgrid.config.engine_flags import mapping_to_flags
from kvgrid.config.flag_names import flag_name
from kvgrid.config.unsupported_flags import OVERRIDDEN
from kvgrid.config.yaml_file import read_yaml
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

_FILE_FLAG = "--config"


class _File(NamedTuple):
    name: str
    arguments: JsonObject
    other_flags: list[str]
    """Those that were given beside `--config`."""


def with_file_inlined(flags: list[str], model: str | None) -> list[str]:
    """Replaces `--config FILE` by the file's flags. They come first, so that the others override them.

    `model` is the one that will be served. Raises `ValueError` for a bad file.
    """
    file = _read_file(flags)
    if file is None:
        return flags
    kept = {}
    for key, value in file.arguments.items():
        name = flag_name(f"--{key.lstrip('-')}")
        if name not in OVERRIDDEN:
            kept[key] = value
        elif (key, value) != ("model", model):
            # A file written for `vllm serve` often has these keys, and a release has accepted them there.
            warnings.warn(f"{file.name}: {key} has no effect: {OVERRIDDEN[name]}", stacklevel=1)
    return [*mapping_to_flags(kept), *file.other_flags]


def model_in_file(flags: list[str]) -> object:
    """The file's `model`, unchecked. None if it has none, or if there is no file. Raises `ValueError` for a bad one."""
    file = _read_file(flags)
    return None if file is None else file.arguments.get("model")


def _read_file(flags: list[str]) -> _File | None:
    others = []
    names = []
    remaining = iter(flags)
    for flag in remaining:
        name, has_value, value = flag.partition("=")
        if name == _FILE_FLAG:
            names.append(value if has_value else next(remaining, ""))
        else:
            others.append(flag)
    if not names:
        return None
    if len(names) > 1 or not names[0]:
        raise ValueError(f"{_FILE_FLAG} must name one file")
    try:
        content = read_yaml(Path(names[0]).absolute())  # so that an error says where it was looked for
    except SetupError as error:
        raise ValueError(str(error)) from None
    if not isinstance(content, dict) or "config" in content:
        raise ValueError(f"{names[0]} must hold a mapping of vLLM's arguments, and name no further file")
    return _File(names[0], {str(key): value for key, value in content.items()}, others)
