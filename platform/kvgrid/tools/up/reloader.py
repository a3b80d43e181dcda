"""The side of `kvgrid reload` that runs in `kvgrid up`."""

import select
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from kvgrid.tools.up.changes import Change, read_change
from kvgrid.tools.up.deploying import PROGRESS_POLL_S, Deploying
from kvgrid.tools.up.order import DeployOrder
from kvgrid.tools.up.reload_command import DONE, FAILED
from kvgrid.tools.up.source import ConfigSource
from kvgrid_cache.types.protocol import is_same_user

_IDLE_POLL_S = 1.0
_RESTORED = "The earlier config is back, with its keys."


@dataclass
class _Reload:
    """A reload that is under way."""

    client: socket.socket
    change: Change
    deploying: Deploying
    failure: str | None = None
    """Why the changed config did not start. If it is set, `change` is the earlier config, which is being restored."""


class Reloader:
    """Deploys the config file again whenever `kvgrid reload` connects. If it fails to start, the earlier one returns.

    A reload does not wait for the one before it, so that a key can be revoked while a model loads.
    """

    def __init__(
        self,
        listener: socket.socket,
        source: ConfigSource,
        first: Change,
        deploy: Callable[[DeployOrder], Deploying],
        show: Callable[[str], None],
    ) -> None:
        """`show` prints a line on the terminal of `kvgrid up`."""
        self._current = first
        """What to go back to if the reload that is under way fails."""
        self._first = first
        self._listener = listener
        self._source = source
        self._deploy = deploy
        self._show = show
        self._reload: _Reload | None = None

    @property
    def latest(self) -> Change:
        """What Serve was last given."""
        if self._reload is not None and self._reload.deploying.was_accepted:
            return self._reload.change
        return self._current

    def poll(self) -> None:
        """Waits up to a second for a request, and does what is due. Call it again and again."""
        timeout_s = PROGRESS_POLL_S if self._reload else _IDLE_POLL_S
        requested, _, _ = select.select([self._listener], [], [], timeout_s)
        if self._reload is not None:
            self._follow(self._reload)
        if requested:
            client, _ = self._listener.accept()
            if is_same_user(client):
                self._begin(client)
            else:
                client.close()

    def _begin(self, client: socket.socket) -> None:
        try:
            change = read_change(self._source, self._first, self.latest)
        except Exception as error:  # no mistake in the file may stop the server
            self._answer(client, FAILED, f"{error}\nNothing has changed.")
            return
        if self._reload is not None:
            self._reload.deploying.end()
            self._current = self.latest
            self._answer(self._reload.client, FAILED, "A later `kvgrid reload` has taken over.")
        for warning in change.config.warnings:
            self._tell(client, f"Warning: {warning}")
        self._reload = _Reload(client, change, self._deploy(change.order))

    def _follow(self, reload: _Reload) -> None:
        if progress := reload.deploying.new_progress():
            self._tell(reload.client, progress)
        if not reload.deploying.has_ended:
            return
        failure = reload.deploying.end()
        self._reload = None
        if reload.failure is not None:
            outcome = f"The earlier config fails too: {failure}" if failure else _RESTORED
            self._answer(reload.client, FAILED, f"{reload.failure}\n{outcome}")
        elif failure is None:
            self._current = reload.change
            self._answer(reload.client, DONE, f"Applied {self._source.path}.")
        elif not reload.deploying.was_accepted:
            self._answer(reload.client, FAILED, f"{failure}\nNothing has changed.")
        else:
            self._tell(reload.client, "The changed config does not start. Going back to the earlier one.")
            self._reload = _Reload(reload.client, self._current, self._deploy(self._current.order), failure)

    def _answer(self, client: socket.socket, mark: str, message: str) -> None:
        self._tell(client, " ".join(message.splitlines()), mark)
        client.close()

    def _tell(self, client: socket.socket, line: str, mark: str = "") -> None:
        self._show(f"Reload failed: {line}" if mark == FAILED else line)
        with suppress(OSError):  # the reload goes on if its user has left, or does not read
            client.send(f"{mark}{line}\n".encode(errors="replace"), socket.MSG_DONTWAIT)
