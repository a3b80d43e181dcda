"""Lays the options of `kvgrid up` over its config file."""

import os
from pathlib import Path
from typing import Any

from kvgrid.config import DEFAULT_MODEL, Settings
from kvgrid_cache.errors import SetupError


def _absolute(name: str) -> str:
    try:
        return name and str(Path(name).expanduser().resolve())
    except RuntimeError as error:
        raise SetupError(f"Cannot use {name}: {error}") from None


def override(
    arguments: dict[str, Any],
    top: dict[str, Any],
    cache: dict[str, Any],
    model: dict[str, Any],
    engine_flags: list[str],
    nodes: int = 1,
) -> Settings:
    """Paths come out absolute, because Ray's workers have their own idea of the current and home directories.

    An option that is None was not given.
    """
    top, cache, model = (
        {key: value for key, value in part.items() if value is not None} for part in (top, cache, model)
    )
    merged = Settings.parse({"models": [{"model": DEFAULT_MODEL}], **arguments}).model_dump() | top
    if "model" in model and len(merged["models"]) > 1:
        raise SetupError("--model cannot choose among the config's several models.")
    merged["cache"] |= cache
    merged["cache"]["dirs"] = [_absolute(name) for name in merged["cache"]["dirs"]]
    if merged["record_dir"]:
        merged["record_dir"] = _absolute(merged["record_dir"])
    for entry in merged["models"]:
        entry |= model | ({"autoscaling": None} if "replicas" in model else {})
        entry["engine_args"] += engine_flags
        given, path = entry["model"], Path(os.path.expanduser(entry["model"]))  # noqa: PTH111 (it does not raise)
        if given and path.exists() and not Path(given).is_absolute():
            entry["model"] = str(path.absolute())
            entry["engine_args"] = [f"--served-model-name={given}", *entry["engine_args"]]
        if nodes > 1 and entry["autoscaling"] is None and entry["max_replicas_per_node"] is None:
            entry["max_replicas_per_node"] = min(100, -(-entry["replicas"] // nodes))
    return Settings.parse(merged)
