"""Separates a config's faults from the rest of it, so that one fault does not hide the others."""

from typing import NamedTuple, get_args, get_origin

from pydantic import ValidationError

from kvgrid.config.engine_flags import flag_problems, to_flags
from kvgrid.config.flag_names import flag_groups
from kvgrid.config.section import Section, list_problems
from kvgrid.config.settings import DEFAULT_MODEL, ModelSettings, Settings
from kvgrid_cache.types.json import JsonObject


class Usable(NamedTuple):
    """A config without the keys that are at fault."""

    arguments: JsonObject
    problems: list[str]


def separate(arguments: JsonObject) -> Usable:
    problems: list[str] = []
    data = _usable_children(Settings, arguments, "", problems)
    base: JsonObject = {"models": [{"model": DEFAULT_MODEL}]}
    models = data.get("models")
    if isinstance(models, list) and models:
        # Otherwise two models with one name would take all models out of the other checks.
        base["models"] = _with_distinct_names(models)
    kept = _usable_keys(Settings, data, base, "", problems)
    tenants = data.get("tenants")
    if isinstance(tenants, dict) and "tenants" not in kept:
        # A tenant refers to a name that does not exist. The tenants' keys can still be checked.
        unlinked = {name: tenant | {"models": None, "shares_with": None} for name, tenant in tenants.items()}
        kept = _usable_keys(Settings, {"tenants": unlinked}, kept, "", problems=[])
    return Usable(kept, problems)


def _with_distinct_names(models: list[JsonObject]) -> list[JsonObject]:
    result = []
    taken: set[str] = set()
    for position, entry in enumerate(models):
        model = ModelSettings.model_validate(entry)
        if not taken.isdisjoint(model.names):
            groups = flag_groups(model.engine_args)
            flags = [flag for name in groups if name != "--served-model-name" for flag in groups[name]]
            entry = entry | {"alias": f"models.{position}", "engine_args": flags}
        taken.update(model.names)
        result.append(entry)
    return result


def _usable_section(section: type[Section], data: object, path: str, problems: list[str]) -> JsonObject:
    """`path` ends with a dot. The section's problems are added to `problems`."""
    base: JsonObject = {"model": path.rstrip(".")} if section is ModelSettings else {}
    if not isinstance(data, dict):
        problems.append(f"{path.rstrip('.')}: must be a mapping of keys to values")
        return base
    problems += [f"{path}{key}: Field required" for key in base if key not in data]
    data = _usable_children(section, data, path, problems)
    if section is ModelSettings and "engine_args" in data:
        data["engine_args"] = _usable_flags(data["engine_args"], f"{path}engine_args", problems)
    return _usable_keys(section, data, base, path, problems)


def _usable_children(section: type[Section], data: JsonObject, path: str, problems: list[str]) -> JsonObject:
    """A copy of `data` in which each inner section is usable."""
    result = dict(data)
    for key, field in section.model_fields.items():
        container = get_origin(field.annotation)
        inner = get_args(field.annotation)[-1] if container in (list, dict) else field.annotation
        if key not in data or not isinstance(inner, type) or not issubclass(inner, Section):
            continue
        value = data[key]
        if section.is_empty_section(key, value):
            del result[key]
        elif container is None:
            result[key] = _usable_section(inner, value, f"{path}{key}.", problems)
        elif container is list and isinstance(value, list):
            result[key] = [_usable_section(inner, item, f"{path}{key}.{n}.", problems) for n, item in enumerate(value)]
        elif container is dict and isinstance(value, dict):
            result[key] = {n: _usable_section(inner, item, f"{path}{key}.{n}.", problems) for n, item in value.items()}
    return result


def _usable_keys(
    section: type[Section], data: JsonObject, base: JsonObject, path: str, problems: list[str]
) -> JsonObject:
    """Adds to `base` each key that leaves it valid. A key is declared after those that it needs."""
    kept = base
    in_order = [key for key in section.model_fields if key in data]
    for key in [*in_order, *(key for key in data if key not in in_order)]:
        try:
            section.model_validate(kept | {key: data[key]})
        except ValidationError as error:
            problems += list_problems(error, within=path.rstrip("."))
        else:
            kept = kept | {key: data[key]}
    return kept


def _usable_flags(engine_args: object, path: str, problems: list[str]) -> object:
    """Leaves out the flags that kvgrid refuses, so that vLLM can still be asked about the others."""
    try:
        flags = to_flags(engine_args)
    except ValueError:  # the model's own check reports it
        return engine_args
    if not isinstance(flags, list) or not all(isinstance(flag, str | int | float) for flag in flags):
        return engine_args
    kept: list[str] = []
    groups = flag_groups([str(flag) for flag in flags])
    for name in sorted(groups, key=lambda name: name == "--nnodes"):  # it depends on the parallel sizes
        found = list(flag_problems([*kept, *groups[name]], allow_connector=True))
        problems += [f"{path}: {problem}" for problem in found]
        if not found:
            kept += groups[name]
    return kept
