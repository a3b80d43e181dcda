"""Checks how chunks would move between nodes. It reads sysfs alone: starting NIXL would open ports."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvgrid.config.settings import Settings
from kvgrid.tools.doctor.findings import Finding, ok, warning
from kvgrid_cache.types.handshake import ray_uses_tls

RDMA_DEVICES = Path("/sys/class/infiniband")
VERBS_DEVICES = Path("/dev/infiniband")
_BUNDLED_DRIVER = "mlx5"
"""NIXL's wheel has its own libibverbs with this provider alone. The system's providers do not bind to that library."""
_RDMA_TRANSPORTS = ("all", "ib", "rc", "dc", "ud")
"""The names in UCX_TLS that allow RDMA. Each also has variants, such as `rc_x`."""
_USE_TCP = "set cache.transport to tcp, which is faster than NIXL over TCP and has authentication"


class RdmaPort(NamedTuple):
    """A port whose link is up."""

    device: str
    number: str

    def __str__(self) -> str:
        return f"{self.device}:{self.number}"

    @property
    def driver(self) -> str:
        """Such as `mlx5_core`, `bnxt_en` or `ice`. A device with no hardware of its own gives its name."""
        link = RDMA_DEVICES / self.device / "device/driver"
        return link.resolve().name if link.exists() else self.device


class _Obstacle(NamedTuple):
    """Why NIXL would use TCP, and what would let it use RDMA."""

    cause: str
    fix: str


def uses_nixl(transport: str) -> bool:
    return transport in ("nixl", "auto")


def check_network(settings: Settings) -> Iterator[Finding]:
    yield _check_rdma(settings)
    if settings.cache.transport == "tcp" and settings.redis_url and ray_uses_tls():
        message = "With RAY_USE_TLS, chunks move as Ray objects, which are slower: kvgrid's TCP streams have no TLS."
        yield warning("transport", message, "Set cache.transport to ray to accept this.")


def active_rdma_ports() -> list[RdmaPort]:
    ports = []
    for state in sorted(RDMA_DEVICES.glob("*/ports/*/state")):
        with suppress(OSError):
            if state.read_text().strip().endswith(" ACTIVE"):
                device, _, number, _ = state.relative_to(RDMA_DEVICES).parts
                ports.append(RdmaPort(device, number))
    return ports


def _check_rdma(settings: Settings) -> Finding:
    transport = settings.cache.transport
    ports = active_rdma_ports()
    obstacle = _obstacle_to_rdma(ports)
    if obstacle is not None and uses_nixl(transport):
        return warning("rdma", f"{obstacle.cause}, so NIXL would use TCP.", f"{obstacle.fix}, or {_USE_TCP}.")
    if obstacle is not None:
        return ok("rdma", f"{obstacle.cause}; `transport: {transport}` needs no RDMA.")
    if not uses_nixl(transport) and settings.redis_url:
        message = f"Active, but not used by `transport: {transport}`: {_listed(ports)}."
        return warning("rdma", message, "Set cache.transport to auto.")
    return ok("rdma", f"Active: {_listed(ports)}.")


def _obstacle_to_rdma(ports: list[RdmaPort]) -> _Obstacle | None:
    devices = ", ".join(sorted(device.name for device in RDMA_DEVICES.glob("*")))
    if not devices:
        return _Obstacle("No device", "Load the adapter's RDMA driver")
    if not ports:
        return _Obstacle(f"No port of {devices} is active", "Bring a link up (`rdma link` lists them)")
    usable = [port for port in ports if port.driver.startswith(_BUNDLED_DRIVER)]
    if not usable:
        drivers = ", ".join(sorted({port.driver for port in ports}))
        cause = f"The libibverbs in NIXL's wheel drives only {_BUNDLED_DRIVER} adapters, and these use {drivers}"
        return _Obstacle(cause, "Build NIXL and UCX against this machine's rdma-core")
    if not any(os.access(path, os.R_OK | os.W_OK) for path in VERBS_DEVICES.glob("uverbs*")):
        fix = f"Load ib_uverbs and give this user or container {VERBS_DEVICES}"
        return _Obstacle(f"No device in {VERBS_DEVICES} can be opened", fix)
    if not any(_ucx_allows("UCX_NET_DEVICES", str(port), port.device) for port in usable):
        return _Obstacle(f"UCX_NET_DEVICES leaves out {_listed(usable)}", "Name such a port in it")
    if not _ucx_allows_rdma():
        return _Obstacle("UCX_TLS leaves out RDMA", "Unset it")
    return None


def _ucx_allows(variable: str, *names: str) -> bool:
    """UCX's lists name what is allowed or, after a leading `^`, what is not."""
    value = os.environ.get(variable) or "all"
    is_listed = not {"all", *names}.isdisjoint(value.removeprefix("^").split(","))
    return is_listed != value.startswith("^")


def _ucx_allows_rdma() -> bool:
    value = os.environ.get("UCX_TLS") or "all"
    if value.startswith("^"):
        return _ucx_allows("UCX_TLS", "ib")
    return any(name.partition("_")[0] in _RDMA_TRANSPORTS for name in value.split(","))


def _listed(ports: list[RdmaPort]) -> str:
    return ", ".join(map(str, ports))
