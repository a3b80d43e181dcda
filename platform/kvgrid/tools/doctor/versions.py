"""Checks what is installed, from package metadata alone: importing vLLM would take 20 s."""

import platform
from collections.abc import Callable, Iterator
from importlib.metadata import PackageNotFoundError, metadata, requires, version

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from kvgrid.engine.environment import check_vllm_version
from kvgrid.tools.doctor.findings import Finding, failure, ok, warning
from kvgrid.tools.doctor.network import uses_nixl
from kvgrid_cache.types.errors import SetupError


def check_versions() -> Iterator[Finding]:
    python = platform.python_version()
    supported = metadata("kvgrid")["Requires-Python"]
    if SpecifierSet(supported).contains(python.rstrip("+"), prereleases=True):
        yield ok("python", python)
    else:
        yield failure("python", f"{python} is not supported.", f"Install kvgrid under Python {supported}.")
    yield ok("kvgrid", version("kvgrid"))
    try:
        check_vllm_version()
    except (SetupError, PackageNotFoundError):
        yield _report_mismatch("vllm", failure)
    else:
        yield ok("vllm", version("vllm"))
    if _is_supported("ray"):
        yield ok("ray", version("ray"))
    else:
        yield _report_mismatch("ray", failure)


def check_nixl(transport: str) -> Finding:
    if _is_supported("nixl"):
        return ok("nixl", version("nixl"))
    found = _installed("nixl")
    if not uses_nixl(transport):
        return ok("nixl", f"{found or 'Not installed'}; `transport: {transport}` does not use it.")
    if transport == "nixl" and not found:
        return _report_mismatch("nixl", failure)
    return _report_mismatch("nixl", warning)


def _installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _requirement(package: str) -> Requirement:
    """What kvgrid requires of the package, in a form that `pip install` takes."""
    requirements = (Requirement(line) for line in requires("kvgrid") or ())
    requirement = next(each for each in requirements if each.name == package)
    requirement.marker = None
    return requirement


def _is_supported(package: str) -> bool:
    found = _installed(package)
    return found is not None and _requirement(package).specifier.contains(found, prereleases=True)


def _report_mismatch(package: str, report: Callable[[str, str, str], Finding]) -> Finding:
    found = _installed(package)
    message = f"{found} is not supported." if found else "Not installed."
    return report(package, message, f"pip install '{_requirement(package)}'")
