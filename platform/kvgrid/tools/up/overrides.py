"""Lays the options of `kvgrid up` over its config file."""

import os
from pathlib import Path
from typing import Any

from kvgrid.config.settings import DEFAULT_MODEL, Settings
from kvgrid.paced.settings import apply_pace, common_pace, parse_drive_rate
from kvgrid_cache.types.errors import SetupError


def _absolute(name: str) -> str:
    try:
        return name and str(Path(name).expanduser().resolve())
    except RuntimeError as error:
        raise SetupError(f"Cannot use {name}: {error}") from None


def _parse_rate(rate: str) -> int:
    try:
        return parse_drive_rate(rate)
    except ValueError as error:
        raise SetupError(f"--drive-rate: {error}") from None


def override(
    arguments: dict[str, Any],
    top: dict[str, Any],
    cache: dict[str, Any],
    model: dict[str, Any],
    engine_flags: list[str],
    nodes: int = 1,
    drive_rate: str | None = None,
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
    pace = common_pace([os.path.expanduser(model.get("model", entry["model"])) for entry in merged["models"]])  # noqa: PTH111
    if drive_rate is not None:
        if pace is None:
            raise SetupError("--drive-rate sets the speed of a simulated drive, so it needs --pace.")
        merged["cache"]["simulated_read_rate"] = _parse_rate(drive_rate)
    if pace is not None:
        given_keys = {key for key, value in (dict(arguments.get("cache", {})) | cache).items() if value is not None}
        merged = Settings.parse(merged).model_dump()  # turns sizes into numbers
        apply_pace(merged, pace, given_keys)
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
