"""Reads the file given to `kvgrid up`: a Serve config, or just the application's arguments."""

from pathlib import Path
from typing import Any, NamedTuple

from kvgrid.yaml_file import read_yaml
from kvgrid_cache.errors import SetupError


class ConfigFile(NamedTuple):
    arguments: dict[str, Any]
    port: int | None = None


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
    return ConfigFile(ours[0]["args"], port)
