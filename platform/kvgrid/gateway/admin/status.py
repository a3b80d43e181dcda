"""Puts /cache/status together from what the replicas and shards say."""

import asyncio
import time
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from kvgrid.cluster.ray_compat import ask_for_haproxy
from kvgrid.cluster.serve_proxy import PYTHON_PROXY_COST, PYTHON_PROXY_FIX
from kvgrid.config.settings import Settings
from kvgrid.gateway.admin.fleet import QUICK_S, Fleet
from kvgrid.gateway.admin.status_warnings import device_warnings, tier_warnings
from kvgrid.replica.metrics import STEP_S, STEPS
from kvgrid_cache.index.feed import GatewayInfo
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.keys import tenant_tag

_LATELY_S = 60
_proxy: str | None = None
"""Once Serve has answered. It cannot change while the cluster runs."""


async def gather_status(fleet: Fleet, settings: Settings) -> dict[str, Any]:
    replicas, shards, proxy = await asyncio.gather(
        fleet.ask_replicas("status", QUICK_S), fleet.ask_shards("status", QUICK_S), _ask_for_proxy()
    )
    mirror = fleet.mirror
    status = {
        "replicas": sorted(replicas.answers + replicas.failures, key=lambda replica: replica["id"]),
        "shards": sorted(shards.answers + shards.failures, key=lambda shard: shard["node"]),
        "index": {
            "kind": "redis" if settings.redis_url else "embedded",
            "chunks": len(mirror),
            "lag_s": mirror.lag_s,
            "problems": [mirror.error] if mirror.error else [],
        },
        "proxy": proxy,
        "reuses_tokens": {backend.names[0]: backend.reuses_tokens for backend in fleet.backends},
        "totals": _totals(replicas.answers),
        "history": _history([replica.pop("history") for replica in replicas.answers]),
        "tenants": _tenants(settings, shards.answers),
        "pins": {name: until for shard in shards.answers for name, until in shard.pop("pins").items()},
    }
    warnings = list(tier_warnings(replicas.answers, shards.answers, settings.cache.copies))
    on_cpu = list(device_warnings(replicas.answers, settings))
    if on_cpu and await _cluster_has_gpus():
        warnings += on_cpu
    if proxy == "python":
        warnings.append(f"{PYTHON_PROXY_COST} {PYTHON_PROXY_FIX}")
    return {"degraded": _degraded(status, fleet, settings), "warnings": warnings} | status


async def _ask_for_proxy() -> str | None:
    """`haproxy` or `python`. None if Serve's controller is away, which must not keep the status from being given."""
    global _proxy
    if _proxy is None:
        with suppress(TimeoutError, RayError):
            async with asyncio.timeout(QUICK_S):
                answer = await asyncio.to_thread(ask_for_haproxy)
                _proxy = "haproxy" if await answer else "python"
    return _proxy


async def _cluster_has_gpus() -> bool:
    with suppress(TimeoutError, RayError):
        resources = await asyncio.wait_for(asyncio.to_thread(ray.cluster_resources), QUICK_S)
        return bool(resources.get("GPU"))
    return False


def _degraded(status: dict[str, Any], fleet: Fleet, settings: Settings) -> list[str]:
    found = [f"replica {part['id']}: {problem}" for part in status["replicas"] for problem in part["problems"]]
    found += [f"shard on {part['node'][:12]}: {problem}" for part in status["shards"] for problem in part["problems"]]
    for shard in status["shards"]:
        if time.time() - (shard.get("disk", {}).get("last_corrupt_at") or 0) < _LATELY_S:
            found.append(f"shard on {shard['node'][:12]}: corrupt chunks were found on its drives in the last minute")
    found += [f"index: {problem}" for problem in status["index"]["problems"]]
    found += [f"supervisor: {fleet.supervisor_error}"] if fleet.supervisor_error else []
    for backend in fleet.backends:
        if (running := len(backend.roster.candidates)) < backend.least_replicas:
            found.append(f"{backend.names[0]}: {running} of {backend.least_replicas} replicas are running")
    gateways = 1 + sum(isinstance(owner.info, GatewayInfo) for owner in fleet.mirror.owners.values())
    return found + [f"{gateways} of {settings.gateways} gateways are running"] * (gateways < settings.gateways)


def _totals(replicas: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "cached": {tier.value: sum(replica["cached"][tier] for replica in replicas) for tier in Tier},
        "missed": dict(sum((Counter(replica["missed"]) for replica in replicas), Counter[str]())),
        "prefill_saved_s": sum(replica["prefill_saved_s"] for replica in replicas),
    }


def _history(histories: list[dict[int, dict[str, int]]]) -> list[dict[str, int]]:
    steps: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for history in histories:
        for start, counts in history.items():
            steps[start].update(counts)
    now = int(time.time()) // STEP_S * STEP_S
    starts = range(now - (STEPS - 1) * STEP_S, now + 1, STEP_S)
    return [{"at": start} | {str(name): steps[start][name] for name in (*Tier, "computed")} for start in starts]


def _tenants(settings: Settings, shards: list[dict[str, Any]]) -> dict[str, dict[str, int]]:
    held = [{tier: shard[tier].pop("by_tenant") for tier in ("dram", "disk")} for shard in shards]
    return {
        name: {
            f"{tier}_bytes": sum(one[tier].get(tenant_tag(name).hex(), 0) for one in held) for tier in ("dram", "disk")
        }
        for name in dict.fromkeys(settings.caches.values())
    }
