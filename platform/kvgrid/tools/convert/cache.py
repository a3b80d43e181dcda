"""Converts the settings of LMCache, and of vLLM's own offloading, into the `cache` section."""

from contextlib import suppress
from pathlib import Path

from kvgrid.config.manifests import mappings_in, member
from kvgrid.config.yaml_file import read_yaml
from kvgrid.tools.convert.fields import Fields, Heading
from kvgrid.tools.convert.files import find_file
from kvgrid_cache.types.json import JsonObject

LMCACHE_PREFIX = "LMCACHE_"
_FILE_VARIABLE = "LMCACHE_CONFIG_FILE"
_SUBDIRECTORY = "kvgrid"
"""The other cache's files may still lie in its directory."""
_CHUNK_MULTIPLE = 16
_DRAM = (
    "That was for one {owner}. kvgrid has one DRAM tier on each node, which it sizes from the node's memory and "
    "reserves in /dev/shm at start. To choose the size, set cache.dram to {size} GiB times the {owner}s on a node."
)
_LMCACHE_REASONS = {
    "local_cpu": "kvgrid always keeps chunks in DRAM.",
    "save_decode_cache": "kvgrid always stores generated tokens too.",
    "enable_p2p": "kvgrid's nodes always read from each other.",
    "remote_url": "kvgrid pools the nodes' own DRAM and drives. For a folder or an S3 bucket, set cache.shared.",
    "enable_blending": "kvgrid reuses only exact prefixes.",
    "remote_serde": "kvgrid stores KV without loss.",
}


class CacheSection:
    """Gathers `cache` from all models, since they share it."""

    def __init__(self, folder: Path) -> None:
        """`folder` has the user's config."""
        self._folder = folder
        self.keys: JsonObject = {}

    def take_connector(self, engine: Fields) -> None:
        size = engine.left.get("kv_offloading_size")
        engine.drop("kv_offloading_size", _DRAM.format(owner="replica", size=size))
        engine.drop("kv_offloading_backend", "kvgrid's tiers take its place.")
        engine.drop("kv_events_config", "kvgrid's index takes the place of KV events.")
        extra = member(engine.left, "kv_transfer_config", "kv_connector_extra_config")
        for tier in mappings_in(member(extra, "secondary_tiers")):
            if tier.get("type") == "fs" and isinstance(tier.get("root_dir"), str):
                self._add_directory(tier["root_dir"], engine, "kv_transfer_config")
        engine.drop("kv_transfer_config", "kvgrid is the engine's KV connector, and does not read another's chunks.")

    def take_lmcache_variables(self, variables: Fields) -> None:
        names = [name for name in variables.left if name.startswith(LMCACHE_PREFIX)]
        if _FILE_VARIABLE not in names:
            self._take_lmcache(variables, {name: name.removeprefix(LMCACHE_PREFIX).lower() for name in names})
            return
        name = str(variables.take(_FILE_VARIABLE))
        for other in names:
            variables.drop(other, f"LMCache's settings come from {_FILE_VARIABLE} alone.")
        file = find_file(name, self._folder)
        if file is None:
            text = f"{name} is not on this machine. docs/migrating.md says what each of its keys becomes."
            variables.note(Heading.DROPPED, _FILE_VARIABLE, text)
            return
        settings = Fields(read_yaml(file), f"{name}:", variables.notes)
        self._take_lmcache(settings, {key: key for key in settings.left})

    def _take_lmcache(self, fields: Fields, settings: dict[str, str]) -> None:
        """`settings` maps the keys of `fields` to LMCache's names for them."""
        for key, setting in settings.items():
            value = str(fields.left[key])
            number = _number(value)
            if setting == "chunk_size" and number > 0 and number % _CHUNK_MULTIPLE == 0:
                self._set("chunk_tokens", int(number), fields, key)
            elif setting == "local_disk" and value.lower() not in ("", "none"):
                fields.take(key)
                for directory in value.split(","):
                    self._add_directory(directory.strip().removeprefix("file://"), fields, key)
            elif setting == "max_local_disk_size" and number > 0:
                self._set("disk", f"{number:f}".rstrip("0").rstrip(".") + "GiB", fields, key)
                fields.note(Heading.CHANGED, key, "That was for one GPU worker, and cache.disk is for a whole node.")
            elif setting == "max_local_cpu_size":
                fields.drop(key, _DRAM.format(owner="GPU worker", size=value))
            else:
                fields.drop(key, _LMCACHE_REASONS.get(setting, "kvgrid does not use LMCache."))

    def _set(self, name: str, value: object, fields: Fields, key: str) -> None:
        if self.keys.setdefault(name, value) == value:
            fields.take(key)
        else:
            fields.drop(key, f"All models share cache.{name}, which is {self.keys[name]}.")

    def _add_directory(self, directory: str, fields: Fields, key: str) -> None:
        path = str(Path(directory, _SUBDIRECTORY))
        directories = self.keys.setdefault("dirs", [])
        if path not in directories:
            directories.append(path)
            fields.note(Heading.CHANGED, key, f"kvgrid starts empty in {path}. Delete the old files beside it.")


def _number(text: str) -> float:
    """0 for what is not a number."""
    with suppress(ValueError):
        return float(text)
    return 0.0
