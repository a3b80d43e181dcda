"""The addresses on which a local cluster answers."""

from typing import NamedTuple

_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Listen(NamedTuple):
    """Where the server and Ray's dashboard listen."""

    host: str
    port: int
    dashboard_port: int | None
    """None if the dashboard is off."""

    @property
    def url(self) -> str:
        """How a client on this machine reaches the server."""
        host = _LOOPBACK_FOR_WILDCARD.get(self.host, self.host)
        if ":" in host:
            host = f"[{host}]"
        return f"http://{host}:{self.port}"
