"""Converts a `runtime_env`, of a model or of an application."""

from kvgrid.config.serve_options import REQUIRED_VARIABLES
from kvgrid.tools.convert.cache import CacheSection
from kvgrid.tools.convert.fields import Fields
from kvgrid_cache.types.json import JsonObject

_RAY_LLM_PREFIXES = ("RAY_SERVE_LLM_", "RAYLLM_", "VLLM_RAY_")
_REASONS = {
    "PYTHONHASHSEED": "kvgrid's keys are the same in every process without it.",
    "VLLM_API_KEY": "It would not guard kvgrid. Set KVGRID_API_KEY on every node.",
}


def convert_runtime_env(runtime_env: Fields, cache: CacheSection) -> JsonObject:
    variables = runtime_env.section("env_vars")
    cache.take_lmcache_variables(variables)
    for name, value in list(variables.left.items()):
        if name.startswith(_RAY_LLM_PREFIXES):
            variables.drop(name, "Only Ray Serve LLM and vLLM's Ray executor read it, and kvgrid uses neither.")
        elif name in _REASONS:
            variables.drop(name, _REASONS[name])
        elif REQUIRED_VARIABLES.get(name, value) != value:
            variables.drop(name, f"kvgrid needs it to be {REQUIRED_VARIABLES[name]}.")
    return runtime_env.left | ({"env_vars": variables.left} if variables.left else {})


def merge_runtime_envs(*runtime_envs: JsonObject) -> JsonObject:
    """A later one's keys replace an earlier one's, but their variables are merged."""
    merged: JsonObject = {}
    variables: JsonObject = {}
    for runtime_env in runtime_envs:
        merged |= runtime_env
        variables |= runtime_env.get("env_vars", {})
    merged.pop("env_vars", None)
    return merged | ({"env_vars": variables} if variables else {})
