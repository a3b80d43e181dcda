"""Where the settings of `kvgrid up` come from. It reads them at the start, and again at each `kvgrid reload`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kvgrid.config.settings import DEFAULT_MODEL, Settings
from kvgrid.tools.up.config_file import ConfigFile, read_config
from kvgrid.tools.up.overrides import override
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

_KEY_VARIABLES = {"api_key": "KVGRID_API_KEY", "admin_key": "KVGRID_ADMIN_KEY"}


class Config(NamedTuple):
    """One reading of the config file."""

    file: ConfigFile
    settings: Settings
    """With the options laid over the file's."""
    environment: dict[str, str]
    """The environment that `kvgrid up` was started in, with the file's variables."""

    @property
    def warnings(self) -> list[str]:
        unused = "kvgrid up runs in this environment, and does not apply runtime_env.{}."
        return [*map(unused.format, self.file.unused), *self.settings.warnings]


@dataclass(frozen=True, kw_only=True, repr=False)
class ConfigSource:
    """The config file, and the options that override it. `override` describes them."""

    path: Path | None
    top: JsonObject
    cache: JsonObject
    model: JsonObject
    engine_flags: list[str]
    nodes: int
    drive_rate: str | None
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))

    @contextmanager
    def read(self) -> Iterator[Config]:
        """This process has the config's environment until the block ends. Raises `SetupError` for a bad config."""
        file = read_config(self.path) if self.path else ConfigFile({})
        with _environment(self.environment), file.exported():
            top = self._top_options(dict(os.environ))
            settings = override(
                file.arguments, top, self.cache, self.model, self.engine_flags, self.nodes, self.drive_rate
            )
            yield Config(file, settings.with_redis_from(os.environ), dict(os.environ))

    def refuse_hidden_changes(self, before: Config, after: Config) -> None:
        """Raises `SetupError` if a key that an option overrides has changed, since that would have no effect."""
        old, new = _without_options(before.file), _without_options(after.file)
        sections = [("", old, new, self._top_options(after.environment))]
        sections.append(("cache.", old["cache"], new["cache"], self.cache))
        model_options = self.model | {"autoscaling": self.model.get("replicas")}
        for position, (old_model, new_model) in enumerate(zip(old["models"], new["models"], strict=False)):
            sections.append((f"models.{position}.", old_model, new_model, model_options))
        for path, old_section, new_section, options in sections:
            for key, option in options.items():
                if option is not None and old_section.get(key) != new_section.get(key):
                    origin = "an option or a variable" if key in _KEY_VARIABLES else "an option"
                    raise SetupError(f"{path}{key} has changed, but kvgrid up has {origin} that overrides it.")
        for key, name in _KEY_VARIABLES.items():
            if self.top.get(key) and before.environment.get(name) != after.environment.get(name):
                raise SetupError(f"{name} has changed, but kvgrid up was started with a key that overrides it.")

    def _top_options(self, environment: dict[str, str]) -> JsonObject:
        keys = {key: self.top.get(key) or environment.get(name) or None for key, name in _KEY_VARIABLES.items()}
        return self.top | keys


def _without_options(file: ConfigFile) -> JsonObject:
    return Settings.parse({"models": [{"model": DEFAULT_MODEL}], **file.arguments}).model_dump()


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.clear()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
