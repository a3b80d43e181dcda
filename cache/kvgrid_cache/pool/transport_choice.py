"""Opens the transports that the setting `cache.transport` asks for."""

import logging
from typing import Literal

from kvgrid_cache.dram.arena import Arena
from kvgrid_cache.pool.nixl_transport import NixlTransport
from kvgrid_cache.pool.tcp_transport import TcpTransport
from kvgrid_cache.pool.transport import RayTransport, Transport, TransportError
from kvgrid_cache.tasks import Background
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.handshake import ray_uses_tls

TransportSetting = Literal["tcp", "ray", "nixl", "auto"]
TRIED_IN_ORDER: dict[TransportSetting, tuple[str, ...]] = {
    "tcp": ("tcp", "ray"),
    "ray": ("ray",),
    "nixl": ("nixl",),
    "auto": ("nixl", "tcp", "ray"),
}
logger = logging.getLogger(__name__)


class Transports:
    """One shard's open transports. It serves fetches by any of them, and fetches by those that the setting names."""

    def __init__(self, setting: TransportSetting, arena: Arena, host: str, background: Background) -> None:
        """`host` is the only address that the TCP transport listens on. Close `background` before these."""
        self.nixl_error: str | None = None
        """Why `auto` could not use NIXL."""
        wanted = TRIED_IN_ORDER[setting]
        preferred_first: list[Transport] = []
        if "nixl" in wanted:
            try:
                preferred_first.append(NixlTransport(arena))
            except TransportError as error:
                if setting == "nixl":
                    raise SetupError(f"cache.transport is nixl, but {error}.") from error
                logger.warning("Not using NIXL between nodes: %s", error)
                self.nixl_error = str(error)
        if "tcp" in wanted and ray_uses_tls():
            logger.warning("Using Ray objects in place of TCP streams, because only they are encrypted (RAY_USE_TLS)")
        elif "tcp" in wanted:
            preferred_first.append(TcpTransport(arena, host, background))
        preferred_first.append(RayTransport(arena))
        self.by_name = {transport.name: transport for transport in preferred_first}
        self.for_fetching = [transport for transport in preferred_first if transport.name in wanted]

    def close(self) -> None:
        for transport in self.by_name.values():
            transport.close()
