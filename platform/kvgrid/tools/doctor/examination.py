"""Runs every check against a config."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from kvgrid.config.settings import Settings
from kvgrid.gateway.access import Access
from kvgrid.tools.doctor import drives, hardware, versions
from kvgrid.tools.doctor.findings import Finding, failure, ok, warning
from kvgrid.tools.doctor.network import check_network
from kvgrid.tools.doctor.proxy_check import check_proxy
from kvgrid.tools.doctor.redis_check import check_redis
from kvgrid.tools.doctor.shared_check import check_shared
from kvgrid.tools.up.config_file import ConfigFile, read_config
from kvgrid.tools.up.overrides import override
from kvgrid.tools.up.preflight import selects_nodes
from kvgrid.weights import fetch_model, is_local_path
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject


def examine(config: Path | None, top: JsonObject, cache: JsonObject, model: JsonObject) -> list[Finding]:
    """`top`, `cache` and `model` override the file as in `kvgrid up`."""
    findings = list(versions.check_versions())
    with ExitStack() as environment:
        try:
            file = read_config(config) if config else ConfigFile({})
            environment.enter_context(file.exported())
            settings = override(file.arguments, top=top, cache=cache, model=model, engine_flags=[])
        except SetupError as error:
            fix = "Correct it and run this again: the other checks need it."
            return [*findings, failure("config", str(error), fix)]
        findings += _check_settings(settings, config)
    return [*findings, check_proxy(config)]


def _check_settings(settings: Settings, config: Path | None) -> Iterator[Finding]:
    # In a cluster this machine may only store chunks. Then it need not have a replica's GPUs and weights.
    clustered = settings.redis_url is not None or selects_nodes(settings)
    directories = [Path(name) for name in settings.cache.dirs] if settings.cache.uses_disk else []

    yield versions.check_nixl(settings.cache.transport)
    yield ok("config", f"{config} is valid." if config else "No file was given, so the defaults are checked.")
    yield from _check_keys(settings)
    yield from _check_models(settings, clustered)
    yield hardware.check_gpus(settings, clustered)
    yield from hardware.check_gpu_software(settings)
    shard_running = any(drives.in_use(directory) for directory in directories)
    yield from hardware.check_memory(settings.cache, shard_running)
    yield from check_network(settings)
    yield from drives.check_drives(directories, settings.cache.disk)
    if settings.cache.shared:
        yield check_shared(settings.cache.shared, settings.cache.shared_size)
    if settings.record_dir:
        yield drives.check_record_directory(Path(settings.record_dir))
    yield check_redis(settings.redis_url)


def _check_keys(settings: Settings) -> Iterator[Finding]:
    try:
        Access(settings, os.environ, loopback=True)
    except SetupError as error:
        yield failure("keys", str(error), "Every node needs the keys' variables, since a gateway can run on any.")


def _check_models(settings: Settings, clustered: bool) -> Iterator[Finding]:
    for model in settings.models:
        name = model.model
        if not is_local_path(name):
            yield ok("model", f"{name} is fetched at start, and was not looked up.")
            continue
        try:
            fetch_model(model, weights=False)  # downloads nothing for a folder
        except SetupError as error:
            fix = "Name the folder that holds config.json. Every node with a replica or a gateway needs it."
            report = warning if clustered else failure
            yield report("model", str(error), fix)
        else:
            yield ok("model", f"{name} is here.")
