"""Reads the file given to `kvgrid up`: a Serve config, or just the application's arguments."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml

from kvgrid_cache.errors import SetupError


class ConfigFile(NamedTuple):
    arguments: dict[str, Any]
    port: int | None = None


class _StrictLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:  # YAML would silently keep the last
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_config(path: Path) -> ConfigFile:
    try:
        content = yaml.load(path.read_bytes(), _StrictLoader)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SetupError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise SetupError(f"{path} is not text in UTF-8, or in UTF-16 with a byte order mark.") from None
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
