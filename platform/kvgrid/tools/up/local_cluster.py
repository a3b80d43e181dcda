"""Runs a local cluster until Ctrl-C, and leaves nothing behind but the cache directory."""

import os
import secrets
import shlex
import shutil
import signal
import socket
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import httpx
from rich.console import Console

from kvgrid.cluster.model_variables import model_variables
from kvgrid.cluster.serve_proxy import HAPROXY_HOSTS, HAPROXY_VARIABLE
from kvgrid.gateway.access import Access, is_loopback
from kvgrid.gateway.admin.answers import StatusAnswer
from kvgrid.paced.pace import read_pace
from kvgrid.paced.steps import STEPS_FOLDER, STEPS_VARIABLE, read_steps
from kvgrid.tools.up.banner import describe_shared_tier, print_banner, print_warning, status_warnings
from kvgrid.tools.up.changes import Change
from kvgrid.tools.up.deploying import PROGRESS_POLL_S, Deploying
from kvgrid.tools.up.haproxy import connection_limit_warning
from kvgrid.tools.up.listen import Listen
from kvgrid.tools.up.monitoring import prometheus_command
from kvgrid.tools.up.order import DeployOrder
from kvgrid.tools.up.preflight import check_machine
from kvgrid.tools.up.processes import Processes
from kvgrid.tools.up.reload_command import socket_address
from kvgrid.tools.up.reloader import Reloader
from kvgrid.tools.up.restarts import Restarts
from kvgrid.tools.up.services import RAY_HEAD, ray_environment, restartable, start_ray, start_redis
from kvgrid.tools.up.source import Config, ConfigSource
from kvgrid.weights import fetch_model
from kvgrid_cache.types.errors import SetupError

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_STATUS_TIMEOUT_S = 30.0
_LAST_FLUSH_TIMEOUT_S = 15.0
_MAX_TEMP_PATH_LENGTH = 16
"""Ray's sockets lie below the temporary directory, and a socket's path may have 107 bytes in all."""


class LocalCluster:
    """Starts Redis, Ray and the application on this machine, watches them, and stops them."""

    def __init__(self, source: ConfigSource, config: Config, listen: Listen) -> None:
        """`config` is what `source` has read. This process must have its environment."""
        settings = config.settings
        # Beyond loopback the /cache routes need a key, and so does the last flush.
        self._made_admin_key = not (is_loopback(listen.host) or settings.admin_key or settings.tenants)
        if self._made_admin_key:
            settings = settings.model_copy(update={"admin_key": secrets.token_hex(16)})
        self._settings = settings
        self._listen = listen
        self._source = source
        self._config = config
        self._nodes = source.nodes
        self._pace = read_pace(settings.models[0].model)
        self._console = Console(highlight=False, markup=False, soft_wrap=True)
        self._http = httpx.Client(base_url=listen.url, trust_env=False)

    def run(self) -> None:
        """Never returns. It raises `KeyboardInterrupt` on a stop signal, and `SetupError` on a failure.

        Call it on the main thread, since it sets signal handlers.
        """
        for stop_signal in _STOP_SIGNALS:
            signal.signal(stop_signal, signal.default_int_handler)
        self._check_and_fetch()

        directory = _make_run_directory()
        processes = Processes(directory)
        listener = socket.socket(socket.AF_UNIX)
        reloader = None
        keep_logs = False
        try:
            self._listen_for_reloads(listener)
            redis_url = self._settings.redis_url or start_redis(processes, directory)
            losses = restartable(self._nodes, has_private_redis=redis_url != self._settings.redis_url)
            restarts = Restarts(processes, losses, partial(print_warning, self._console))
            reloader = self._start(processes, restarts, directory, listener, redis_url)
            self._announce(directory)
            while True:
                processes.check(RAY_HEAD)
                restarts.poll()
                processes.reap_orphans()
                reloader.poll()
        except SetupError as error:
            keep_logs = True
            raise SetupError(f"{error}\nThe logs are in {directory}") from None
        finally:
            for stop_signal in _STOP_SIGNALS:  # a second Ctrl-C must not cut the clean-up short
                signal.signal(stop_signal, signal.SIG_IGN)
            listener.close()
            if reloader is not None:
                self._settings = reloader.latest.settings
                self._save_cache(directory)
            processes.stop()
            if not keep_logs:
                shutil.rmtree(directory, ignore_errors=True)

    def _check_and_fetch(self) -> None:
        check_machine(self._settings, self._listen.host, self._listen.port, self._nodes)
        Access(self._settings, os.environ, loopback=True)  # reports a missing key before the gateway would
        if self._nodes > 1 and not self._settings.redis_url and not shutil.which("redis-server"):
            raise SetupError("Several nodes need Redis: install redis-server, or pass --redis-url.")
        for model in self._settings.models:
            self._console.print(f"Fetching {model.model}")
            with model_variables(model):
                fetch_model(model, weights=True)

    def _listen_for_reloads(self, listener: socket.socket) -> None:
        try:
            listener.bind(socket_address(self._listen.port))
        except OSError:
            self._console.print(f"`kvgrid reload` will not reach this server: another has port {self._listen.port}.")
            listener.bind("")  # a name that nobody asks for
        listener.listen()

    def _start(
        self, processes: Processes, restarts: Restarts, directory: Path, listener: socket.socket, redis_url: str | None
    ) -> Reloader:
        self._console.print(f"Starting Ray with {self._nodes} node(s) and {self._describe_index(redis_url)}")
        environment = self._environment(directory)
        address = start_ray(processes, environment, self._nodes, self._listen.dashboard_port)
        (directory / "token").write_text(environment["RAY_AUTH_TOKEN"])
        order = DeployOrder(
            address=address,
            arguments=self._settings.model_dump() | {"redis_url": redis_url},
            host=self._listen.host,
            port=self._listen.port,
            home=str(Path.home()),
            variable_names=list(self._config.file.variables),
            failure_file=str(directory / "failure.txt"),
        )
        deploy = partial(Deploying, processes=processes, environment=environment, directory=directory)
        self._console.print("Starting the gateway, the cache and vLLM; this takes a minute or more")
        self._wait_for(deploy(order), processes, restarts)
        return Reloader(listener, self._source, Change(self._config, order), deploy, self._console.print)

    def _describe_index(self, redis_url: str | None) -> str:
        if self._settings.redis_url:
            return "your Redis"
        return "a private Redis" if redis_url else "the embedded index"

    def _environment(self, directory: Path) -> dict[str, str]:
        environment = ray_environment(directory)
        if self._listen.host not in HAPROXY_HOSTS:
            environment[HAPROXY_VARIABLE] = "0"
        elif warning := connection_limit_warning():
            print_warning(self._console, warning)
        if self._pace:
            steps_folder = directory / STEPS_FOLDER
            steps_folder.mkdir()
            environment[STEPS_VARIABLE] = str(steps_folder)
        return environment

    def _wait_for(self, deploying: Deploying, processes: Processes, restarts: Restarts) -> None:
        while not deploying.has_ended:
            time.sleep(PROGRESS_POLL_S)
            processes.check(RAY_HEAD)
            restarts.poll()
            if progress := deploying.new_progress():
                self._console.print(progress)
        if failure := deploying.end():
            raise SetupError(failure)

    def _admin_headers(self) -> dict[str, str]:
        key = self._settings.admin_key or self._settings.api_key
        return {"authorization": f"Bearer {key}"} if key else {}

    def _announce(self, directory: Path) -> None:
        with suppress(httpx.HTTPError):
            response = self._http.get("/cache/status", headers=self._admin_headers(), timeout=_STATUS_TIMEOUT_S)
            status: StatusAnswer = response.raise_for_status().json()
            for warning in status_warnings(status):
                print_warning(self._console, warning)
            if shared_tier := describe_shared_tier(status):
                self._console.print(shared_tier)
        print_banner(self._console, self._settings, self._listen, self._pace)
        if self._made_admin_key:
            key_file = directory / "admin-key"
            key_file.write_text(self._settings.admin_key or "")
            self._console.print(f"The admin key is in {key_file}")
        if self._source.path is not None:
            self._console.print(f"To apply changes in {self._source.path}: kvgrid reload --port {self._listen.port}")
        self._console.print(f"Live page: {self._listen.url}/cache/")
        if port := self._listen.dashboard_port:  # the dashboard also writes Prometheus's list of targets
            self._console.print(f"Metrics: {shlex.join(prometheus_command(directory))}")
            self._console.print(f"Ray dashboard: http://127.0.0.1:{port}, with the token in {directory / 'token'}")

    def _save_cache(self, directory: Path) -> None:
        with suppress(OSError):  # the stop signal may mean that the terminal has closed
            if self._pace:
                steps = read_steps(directory / STEPS_FOLDER)
                self._console.print(f"Simulated {self._pace.name}: {steps.describe()}")
            self._console.print("Saving the cache and stopping")
        with suppress(httpx.HTTPError):
            self._http.post("/cache/flush", headers=self._admin_headers(), timeout=_LAST_FLUSH_TIMEOUT_S)


def _make_run_directory() -> Path:
    """A private directory for this run's logs, sockets and secrets."""
    parent = tempfile.gettempdir()
    if len(parent) > _MAX_TEMP_PATH_LENGTH:
        parent = "/tmp"
    return Path(tempfile.mkdtemp(prefix="kvg-", dir=parent))
