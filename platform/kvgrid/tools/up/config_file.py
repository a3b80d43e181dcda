"""Reads the file given to `kvgrid up`: a Serve config, or just the application's arguments."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from kvgrid.cluster.ray_compat import export_env_vars
from kvgrid.config.yaml_file import read_yaml
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

_MAX_PORT = 65535


class ConfigFile(NamedTuple):
    """What `kvgrid up` takes from a config file."""

    arguments: JsonObject
    """The application's arguments, not yet checked."""
    port: int | None = None
    variables: Mapping[str, str] = {}
    """The `env_vars` of Serve's controller and of the application."""
    unused: Sequence[str] = ()
    """The other keys of the application's `runtime_env`."""

    @contextmanager
    def exported(self) -> Iterator[None]:
        """Sets the variables in this process until the block ends. It expands `${NAME}` in them, as Ray would."""
        before = dict(os.environ)
        if self.variables:  # with none, Ray need not be imported
            export_env_vars(self.variables)
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)


class _RuntimeEnv(BaseModel, extra="allow"):
    """A Ray `runtime_env`. Its other keys are collected only to warn that they are not applied."""

    env_vars: dict[str, str] = {}


class _RayOptions(BaseModel):
    """A part of a Serve config that can have a `runtime_env`: an application, or `controller_options`."""

    runtime_env: _RuntimeEnv = _RuntimeEnv()


def read_config(path: Path) -> ConfigFile:
    content = read_yaml(path)
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a mapping: a Serve config, or keys such as `models` and `cache`.")
    if "applications" not in content:
        return ConfigFile(content)
    application = _find_application(content, path)
    port = _find_port(content, path)
    controller_env = _runtime_env(content.get("controller_options") or {}, path)
    application_env = _runtime_env(application, path)
    return ConfigFile(
        arguments=application["args"],
        port=port,
        variables=controller_env.env_vars | application_env.env_vars,
        unused=sorted(application_env.model_extra or ()),
    )


def _find_application(serve_config: JsonObject, path: Path) -> JsonObject:
    listed = serve_config["applications"]
    if not isinstance(listed, list):
        listed = []
    ours = [app for app in listed if isinstance(app, dict) and str(app.get("import_path")).startswith("kvgrid.app")]
    if len(ours) != 1 or not isinstance(ours[0].get("args"), dict):
        raise SetupError(f"{path} must have one application with `import_path: kvgrid.app:build` and `args`.")
    return ours[0]


def _find_port(serve_config: JsonObject, path: Path) -> int | None:
    http_options = serve_config.get("http_options")
    port = http_options.get("port") if isinstance(http_options, dict) else None
    if port is None:
        return None
    if not isinstance(port, int) or not 1 <= port <= _MAX_PORT:
        raise SetupError(f"{path}: http_options.port must be a number from 1 to {_MAX_PORT}.")
    return port


def _runtime_env(options: object, path: Path) -> _RuntimeEnv:
    try:
        return _RayOptions.model_validate(options).runtime_env
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(str(part) for part in problem["loc"])
        raise SetupError(f"{path}: {key}: {problem['msg']}") from None
