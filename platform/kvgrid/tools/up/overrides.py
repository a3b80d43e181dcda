"""Lays the options of `kvgrid up` over its config file."""

import os
from pathlib import Path

from kvgrid.config.engine_flags import EngineFlags
from kvgrid.config.settings import DEFAULT_MODEL, MAX_REPLICAS_PER_NODE, Settings
from kvgrid.config.vllm_file import model_in_file
from kvgrid.paced.pace import Pace
from kvgrid.paced.settings import apply_pace, common_pace, parse_drive_rate
from kvgrid.units import size
from kvgrid_cache.shared.storage import S3_SCHEME
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

_MIB = 1 << 20


def override(
    arguments: JsonObject,
    top: JsonObject,
    cache: JsonObject,
    model: JsonObject,
    engine_flags: list[str],
    nodes: int = 1,
    drive_rate: str | None = None,
) -> Settings:
    """Returns the checked settings that the file's `arguments` and the options give together.

    `top`, `cache` and `model` are the options for the top level, for the `cache` section and for every entry of
    `models`. An option that is None was not given.

    Paths come out absolute, because Ray's workers have other current and home directories.
    """
    cache = _without_none(cache)
    model = _without_none(model)

    if "models" not in arguments:
        arguments = {"models": [{"model": _default_model(engine_flags)}], **arguments}
    merged = Settings.parse(arguments).model_dump()
    if "model" in model and len(merged["models"]) > 1:
        raise SetupError("--model cannot choose among the config's several models.")
    for entry in merged["models"]:
        entry["model"] = model.get("model", entry["model"])
        entry["engine_args"] += engine_flags
    merged = Settings.parse(merged).model_dump()  # reads the file that a --config names
    merged |= _without_none(top)
    merged["cache"] |= cache

    pace = common_pace([_expand_home(entry["model"]) for entry in merged["models"]])
    if drive_rate is not None:
        if pace is None:
            raise SetupError("--drive-rate sets the speed of a simulated drive, so it needs --pace.")
        merged["cache"]["simulated_read_rate"] = _parse_rate(drive_rate)
    if pace is not None:
        given_cache = _without_none(dict(arguments.get("cache") or {}) | cache)
        merged = Settings.parse(merged).model_dump()  # turns sizes into numbers
        apply_pace(merged, pace, given_cache.keys())
        _pace_shared_tier(merged["cache"], pace)

    merged["cache"]["dirs"] = [_absolute(name) for name in merged["cache"]["dirs"]]
    if merged["cache"]["shared"]:
        shared = Settings.parse(merged).cache.shared  # it is checked as it was typed
        assert shared is not None
        merged["cache"]["shared"] = _absolute_without_io(shared)
    if merged["record_dir"]:
        merged["record_dir"] = _absolute(merged["record_dir"])

    for entry in merged["models"]:
        entry |= model
        if "replicas" in model:
            entry["autoscaling"] = None
        _make_model_path_absolute(entry)
        _spread_replicas(entry, nodes)
    return Settings.parse(merged)


def _default_model(engine_flags: list[str]) -> object:
    """As under `vllm serve`, the file that --config names may choose the model."""
    try:
        return model_in_file(engine_flags) or DEFAULT_MODEL
    except ValueError:  # the settings refuse the flags, and name all their problems
        return DEFAULT_MODEL


def _without_none(options: JsonObject) -> JsonObject:
    return {key: value for key, value in options.items() if value is not None}


def _pace_shared_tier(cache: JsonObject, pace: Pace) -> None:
    """A real model's chunks may lie in the given tier, and the divided cap would evict them."""
    if cache["shared"]:
        cache["shared"] = f"{cache['shared'].rstrip('/')}/paced"
    if cache["shared_size"]:
        cache["shared_size"] = pace.shrink(cache["shared_size"])
        if cache["shared_size"] < _MIB:
            raise SetupError(
                f"At the pace {pace.name}, cache.shared_size counts the real model's bytes, "
                f"and must be at least {size(_MIB * pace.scale)}."
            )


def _make_model_path_absolute(entry: JsonObject) -> None:
    """Clients still ask for the model by the name that the user gave."""
    given = entry["model"]
    path = Path(_expand_home(given))
    if given and path.exists() and not Path(given).is_absolute():
        entry["model"] = str(path.absolute())
        if not entry["alias"]:
            entry["engine_args"] = [f"--served-model-name={given}", *entry["engine_args"]]


def _spread_replicas(entry: JsonObject, nodes: int) -> None:
    """Limits each node to an even share of a fixed number of replicas, unless the user has set a limit."""
    if nodes == 1 or EngineFlags.read(entry["engine_args"]).may_span_nodes:  # Serve allows those no such limit
        return
    if entry["autoscaling"] is None and entry["max_replicas_per_node"] is None:
        even_share = (entry["replicas"] + nodes - 1) // nodes
        entry["max_replicas_per_node"] = min(MAX_REPLICAS_PER_NODE, even_share)


def _expand_home(name: str) -> str:
    return os.path.expanduser(name)  # noqa: PTH111 (`Path.expanduser` raises for an unknown user)


def _absolute(name: str) -> str:
    if not name:
        return name  # the settings refuse it, whereas resolving it would give the current directory
    try:
        return str(Path(name).expanduser().resolve())
    except RuntimeError as error:
        raise SetupError(f"Cannot use {name}: {error}") from None


def _absolute_without_io(name: str) -> str:
    """It follows no link, since the mount may hang. A URL stays as it is."""
    if name.startswith(S3_SCHEME):
        return name
    try:
        return str(Path(name).expanduser().absolute())
    except RuntimeError as error:
        raise SetupError(f"Cannot use {name}: {error}") from None


def _parse_rate(rate: str) -> int:
    try:
        return parse_drive_rate(rate)
    except ValueError as error:
        raise SetupError(f"--drive-rate: {error}") from None
