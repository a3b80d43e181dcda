"""Which changes restart which processes. Serve replaces a deployment's replicas only when its version changes.

A version is a digest of all settings but those that are listed here. So a new setting restarts what might use it, until
someone makes it apply live and lists it. tests/platform/test_changes.py checks every setting.
"""

import hashlib
import json
from functools import cache
from importlib.metadata import version
from pathlib import Path

import kvgrid
import kvgrid_cache
import kvgrid_router
from kvgrid.config.settings import ModelSettings, Settings
from kvgrid_cache.types.json import JsonObject

_LIVE = {"api_key", "admin_key", "tenants", "limits", "responses", "routing", "gateways", "sort_tool_keys"}
"""Running gateways and shards apply these."""
_LIVE_IN_MODEL = {"replicas", "autoscaling", "max_ongoing_requests"}
_LIVE_IN_CACHE = {"scale_down"}
_GATEWAYS_ONLY = {"token_cache", "record_dir"}
_ENGINES_ONLY = {
    "device",
    "accelerator_type",
    "gpu_fraction",
    "threads",
    "node_selector",
    "max_replicas_per_node",
    "caching",
    "fair_scheduling",
}
"""The keys of a model that do not change how its requests are tokenised."""
_NOT_FOR_ENGINES = {
    "dirs",
    "disk",
    "daily_writes",
    "shared",
    "shared_size",
    "io_threads",
    "copies",
    "transport",
    "simulated_read_rate",
    "node_selector",
}
"""The keys of `cache` that concern the shards. A running engine follows its shard through a restart."""
_DIGEST_DIGITS = 20


def model_tag(model: ModelSettings) -> str:
    """The start of every version of a model's deployment. It stays for as long as the model's first name does."""
    return f"{_digest(model.names[0])}-"


def replica_version(settings: Settings, model: ModelSettings, runtime_env: JsonObject) -> str:
    """`runtime_env` is the application's, without its keys."""
    shared = settings.model_dump(exclude={"models", "cache", *_LIVE, *_GATEWAYS_ONLY})
    cache_settings = settings.cache.model_dump(exclude=_LIVE_IN_CACHE | _NOT_FOR_ENGINES)
    own = model.model_dump(exclude=_LIVE_IN_MODEL)
    return model_tag(model) + _digest(_code_digest(), runtime_env, shared, cache_settings, own)


def gateway_version(settings: Settings) -> str:
    """It covers the shards' settings too. A new gateway checks that a shard runs, and so Serve reports bad ones."""
    shared = settings.model_dump(exclude={"models", "cache", *_LIVE})
    cache_settings = settings.cache.model_dump(exclude=_LIVE_IN_CACHE)
    models = [model.model_dump(exclude=_LIVE_IN_MODEL | _ENGINES_ONLY) for model in settings.models]
    uses_rays_router = settings.routing == "prefix_affinity"  # a process keeps the first router that Serve gives it
    return _digest(_code_digest(), shared, cache_settings, models, uses_rays_router)


def _digest(*parts: object) -> str:
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_DIGITS]


@cache
def _code_digest() -> str:
    """It reads kvgrid's source, because two installations from git can differ and have one version number."""
    sources = hashlib.sha256()
    for package in (kvgrid, kvgrid_cache, kvgrid_router):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            sources.update(path.read_bytes())
    return _digest(version("kvgrid"), version("vllm"), sources.hexdigest())
