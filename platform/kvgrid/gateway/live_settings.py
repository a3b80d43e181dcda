"""How a running gateway learns of a changed config.

Serve's own way is `user_config`. But Serve shows that in its dashboard, and never sends it to a gateway that is
draining or about to be replaced. So each gateway asks Serve for the arguments that a new gateway would get.
"""

import asyncio
import logging
import os
import secrets
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from ray.exceptions import RayError

from kvgrid.cluster.ray_compat import DeploymentTarget, deployment_target
from kvgrid.cluster.running import GATEWAY_NAME
from kvgrid.config.settings import Settings
from kvgrid.gateway.access import KEY_VARIABLES, key_variables
from kvgrid_cache.types.errors import SetupError

_POLL_S = 1.0
_POLL_TIMEOUT_S = 3.0
logger = logging.getLogger("ray.serve")


def key_variable_names(settings: Settings) -> set[str]:
    """The variables from which a gateway with these settings would read keys."""
    return {*KEY_VARIABLES, *_tenants_variables(settings)}


def _tenants_variables(settings: Settings) -> set[str]:
    return {tenant.api_keys_env for tenant in settings.tenants.values() if tenant.api_keys_env}


class KeyVariables(NamedTuple):
    """What `build` has found of the variables that hold keys."""

    given: dict[str, str]
    """Those of the application's `runtime_env`. They travel here, since a changed `runtime_env` restarts a process."""
    expected: list[str]
    """Those of kvgrid's own that had a key where the application was built. Every gateway must have them too."""

    def __repr__(self) -> str:
        return f"KeyVariables({sorted(self.given)})"

    @classmethod
    def find(cls, names: Collection[str], application_variables: Mapping[str, str]) -> "KeyVariables":
        """Call it in `build`. Ray has expanded the application's variables into that process's environment."""
        given = {name: os.environ.get(name, value) for name, value in application_variables.items() if name in names}
        for name, value in given.items():
            if application_variables[name].strip() and not value.strip():  # the server might be left with no key
                raise SetupError(f"runtime_env.env_vars.{name} holds keys, and refers to a variable that is not set.")
        return cls(given, key_variables(ChainMap(given, os.environ)))


class Revision(NamedTuple):
    """One build of the application. These are the first arguments of the gateway's constructor."""

    settings: Settings
    generation: int
    keys: KeyVariables


class LiveSettings:
    """Holds the revision that a gateway follows, and the environment from which it reads keys."""

    def __init__(self, app: str, revision: Revision) -> None:
        self.revision = revision
        self.environment = ChainMap(dict(revision.keys.given), os.environ)
        self.failure: str | None = None
        """Why the newest revision's keys cannot be used on this node, if they cannot."""
        self._app = app
        self._last_target: DeploymentTarget | None = None

    async def run(self, configure: Callable[[Settings], None]) -> None:
        """Calls `configure` at each change, until it is cancelled."""
        while True:
            await asyncio.sleep(_POLL_S)
            await self.catch_up(configure)

    async def catch_up(self, configure: Callable[[Settings], None]) -> None:
        try:
            async with asyncio.timeout(_POLL_TIMEOUT_S):
                target = await deployment_target(self._app, GATEWAY_NAME)
        except (TimeoutError, RayError):  # Serve's controller is away, or the application has been deleted
            return
        if target == self._last_target:
            return
        self._last_target = target
        try:
            self._apply(Revision(*target.arguments()), configure)
        except SetupError as error:
            self.failure = str(error)
        except Exception as error:  # its text might quote a key
            logger.error("This gateway cannot apply the config of another release (%s).", type(error).__name__)

    def _apply(self, revision: Revision, configure: Callable[[Settings], None]) -> None:
        if revision.generation == self.revision.generation:
            return
        given = dict(revision.keys.given)
        for name in sorted({*revision.keys.expected, *_tenants_variables(revision.settings)}):
            if not given.get(name, os.environ.get(name, "")).strip():
                logger.error("%s is not set on this gateway's node, so it refuses the keys in that variable.", name)
                given[name] = secrets.token_hex()  # a key that nobody has, so that the rest of the change applies
        self.environment.maps[0] = given
        configure(revision.settings)
        self.revision = revision
        self.failure = None
        logger.info("This gateway has applied a changed config.")
