"""Runs every check against a config."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kvgrid.config.settings import Settings
from kvgrid.gateway.access import check_keys
from kvgrid.tools.doctor import config_checks, drives, hardware, versions
from kvgrid.tools.doctor.config_checks import CORRECT_IT
from kvgrid.tools.doctor.findings import Finding, failure, ok, warning
from kvgrid.tools.doctor.network import check_network
from kvgrid.tools.doctor.pod_checks import check_pods
from kvgrid.tools.doctor.proxy_check import check_proxy
from kvgrid.tools.doctor.redis_check import check_redis
from kvgrid.tools.doctor.shared_check import check_shared
from kvgrid.tools.doctor.usable_settings import separate
from kvgrid.tools.up.config_file import ConfigFile, read_config
from kvgrid.tools.up.overrides import override
from kvgrid.tools.up.preflight import selects_nodes
from kvgrid.weights import fetch_model, is_local_path
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject


class Options(NamedTuple):
    """The command's options. The first three override the file as in `kvgrid up`."""

    top: JsonObject
    cache: JsonObject
    model: JsonObject
    machine: bool | None
    """Whether to check this machine too. None means yes, unless the file is a RayService."""


def examine(config: Path | None, options: Options) -> list[Finding]:
    findings = list(versions.check_versions())
    try:
        file = read_config(config) if config else ConfigFile({})
    except SetupError as error:
        return [*findings, failure("config", str(error), "Correct it and run this again: the other checks need it.")]
    on_machine = file.ray_service is None if options.machine is None else options.machine
    with file.exported():
        findings += _check_file(file, config, options, on_machine)
    if on_machine:
        return [*findings, check_proxy(config)]
    return [*findings, ok("machine", "Not checked. To check one that will serve, run this there with --machine.")]


def _check_file(file: ConfigFile, config: Path | None, options: Options, on_machine: bool) -> Iterator[Finding]:
    arguments, problems = separate(file.arguments)
    if file.serve_config is not None and "models" not in file.arguments and options.model["model"] is None:
        problems.append("models: Field required")
    try:
        settings = override(arguments, options.top, options.cache, options.model, engine_flags=[])
        if on_machine:
            settings = settings.with_redis_from(os.environ)
    except SetupError as error:
        problems.append(str(error))
        on_machine = False  # it would be checked against other settings than the user means
        settings = Settings.parse(arguments)

    config_findings = [failure("config", problem, CORRECT_IT) for problem in problems]
    config_findings += config_checks.check_with_ray(settings, file)
    config_findings += config_checks.check_large_replicas(settings)
    yield from config_findings or [ok("config", _valid(config, file))]
    # In a cluster this machine may only store chunks. Then it need not have a replica's GPUs and weights.
    clustered = settings.redis_url is not None or _names_other_nodes(settings)
    yield from config_checks.check_engine_args(settings, has_every_file=on_machine and not clustered)
    if file.ray_service is not None:
        yield from check_pods(settings, file)
    if on_machine:
        yield from _check_machine(settings, clustered)
        yield check_redis(settings.redis_url, file.application_name)
    elif file.ray_service is None:
        yield from _check_keys(settings, require_variables=False)


def _valid(config: Path | None, file: ConfigFile) -> str:
    if config is None:
        return "No file was given, so the defaults are checked."
    return f"The Serve config in {config} is valid." if file.ray_service else f"{config} is valid."


def _names_other_nodes(settings: Settings) -> bool:
    return selects_nodes(settings) or any(model.accelerator_type for model in settings.models)


def _check_machine(settings: Settings, clustered: bool) -> Iterator[Finding]:
    directories = [Path(name) for name in settings.cache.dirs] if settings.cache.uses_disk else []

    yield versions.check_nixl(settings.cache.transport)
    yield from _check_keys(settings, require_variables=True)
    yield from _check_models(settings, clustered)
    yield hardware.check_gpus(settings, clustered)
    yield from hardware.check_gpu_software(settings)
    shard_running = any(drives.in_use(directory) for directory in directories)
    yield from hardware.check_memory(settings, shard_running, clustered)
    yield from check_network(settings)
    yield from drives.check_drives(directories, settings.cache.disk)
    if settings.cache.shared:
        yield check_shared(settings.cache.shared, settings.cache.shared_size)
    if settings.record_dir:
        yield drives.check_record_directory(Path(settings.record_dir))


def _check_keys(settings: Settings, require_variables: bool) -> Iterator[Finding]:
    try:
        check_keys(settings, os.environ, require_variables)
    except SetupError as error:
        yield failure("keys", str(error), "Every node needs the keys' variables, since a gateway can run on any.")


def _check_models(settings: Settings, clustered: bool) -> Iterator[Finding]:
    report = warning if clustered else failure
    for model in settings.models:
        name = model.model
        is_folder = is_local_path(name)
        try:
            if is_folder or "://" in name:
                fetch_model(model, weights=False)  # downloads nothing for these
        except SetupError as error:
            what = "Name the folder that holds config.json" if is_folder else "Install it"
            yield report("model", str(error), f"{what}. Every node with a replica or a gateway needs it.")
        else:
            state = "is here" if is_folder else "is fetched at start, and was not looked up"
            yield ok("model", f"{name} {state}.")
