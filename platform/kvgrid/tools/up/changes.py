"""Turns the config of a running `kvgrid up` into the order for its next deployment."""

import os
from dataclasses import replace
from typing import NamedTuple

from kvgrid.cluster.model_variables import model_variables
from kvgrid.config.settings import ModelSettings, Settings
from kvgrid.gateway.access import check_keys
from kvgrid.gateway.live_settings import KeyVariables, key_variable_names
from kvgrid.paced.pace import read_pace
from kvgrid.tools.up.order import DeployOrder
from kvgrid.tools.up.preflight import check_change
from kvgrid.tools.up.source import Config, ConfigSource
from kvgrid.weights import fetch_model
from kvgrid_cache.types.errors import SetupError

_READ_AT_START = ("RAY_", "CUDA_VISIBLE_DEVICES", "HOME")
"""How the names of those variables start that Ray's own processes read."""
_RESTART = "Stop kvgrid up and start it again."


class Change(NamedTuple):
    """A config, and the order that deploys it."""

    config: Config
    order: DeployOrder

    @property
    def settings(self) -> Settings:
        return Settings.parse(self.order.arguments)


def read_change(source: ConfigSource, first: Change, current: Change) -> Change:
    """Reads the file again. Raises `SetupError` if it is bad, or asks for what only a new start can do.

    `first` is what `kvgrid up` started with, and `current` what it serves.
    """
    if source.path is None:
        raise SetupError("This kvgrid up has no config file. Start it as `kvgrid up FILE`.")
    running = current.settings
    with source.read() as config:
        source.refuse_hidden_changes(current.config, config)
        if config.file.port != first.config.file.port:
            raise SetupError(f"http_options.port cannot change while it serves. {_RESTART}")
        if read_pace(config.settings.models[0].model) != read_pace(running.models[0].model):
            raise SetupError(f"The simulated GPU cannot change while it serves. {_RESTART}")
        settings = _with_own_choices(config, first, running)
        KeyVariables.find(key_variable_names(settings), config.file.variables)  # refuses one that has come out empty
        check_keys(settings, os.environ)
        variables = _changed_variables(first.config, config)
        check_change(running, settings, source.nodes)
        known = [(model.model, model.engine_args) for model in running.models]
        for model in settings.models:
            if (model.model, model.engine_args) not in known:
                with model_variables(model):
                    fetch_model(model, weights=True)
    return Change(config, replace(first.order, arguments=settings.model_dump(), changed_variables=variables))


def _with_own_choices(config: Config, first: Change, running: Settings) -> Settings:
    """Keeps what `kvgrid up` has chosen for itself: its private Redis, its admin key, and its spread of replicas."""
    choices = {}
    for key in ("redis_url", "admin_key"):
        if getattr(config.settings, key) is None and getattr(first.config.settings, key) is None:
            choices[key] = first.order.arguments[key]
    given = config.file.arguments.get("models", [])
    models = list(config.settings.models)
    for position, entry in enumerate(given):
        if entry.get("max_replicas_per_node") is None:
            models[position] = _with_same_spread(models[position], running)
    return config.settings.model_copy(update=choices | {"models": models})


def _with_same_spread(model: ModelSettings, running: Settings) -> ModelSettings:
    """Serve restarts a model whose `max_replicas_per_node` changes. So a limit stays for as long as it leaves room."""
    before = next((other for other in running.models if other.names[0] == model.names[0]), None)
    if before is None:
        return model
    limit, needed = before.max_replicas_per_node, model.max_replicas_per_node
    if limit is None or (needed is not None and needed <= limit):
        return model.model_copy(update={"max_replicas_per_node": limit})
    return model


def _changed_variables(first: Config, config: Config) -> dict[str, str]:
    """The nodes keep the environment that they started with. A `runtime_env` can add to that, but remove nothing."""
    changed = {name: value for name, value in config.environment.items() if first.environment.get(name) != value}
    for name in sorted(first.environment.keys() - config.environment.keys()):
        if name in key_variable_names(config.settings):
            changed[name] = ""
        elif name not in key_variable_names(first.settings):
            raise SetupError(f"The variable {name} cannot be removed while it serves. {_RESTART}")
    for name in changed:
        if name.startswith(_READ_AT_START):
            raise SetupError(f"The variable {name} cannot change while it serves. {_RESTART}")
    return changed
