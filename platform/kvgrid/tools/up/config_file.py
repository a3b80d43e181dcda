"""Reads the file given to a command: a Serve config, a RayService, or just the application's arguments."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from kvgrid.cluster.ray_compat import export_env_vars
from kvgrid.config.manifests import SERVE_CONFIG_KEY, is_manifest, mappings_in, member, ray_services, serve_config_of
from kvgrid.config.ray_llm_keys import APPLICATION_KEYS, CONVERT
from kvgrid.config.yaml_file import read_documents
from kvgrid.tools.up.order import APP_NAME
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

_MAX_PORT = 65535
_SERVE_DEFAULT_NAME = "default"


class ConfigFile(NamedTuple):
    """What `kvgrid up` takes from a config file."""

    arguments: JsonObject
    """The application's arguments, not yet checked."""
    port: int | None = None
    variables: Mapping[str, str] = {}
    """The `env_vars` of Serve's controller and of the application."""
    unused: Sequence[str] = ()
    """The other keys of the application's `runtime_env`."""
    serve_config: JsonObject | None = None
    """None if the file has only the arguments."""
    ray_service: JsonObject | None = None
    """The manifest that holds `serve_config`."""
    application_name: str = APP_NAME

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
    content, ray_service = _find_config(read_documents(path), path)
    if ray_service is None and "applications" not in content:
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
        serve_config=content,
        ray_service=ray_service,
        application_name=str(application.get("name", _SERVE_DEFAULT_NAME)),
    )


def _find_config(documents: list[object], path: Path) -> tuple[JsonObject, JsonObject | None]:
    """The one config among the file's documents, and the RayService that holds it, if one does."""
    found: list[tuple[JsonObject, JsonObject | None]] = []
    found += [(document, None) for document in mappings_in(documents) if not is_manifest(document)]
    for ray_service in ray_services(documents):
        if (serve_config := serve_config_of(ray_service, path)) is not None:
            found.append((serve_config, ray_service))
    if not found and any(map(is_manifest, documents)):
        raise SetupError(f"{path} holds no Serve config: it has no RayService with spec.{SERVE_CONFIG_KEY}.")
    if not found:
        raise SetupError(f"{path} must hold a mapping: a Serve config, or keys such as `models` and `cache`.")
    ours = [(content, holder) for content, holder in found if _is_ours(content)]
    if len(ours) > 1:
        raise SetupError(f"{path} holds {len(ours)} configs, in separate YAML documents. Give one at a time.")
    return (ours or found)[0]


def _is_ours(content: JsonObject) -> bool:
    """Only a Serve config can be another application's."""
    return "applications" not in content or bool(_our_applications(content))


def _our_applications(serve_config: JsonObject) -> list[JsonObject]:
    applications = mappings_in(serve_config.get("applications"))
    return [app for app in applications if str(app.get("import_path")).startswith("kvgrid.app")]


def _find_application(serve_config: JsonObject, path: Path) -> JsonObject:
    ours = _our_applications(serve_config)
    applications = mappings_in(serve_config.get("applications"))
    if not ours and any(member(app, "args", key) for app in applications for key in APPLICATION_KEYS):
        raise SetupError(f"{path} is for Ray Serve LLM, and has no kvgrid application. {CONVERT}.")
    if len(ours) != 1 or not isinstance(ours[0].get("args"), dict):
        raise SetupError(f"{path} must have one application with `import_path: kvgrid.app:build` and `args`.")
    return ours[0]


def _find_port(serve_config: JsonObject, path: Path) -> int | None:
    http_options = serve_config.get("http_options") or {}
    if not isinstance(http_options, dict):
        raise SetupError(f"{path}: http_options must be a mapping of keys to values.")
    port = http_options.get("port")
    if port is None:
        return None
    if isinstance(port, str) and port.isdecimal():  # Ray takes a number in quotes, as templates often write it
        port = int(port)
    if type(port) is not int or not 1 <= port <= _MAX_PORT:
        raise SetupError(f"{path}: http_options.port must be a number from 1 to {_MAX_PORT}.")
    return port


def _runtime_env(options: object, path: Path) -> _RuntimeEnv:
    try:
        return _RayOptions.model_validate(options).runtime_env
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(str(part) for part in problem["loc"])
        raise SetupError(f"{path}: {key}: {problem['msg']}") from None
