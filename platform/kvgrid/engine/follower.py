"""What a replica asks of its engine's other nodes. Importing this module does not import vLLM."""

from pathlib import Path
from typing import NamedTuple, Protocol

from kvgrid.engine.connector.options import ConnectorOptions
from kvgrid.weights import UnknownWeights
from kvgrid_cache.types.handshake import Endpoint


class NodeOrder(NamedTuple):
    """What the replica has decided for one of the other nodes."""

    arguments: dict[str, object]
    """vLLM's arguments that say which node this is, and where the nodes meet."""
    options: ConnectorOptions | None
    """None if the engine has no connector of kvgrid's."""


class Follower(Protocol):
    """One of the other nodes, as `launch` sees it from the replica's event loop."""

    @property
    def shard_socket(self) -> str:
        """How the processes on that node reach its shard."""

    @property
    def bridge(self) -> Endpoint:
        """How the processes on other nodes do."""

    async def start(self, order: NodeOrder) -> None:
        """Starts vLLM there, and returns at once."""

    async def model_digest(self, memo_directory: Path | None) -> str | UnknownWeights:
        """What that node has loaded, or why that is not known. Call it once the engine has started."""
