"""Checks that a RayService's pods have what its config needs."""

import json
from collections.abc import Iterator

from kvgrid.config.manifests import pod_groups, pod_variables, ray_container
from kvgrid.config.settings import REDIS_URL_VARIABLE, Settings
from kvgrid.gateway.access import check_keys
from kvgrid.tools.doctor.findings import Finding, failure, ok, warning
from kvgrid.tools.doctor.service_checks import check_service, group_name
from kvgrid.tools.up.config_file import ConfigFile
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject


def check_pods(settings: Settings, file: ConfigFile) -> Iterator[Finding]:
    assert file.ray_service is not None
    groups = pod_groups(file.ray_service)
    if not groups:
        yield failure("pods", "The RayService has no spec.rayClusterConfig with a head.", "Add one.")
        return
    findings = [finding for group in groups for finding in _check_group(settings, group, file, len(groups) > 1)]
    yield from findings or [ok("pods", "Every pod is given the variables that the config needs.")]
    yield from check_service(settings, file.ray_service)


def _check_group(settings: Settings, group: JsonObject, file: ConfigFile, has_workers: bool) -> Iterator[Finding]:
    name = group_name(group)
    container = ray_container(group)
    image = str(container.get("image"))
    if image.startswith("rayproject/"):
        fix = "Build one from serve_configs/kuberay/Dockerfile, which `kvgrid configs` copies."
        yield warning("pods", f"{name} runs {image}, which does not have kvgrid.", fix)
    if container.get("envFrom"):  # only Kubernetes knows which variables that gives
        return
    environment = {variable: _value(entry) for variable, entry in pod_variables(group).items()} | dict(file.variables)
    try:
        check_keys(settings, environment)
    except SetupError as error:
        fix = "Every pod needs the keys' variables, since a gateway can run on any."
        yield failure("keys", f"{name}: {error}", fix)
    has_redis = settings.redis_url is not None or REDIS_URL_VARIABLE in environment
    if has_workers and not has_redis and not settings.cache.node_selector:
        fix = f"Set redis_url, or give every pod {REDIS_URL_VARIABLE}."
        yield failure("redis", f"{name} knows no Redis, which a cache on several pods needs.", fix)


def _value(entry: JsonObject) -> str:
    """A value from a Secret is not known here. Its reference stands in, so that equal references give equal values."""
    if "valueFrom" in entry:
        return json.dumps(entry["valueFrom"], sort_keys=True, default=str).encode().hex()
    return str(entry.get("value", ""))
