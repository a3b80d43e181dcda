"""Puts /cache/status together from what the replicas and shards say."""

import asyncio
import time
from collections import Counter
from contextlib import suppress

import ray
from ray.exceptions import RayError

from kvgrid.cluster.overview import Overview
from kvgrid.cluster.ray_compat import ask_for_haproxy, head_node_resources
from kvgrid.cluster.serve_proxy import PYTHON_PROXY_COST, PYTHON_PROXY_FIX
from kvgrid.config.settings import Settings
from kvgrid.gateway.admin.answers import IndexStatus, Proxy, ReplicaEntry, ShardEntry, StatusAnswer, TenantUsage
from kvgrid.gateway.admin.fleet import QUERY_TIMEOUT_S, Fleet
from kvgrid.gateway.admin.status_warnings import (
    device_warnings,
    drain_warnings,
    gateway_warnings,
    tier_warnings,
    transport_warnings,
)
from kvgrid.gateway.admin.usage import history, usage_status
from kvgrid.gateway.pool_split import describe_split, short_node_id
from kvgrid.gateway.usage.book import UsageBook
from kvgrid.replica.status import ReplicaStatus, TokenTotals
from kvgrid_cache.index.feed import GatewayInfo
from kvgrid_cache.named_actor import ask_head
from kvgrid_cache.types.chunk import Tier
from kvgrid_cache.types.keys import tenant_tag
from kvgrid_cache.types.status import ShardStatus

_RECENT_CORRUPTION_S = 60
_proxy: Proxy | None = None
"""Set once Serve has answered. It cannot change while the cluster runs."""


async def gather_status(fleet: Fleet, settings: Settings, usage: UsageBook) -> StatusAnswer:
    replicas, shards, proxy, usage_problems, overview = await asyncio.gather(
        fleet.ask_replicas(lambda replica: replica.status(), QUERY_TIMEOUT_S),
        fleet.ask_shards(lambda shard: shard.status(), QUERY_TIMEOUT_S),
        _ask_for_proxy(),
        _refresh_usage(usage),
        _ask_for_overview(fleet),
    )
    replica_entries: list[ReplicaEntry] = [*replicas.answers, *replicas.failures]
    replica_entries.sort(key=lambda replica: replica["id"])
    shard_entries: list[ShardEntry] = [*shards.answers, *shards.failures]
    shard_entries.sort(key=lambda shard: shard["node"])
    index = IndexStatus(
        kind="redis" if settings.redis_url else "embedded",
        chunks=len(fleet.mirror),
        lag_s=fleet.mirror.lag_s,
        problems=[fleet.mirror.error] if fleet.mirror.error else [],
    )
    splits = (describe_split(backend.name, backend.replicas.roster) for backend in fleet.backends)
    warnings = [split for split in splits if split is not None]
    warnings += await _warnings(replicas.answers, shards.answers, proxy, settings)
    warnings += gateway_warnings(_gateway_nodes(fleet), replicas.answers)
    problems = _reported_problems(replica_entries, shard_entries, index) + _missing_processes(fleet, settings)
    status = StatusAnswer(
        degraded=problems + usage_problems,
        warnings=warnings,
        replicas=replica_entries,
        shards=shard_entries,
        index=index,
        proxy=proxy,
        reuses_tokens={backend.name: backend.renderer.reuses_tokens for backend in fleet.backends},
        totals=_totals(replicas.answers),
        usage=usage_status(usage.last_total),
        history=history(usage.last_total),
        tenants=_tenants(settings, shards.answers),
        pins={name: until for shard in shards.answers for name, until in shard["pins"].items()},
        **overview,
    )
    _remove_summed_members(replicas.answers, shards.answers)
    return status


async def _refresh_usage(usage: UsageBook) -> list[str]:
    """Returns the problem, if there is one. The status then has the last totals that were read."""
    try:
        async with asyncio.timeout(QUERY_TIMEOUT_S):
            await usage.total()
    except (ConnectionError, TimeoutError) as error:
        return [f"usage: {str(error) or 'the totals could not be read in time'}"]
    return []


async def _ask_for_overview(fleet: Fleet) -> Overview:
    """Empty if the supervisor is away, which the status reports elsewhere."""
    with suppress(ConnectionError):
        return await fleet.supervisor.within(QUERY_TIMEOUT_S).overview()
    return Overview(nodes=[], pin_details={})


async def _ask_for_proxy() -> Proxy | None:
    """None if Serve's controller is away. The status is then given without the proxy."""
    global _proxy
    if _proxy is None:
        with suppress(TimeoutError, RayError):
            async with asyncio.timeout(QUERY_TIMEOUT_S):
                runs_haproxy = await ask_head(ask_for_haproxy)
                _proxy = "haproxy" if await runs_haproxy else "python"
    return _proxy


async def _warnings(
    replicas: list[ReplicaStatus], shards: list[ShardStatus], proxy: Proxy | None, settings: Settings
) -> list[str]:
    warnings = list(tier_warnings(replicas, shards, settings.cache.copies))
    warnings += drain_warnings(shards)
    warnings += transport_warnings(shards)
    left_on_cpu = list(device_warnings(replicas, settings))
    if left_on_cpu and await _cluster_has_gpus():
        warnings += left_on_cpu
    if proxy == "python":
        warnings.append(f"{PYTHON_PROXY_COST} {PYTHON_PROXY_FIX}")
    return warnings


async def _cluster_has_gpus() -> bool:
    with suppress(TimeoutError, RayError):
        async with asyncio.timeout(QUERY_TIMEOUT_S):
            resources = await ask_head(ray.cluster_resources)
        return bool(resources.get("GPU"))
    return False


def _reported_problems(replicas: list[ReplicaEntry], shards: list[ShardEntry], index: IndexStatus) -> list[str]:
    found = []
    for replica in replicas:
        found += [f"replica {replica['id']}: {problem}" for problem in replica["problems"]]
    for shard in shards:
        found += [f"shard on {short_node_id(shard['node'])}: {problem}" for problem in shard["problems"]]
    for shard in shards:
        if "disk" not in shard:
            continue
        last_corrupt_at = shard["disk"].get("last_corrupt_at") or 0
        if time.time() - last_corrupt_at < _RECENT_CORRUPTION_S:
            node = short_node_id(shard["node"])
            found.append(f"shard on {node}: corrupt chunks were found on its drives in the last minute")
    found += [f"index: {problem}" for problem in index["problems"]]
    return found


def _missing_processes(fleet: Fleet, settings: Settings) -> list[str]:
    found = []
    if fleet.supervisor_error:
        found.append(f"supervisor: {fleet.supervisor_error}")
    for backend in fleet.backends:
        running = len(backend.replicas.running)
        if running < backend.least_replicas:
            found.append(f"{backend.name}: {running} of {backend.least_replicas} replicas are running")
    other_gateways = sum(isinstance(owner.info, GatewayInfo) for owner in fleet.mirror.owners.values())
    gateways = other_gateways + 1  # a gateway's mirror leaves out the gateway itself
    if gateways < settings.gateways:
        found.append(f"{gateways} of {settings.gateways} gateways are running")
    return found


def _gateway_nodes(fleet: Fleet) -> list[str | None]:
    """The node of each gateway. Empty if there is only one, or if all must run on the head, as on loopback."""
    others = [owner.info.node for owner in fleet.mirror.owners.values() if isinstance(owner.info, GatewayInfo)]
    if not others:
        return []
    context = ray.get_runtime_context()
    if head_node_resources().keys() <= context.get_assigned_resources().keys():
        return []
    return [context.get_node_id(), *others]


def _totals(replicas: list[ReplicaStatus]) -> TokenTotals:
    missed: Counter[str] = Counter()
    for replica in replicas:
        missed += Counter(replica["missed"])
    return TokenTotals(
        cached={tier.value: sum(replica["cached"][tier] for replica in replicas) for tier in Tier},
        missed=dict(missed),
        prefill_saved_s=sum(replica["prefill_saved_s"] for replica in replicas),
    )


def _tenants(settings: Settings, shards: list[ShardStatus]) -> dict[str, TenantUsage]:
    """A tenant that shares another's cache is not listed."""
    usage = {}
    for name in settings.caches.values():
        tag = tenant_tag(name).hex()
        usage[name] = TenantUsage(
            dram_bytes=sum(shard["dram"]["by_tenant"].get(tag, 0) for shard in shards),
            disk_bytes=sum(shard["disk"]["by_tenant"].get(tag, 0) for shard in shards),
        )
    return usage


def _remove_summed_members(replicas: list[ReplicaStatus], shards: list[ShardStatus]) -> None:
    """The answer gives these members once for the whole cluster, and not in each entry."""
    for replica in replicas:
        replica.pop("history", None)
    for shard in shards:  # a shard always reports these, so `ShardStatus` requires them
        del shard["pins"]  # type: ignore[misc]
        del shard["dram"]["by_tenant"]  # type: ignore[misc]
        del shard["disk"]["by_tenant"]  # type: ignore[misc]
