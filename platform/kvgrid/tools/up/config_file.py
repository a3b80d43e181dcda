"""Reads the file given to `kvgrid up`: a Serve config, or just the application's arguments."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from kvgrid.config.yaml_file import read_yaml
from kvgrid_cache.types.errors import SetupError


class ConfigFile(NamedTuple):
    """What `kvgrid up` takes from a config file."""

    arguments: dict[str, Any]
    port: int | None = None
    variables: Mapping[str, str] = {}
    """The `env_vars` of Serve's controller and of the application."""
    unused: Sequence[str] = ()
    """The other keys of the application's `runtime_env`."""

    @contextmanager
    def exported(self) -> Iterator[None]:
        """Puts the variables into this process's environment as Ray would, which expands `${NAME}` in them."""
        before = dict(os.environ)
        if self.variables:
            from ray._private.utils import update_envs

            update_envs(dict(self.variables))
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)


class _RuntimeEnv(BaseModel, extra="allow"):
    env_vars: dict[str, str] = {}


class _RayOptions(BaseModel):
    runtime_env: _RuntimeEnv = _RuntimeEnv()


def read_config(path: Path) -> ConfigFile:
    content = read_yaml(path)
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a mapping: a Serve config, or keys such as `models` and `cache`.")
    if "applications" not in content:
        return ConfigFile(content)
    listed = content["applications"] if isinstance(content["applications"], list) else []
    ours = [app for app in listed if isinstance(app, dict) and str(app.get("import_path")).startswith("kvgrid.app")]
    if len(ours) != 1 or not isinstance(ours[0].get("args"), dict):
        raise SetupError(f"{path} must have one application with `import_path: kvgrid.app:build` and `args`.")
    http = content.get("http_options")
    port = http.get("port") if isinstance(http, dict) else None
    if port is not None and not (isinstance(port, int) and 0 < port < 65536):
        raise SetupError(f"{path}: http_options.port must be a number from 1 to 65535.")
    try:
        controller = _RayOptions.model_validate(content.get("controller_options") or {}).runtime_env
        application = _RayOptions.model_validate(ours[0]).runtime_env
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(f"{path}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    variables = controller.env_vars | application.env_vars
    return ConfigFile(ours[0]["args"], port, variables, sorted(application.model_extra or ()))
