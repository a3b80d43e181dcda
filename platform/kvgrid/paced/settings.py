"""Turns settings given in the real model's bytes into those of the tiny model that stands in for it."""

from collections.abc import Container
from pathlib import Path

from kvgrid.config.settings import CacheSettings
from kvgrid.paced.catalogue import named_pace
from kvgrid.paced.pace import Pace, read_pace
from kvgrid.units import number, parse_size, size
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

CACHE_DIRECTORY = "~/.cache/kvgrid-paced"
_SUBDIRECTORY = "paced"
DEFAULT_DRAM = 128 << 30
DEFAULT_DISK = 2 * 10**12
DEFAULT_DRIVE_RATE = 7 * 10**9
_DEFAULTS = {"dirs": [CACHE_DIRECTORY], "dram": DEFAULT_DRAM, "disk": DEFAULT_DISK}
_MIN_BUDGET = 1 << 20
_MIN_DRIVE_RATE = 10**6


def parse_drive_rate(value: object) -> int:
    """Bytes a second, from `25GB` or `25GB/s`."""
    rate = parse_size(str(value).removesuffix("/s"))
    if rate < _MIN_DRIVE_RATE:
        raise ValueError(f"{value!r} is less than 1MB a second; is its unit missing?")
    return rate


def install_model(name: str) -> str:
    """Writes the named pace's model to its usual folder, and returns that."""
    from kvgrid.paced.folder import write_model

    pace = named_pace(name)
    folder = Path(CACHE_DIRECTORY, "models", pace.served_name).expanduser()
    write_model(pace, folder)
    return str(folder)


def common_pace(models: list[str]) -> Pace | None:
    """Models share the cache's budgets and drives, so they must share one pace too, or have none."""
    paces = {read_pace(model) for model in models}
    if len(paces) > 1:
        raise SetupError("A paced model cannot share a cache with a real model, or with one of another pace.")
    return paces.pop()


def apply_pace(arguments: JsonObject, pace: Pace, given_cache_keys: Container[str]) -> None:
    """Changes the application's arguments in place. Their sizes must be numbers already."""
    cache = arguments["cache"]
    # A real model's chunks may lie in the given directories, and the divided budget would drop them.
    cache["dirs"] = [str(Path(directory, _SUBDIRECTORY)) for directory in cache["dirs"]]
    cache |= {key: value for key, value in _DEFAULTS.items() if key not in given_cache_keys}
    real_read_rate = cache["simulated_read_rate"] or DEFAULT_DRIVE_RATE
    cache["simulated_read_rate"] = max(1, pace.shrink(real_read_rate))
    _shrink_budgets(cache, "cache", pace)
    for name, tenant in arguments["tenants"].items():
        _shrink_budgets(tenant, f"tenants.{name}", pace)
    for model in arguments["models"]:
        if model["device"] == "cuda":
            raise SetupError("The paced engine runs on a CPU: remove `device: cuda`.")
        model["device"] = "cpu"
        model["engine_args"] = [f"--served-model-name={pace.served_name}", *model["engine_args"]]


def describe_simulation(cache: CacheSettings, pace: Pace) -> str:
    """Tells the user what the server stands for. `cache` must have been through `apply_pace`."""
    dram = (cache.dram or 0) * pace.scale
    disk = (cache.disk or 0) * pace.scale
    rate = (cache.simulated_read_rate or 0) * pace.scale
    return (
        f"This server is simulated: it keeps the pace of {pace.name}, and its answers mean nothing. Each node stands "
        f"for {size(dram)} of DRAM and {size(disk)} of disk that reads "
        f"{number(rate / 1e9)} GB/s. Status pages and metrics show 1/{pace.scale:g} of those bytes."
    )


def _shrink_budgets(section: JsonObject, where: str, pace: Pace) -> None:
    for key in ("dram", "disk", "daily_writes"):
        real_bytes = section.get(key)
        if not real_bytes:
            continue
        section[key] = pace.shrink(real_bytes)
        if section[key] < _MIN_BUDGET:
            raise SetupError(
                f"{where}.{key} is {size(real_bytes)}. At the pace {pace.name} it counts the real model's bytes, "
                f"and must be at least {size(_MIN_BUDGET * pace.scale)}."
            )
