"""Checks that a RayService outlasts an upgrade and the loss of a machine, and that its pods have room for the arena."""

from collections.abc import Iterator

from kvgrid.config.manifests import (
    DELETION_DELAY_KEY,
    MIN_DELETION_DELAY_S,
    mappings_in,
    member,
    pod_groups,
    ray_container,
)
from kvgrid.config.settings import DRAM_LABEL, Settings
from kvgrid.tools.doctor.findings import Finding, failure, warning
from kvgrid.tools.doctor.hardware import ENGINE_NODE_BYTES
from kvgrid.units import parse_size, size
from kvgrid_cache.dram.arena import SHARED_MEMORY_DIR
from kvgrid_cache.types.json import JsonObject

_DEFAULT_DELAY_S = 60


def check_service(settings: Settings, ray_service: JsonObject) -> Iterator[Finding]:
    yield from _check_deletion_delay(ray_service)
    groups = pod_groups(ray_service)
    if settings.gateways > 1 and len(groups) > 1 and not any(map(_keeps_pods_apart, groups)):
        message = "Kubernetes may put all pods on one machine, and with them every gateway."
        yield warning("gateways", message, "Give the pods a podAntiAffinity or topologySpreadConstraints.")
    for group in groups:
        yield from _check_memory(settings, group)


def group_name(group: JsonObject) -> str:
    return f"The group {group['groupName']}" if "groupName" in group else "The head"


def _check_deletion_delay(ray_service: JsonObject) -> Iterator[Finding]:
    delay_s = member(ray_service, "spec", DELETION_DELAY_KEY)
    if delay_s is None:
        delay_s = _DEFAULT_DELAY_S
    fix = f"Set spec.{DELETION_DELAY_KEY} to the seconds that your longest answer takes, such as 1800."
    if type(delay_s) is not int or delay_s < 0:
        yield failure("upgrade", f"spec.{DELETION_DELAY_KEY} must be a whole number of seconds, with no quotes.", fix)
    elif delay_s < MIN_DELETION_DELAY_S:
        message = f"KubeRay deletes the old cluster {delay_s} s after a switch, which cuts longer streams."
        yield warning("upgrade", message, fix)


def _keeps_pods_apart(group: JsonObject) -> bool:
    pod = member(group, "template", "spec")
    return bool(member(pod, "affinity", "podAntiAffinity") or member(pod, "topologySpreadConstraints"))


def _check_memory(settings: Settings, group: JsonObject) -> Iterator[Finding]:
    """The arena and Ray's object store lie in /dev/shm, which counts against the pod's memory."""
    dram = _dram_of(settings, group)
    if dram is None:
        return
    object_store = _quantity(member(group, "rayStartParams", "object-store-memory")) or 0
    limit = _quantity(member(ray_container(group), "resources", "limits", "memory"))
    for what, room, others in (
        ("a memory limit", limit, object_store + ENGINE_NODE_BYTES),
        (f"a {SHARED_MEMORY_DIR}", _shared_memory_size(group), object_store),
    ):
        if room is None or room >= dram + others:
            continue
        message = f"{group_name(group)} has {what} of {size(room)}, and cache.dram is {size(dram)}."
        fix = "Raise that, lower cache.dram, or leave these pods out with cache.node_selector."
        if room <= dram:
            yield failure("memory", message, fix)
        else:
            yield warning("memory", f"{message} Ray and the engines need {size(others)} more of it.", fix)


def _dram_of(settings: Settings, group: JsonObject) -> int | None:
    """None if the group's pods have no shard, or one whose budget is not known here."""
    labels = group.get("labels")
    if not isinstance(labels, dict):
        labels = {}
    if member(group, "rayStartParams", "labels") or not settings.cache.node_selector.items() <= labels.items():
        return None
    return _quantity(labels[DRAM_LABEL]) if DRAM_LABEL in labels else settings.cache.dram


def _shared_memory_size(group: JsonObject) -> int | None:
    mounts = mappings_in(ray_container(group).get("volumeMounts"))
    names = [mount.get("name") for mount in mounts if mount.get("mountPath") == SHARED_MEMORY_DIR]
    for volume in mappings_in(member(group, "template", "spec", "volumes")):
        if volume.get("name") in names:
            return _quantity(member(volume, "emptyDir", "sizeLimit"))
    return None


def _quantity(value: object) -> int | None:
    """None for what is missing, or for Kubernetes to judge."""
    try:
        return parse_size(value)
    except ValueError:
        return None
