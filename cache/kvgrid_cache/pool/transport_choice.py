"""Opens the transports that the setting `cache.transport` asks for."""

import logging
from typing import Literal

from kvgrid_cache.dram.arena import Arena
from kvgrid_cache.pool.nixl_transport import NixlTransport
from kvgrid_cache.pool.transport import RayTransport, Transport, TransportError
from kvgrid_cache.types.errors import SetupError

TransportSetting = Literal["ray", "nixl", "auto"]
logger = logging.getLogger(__name__)


class Transports:
    """One shard's open transports. It serves fetches by any of them, and fetches by those that the setting names."""

    def __init__(self, setting: TransportSetting, arena: Arena) -> None:
        self.nixl_error: str | None = None
        """Why `auto` could not use NIXL."""
        preferred_first: list[Transport] = [RayTransport(arena)]
        if setting != "ray":
            try:
                preferred_first.insert(0, NixlTransport(arena))
            except TransportError as error:
                if setting == "nixl":
                    raise SetupError(f"cache.transport is nixl, but {error}.") from error
                logger.warning("Using Ray objects between nodes: %s", error)
                self.nixl_error = str(error)
        self.by_name = {transport.name: transport for transport in preferred_first}
        self.for_fetching = [transport for transport in preferred_first if setting in (transport.name, "auto")]

    def close(self) -> None:
        for transport in self.by_name.values():
            transport.close()
