"""The wheel, the sdist, and the commands that must work as soon as either is installed."""

import os
import re
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
IN_WHEEL = {
    "cache/kvgrid_cache": "kvgrid_cache",
    "router/kvgrid_router": "kvgrid_router",
    "platform/kvgrid": "kvgrid",
    "serve_configs": "kvgrid/serve_configs",
}


def files_in(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(directory)) for path in paths}


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """uv builds the wheel from the sdist, so whatever the wheel has, the sdist has too."""
    out = tmp_path_factory.mktemp("dist")
    command = [Path(sys.executable).with_name("uv"), "build", "--python", sys.executable, "--out-dir", out, ROOT]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return out


@pytest.fixture(scope="module")
def wheel(dist):
    with zipfile.ZipFile(dist / f"kvgrid-{VERSION}-py3-none-any.whl") as archive:
        yield archive


@pytest.fixture(scope="module")
def sdist(dist):
    with tarfile.open(dist / f"kvgrid-{VERSION}.tar.gz") as archive:
        return {name.partition("/")[2] for name in archive.getnames()}


def test_the_wheel_holds_the_packages_with_their_data_and_nothing_else(wheel):
    names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert names == {f"{target}/{name}" for source, target in IN_WHEEL.items() for name in files_in(ROOT / source)}
    assert {f"{package}/py.typed" for package in ("kvgrid", "kvgrid_cache", "kvgrid_router")} <= names
    assert {
        "kvgrid/tools/bench/page.html",
        "kvgrid/tools/bench/presets/chat-cpu.yaml",
        "kvgrid/serve_configs/cpu.yaml",
    } <= names


def test_the_wheel_states_its_licence_and_its_command(wheel):
    info = f"kvgrid-{VERSION}.dist-info"
    metadata = message_from_bytes(wheel.read(f"{info}/METADATA"))
    assert metadata["License-Expression"] == "Apache-2.0"
    assert "Typing :: Typed" in metadata.get_all("Classifier")
    assert b"Version 2.0, January 2004" in wheel.read(f"{info}/licenses/LICENSE")
    assert b"kvgrid = kvgrid.cli:main" in wheel.read(f"{info}/entry_points.txt")


def test_the_sdist_holds_only_what_builds_tests_and_explains_it(sdist):
    folders = {"benchmarks", "cache", "docs", "platform", "router", "scripts", "serve_configs", "tests"}
    files = {".gitignore", "LICENSE", "Makefile", "PKG-INFO", "README.md", "constraints.txt", "pyproject.toml"}
    assert {name.partition("/")[0] for name in sdist} == folders | files
    assert not [name for name in sdist if "/." in name or name.endswith(".pyc")]


def test_the_sdist_has_what_the_dockerfile_copies(sdist):
    lines = re.findall(r"^COPY (.+) \S+$", (ROOT / "serve_configs/kuberay/Dockerfile").read_text(), re.MULTILINE)
    assert lines
    assert set(" ".join(lines).split()) <= {name.partition("/")[0] for name in sdist}


def test_configs_come_from_the_wheel_when_that_is_installed(wheel, tmp_path):
    wheel.extractall(tmp_path / "site")
    (tmp_path / "site/kvgrid/serve_configs/marker").touch()
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-m", "kvgrid", "configs", "out"], cwd=tmp_path, env=environment, check=True)
    assert files_in(tmp_path / "out") == files_in(tmp_path / "site/kvgrid/serve_configs")


def test_configs_copies_every_file_and_overwrites_none(kvgrid, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / "cpu.yaml").write_text("mine")
    (out / "gpu.yaml").symlink_to(tmp_path / "absent")
    status, printed = kvgrid("configs", "out")
    assert status == 0
    assert re.findall(r"kept +(\S+)", printed) == ["out/cpu.yaml", "out/gpu.yaml"]
    assert (out / "cpu.yaml").read_text() == "mine"
    assert not (tmp_path / "absent").exists()
    for name in files_in(ROOT / "serve_configs") - {"cpu.yaml", "gpu.yaml"}:
        assert (out / name).read_bytes() == (ROOT / "serve_configs" / name).read_bytes()


def test_configs_names_a_directory_that_it_cannot_write(complaint, tmp_path):
    (tmp_path / "file").touch()
    assert "Cannot write file/" in complaint("configs", "file")


def test_version_is_that_of_the_package(kvgrid):
    assert kvgrid("--version") == (0, f"kvgrid {VERSION}\n")


def test_help_imports_nothing_heavy():
    heavy = {"vllm", "torch", "ray", "transformers", "numpy", "pydantic", "fastapi", "httpx", "aiohttp", "redis"}
    command = [sys.executable, "-X", "importtime", "-m", "kvgrid", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)[\w.]*$", result.stderr, re.MULTILINE))
    assert "typer" in imported
    assert not imported & (heavy | {"huggingface_hub", "tokenizers", "nixl"})
