"""The hardware and versions that a stage runs on, and the environment in which it finds this checkout."""

import os
import subprocess
import tomllib
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from kvgrid.tools.bench.hardware import describe_hardware
from kvgrid_cache.types.json import JsonObject

REPOSITORY = Path(__file__).resolve().parents[2]
_SOURCE_ROOTS = (REPOSITORY / "cache", REPOSITORY / "router", REPOSITORY / "platform", REPOSITORY)


def describe_machine() -> JsonObject:
    return {
        **describe_hardware(),
        "driver": _first_line(["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]),
        "torch": version("torch"),
        "kvgrid": _project_version(),
        "commit": _first_line(["git", "describe", "--always", "--dirty"]),
    }


def stage_environment(scratch: Path) -> dict[str, str]:
    """Runs this checkout's code, installed or not, with no network, and keeps temporary files in `scratch`."""
    paths = [str(root) for root in _SOURCE_ROOTS]
    if not _is_installed():
        paths.append(str(_write_metadata(scratch / "site")))
    if inherited := os.environ.get("PYTHONPATH"):
        paths.append(inherited)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KVGRID_")}
    return environment | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "TMPDIR": str(scratch),
    }


def _is_installed() -> bool:
    try:
        version("kvgrid")
    except PackageNotFoundError:
        return False
    return True


def _write_metadata(site: Path) -> Path:
    """kvgrid asks `importlib.metadata` for its own version, which a bare checkout cannot answer."""
    folder = site / f"kvgrid-{_project_version()}.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: kvgrid\nVersion: {_project_version()}\n")
    return site


def _project_version() -> str:
    return str(tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"])


def _first_line(command: list[str]) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        finished = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=True, timeout=60)
        return finished.stdout.partition("\n")[0]
    return None
