"""Converts a `runtime_env`, of a model or of an application."""

from kvgrid.config.serve_options import REQUIRED_VARIABLES
from kvgrid.config.settings import SERVER_VARIABLES
from kvgrid.tools.convert.cache import CacheSection
from kvgrid.tools.convert.fields import Fields, Heading
from kvgrid_cache.types.json import JsonObject

_RAY_LLM_PREFIXES = ("RAY_SERVE_LLM_", "RAYLLM_", "VLLM_RAY_")
_MOVED = {"VLLM_API_KEY": "KVGRID_API_KEY"} | {name: name for name in SERVER_VARIABLES}
"""The variables that only the application can have, with their names there."""


def convert_runtime_env(runtime_env: Fields, cache: CacheSection, server_variables: JsonObject) -> JsonObject:
    """The variables that are for the whole application go into `server_variables`."""
    variables = runtime_env.section("env_vars")
    cache.take_lmcache_variables(variables)
    variables.drop("PYTHONHASHSEED", "kvgrid's keys are the same in every process without it.")
    for name, value in list(variables.left.items()):
        if name.startswith(_RAY_LLM_PREFIXES):
            variables.drop(name, "Only Ray Serve LLM and vLLM's Ray executor read it, and kvgrid uses neither.")
        elif name in _MOVED:
            _move(name, variables, server_variables)
        elif REQUIRED_VARIABLES.get(name, value) != value:
            variables.drop(name, f"kvgrid needs it to be {REQUIRED_VARIABLES[name]}.")
    return runtime_env.left | ({"env_vars": variables.left} if variables.left else {})


def _move(name: str, variables: Fields, server_variables: JsonObject) -> None:
    value = variables.take(name)
    new_name = _MOVED[name]
    if value == "":
        variables.note(Heading.DROPPED, name, "It is empty.")
    elif server_variables.setdefault(new_name, value) == value:
        variables.note(Heading.CHANGED, name, f"It is now the application's {new_name}, and holds for every model.")
    else:
        variables.note(Heading.DROPPED, name, f"All models share one {new_name}. For more keys, add tenants.")


def merge_runtime_envs(*runtime_envs: JsonObject) -> JsonObject:
    """A later one's keys replace an earlier one's, but their variables are merged."""
    merged: JsonObject = {}
    variables: JsonObject = {}
    for runtime_env in runtime_envs:
        merged |= runtime_env
        variables |= runtime_env.get("env_vars", {})
    merged.pop("env_vars", None)
    return merged | ({"env_vars": variables} if variables else {})
