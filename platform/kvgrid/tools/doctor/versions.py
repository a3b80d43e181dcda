"""Checks what is installed, from package metadata alone: importing vLLM would take 20 s."""

import platform
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, metadata, requires, version

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from kvgrid.engine.environment import check_vllm_version
from kvgrid.tools.doctor.findings import Finding, failure, ok, warning
from kvgrid_cache.types.errors import SetupError


def check_versions() -> Iterator[Finding]:
    python, supported = platform.python_version(), metadata("kvgrid")["Requires-Python"]
    if SpecifierSet(supported).contains(python.rstrip("+"), prereleases=True):
        yield ok("python", python)
    else:
        yield failure("python", f"{python} is not supported.", f"Install kvgrid under Python {supported}.")
    yield ok("kvgrid", version("kvgrid"))
    try:
        check_vllm_version()
    except (SetupError, PackageNotFoundError):
        yield failure("vllm", *_mismatch("vllm"))
    else:
        yield ok("vllm", version("vllm"))
    yield ok("ray", version("ray")) if _fits("ray") else failure("ray", *_mismatch("ray"))


def check_nixl(transport: str) -> Finding:
    if _fits("nixl"):
        return ok("nixl", version("nixl"))
    found = _installed("nixl")
    if transport == "ray":
        return ok("nixl", f"{found or 'Not installed'}; `transport: ray` does not use it.")
    return (failure if transport == "nixl" and not found else warning)("nixl", *_mismatch("nixl"))


def _installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _requirement(package: str) -> Requirement:
    requirement = next(each for each in map(Requirement, requires("kvgrid") or ()) if each.name == package)
    requirement.marker = None
    return requirement


def _fits(package: str) -> bool:
    found = _installed(package)
    return found is not None and _requirement(package).specifier.contains(found, prereleases=True)


def _mismatch(package: str) -> tuple[str, str]:
    found = _installed(package)
    return f"{found} is not supported." if found else "Not installed.", f"pip install '{_requirement(package)}'"
