"""Runs a local cluster until Ctrl-C, and leaves nothing behind but the cache directory."""

import os
import re
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import httpx
from rich.console import Console

from kvgrid.cluster.serve_proxy import HAPROXY_HOSTS, HAPROXY_VARIABLE
from kvgrid.config.settings import Settings
from kvgrid.gateway.access import Access, is_loopback
from kvgrid.gateway.admin.answers import StatusAnswer
from kvgrid.paced.pace import read_pace
from kvgrid.paced.steps import STEPS_FOLDER, STEPS_VARIABLE, read_steps
from kvgrid.tools.up.banner import describe_shared_tier, print_banner, print_warning, status_warnings
from kvgrid.tools.up.failure import failure_cause
from kvgrid.tools.up.haproxy import connection_limit_warning
from kvgrid.tools.up.listen import Listen
from kvgrid.tools.up.monitoring import prometheus_command
from kvgrid.tools.up.order import PROGRESS_MARK, DeployOrder
from kvgrid.tools.up.preflight import check_machine
from kvgrid.tools.up.processes import Processes
from kvgrid.tools.up.services import RAY_HEAD, ray_environment, start_ray, start_redis
from kvgrid.weights import fetch_model
from kvgrid_cache.types.errors import SetupError

_DEPLOY_PROCESS = "deploy"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PROGRESS_POLL_S = 0.25
_SERVING_POLL_S = 1.0
_STATUS_TIMEOUT_S = 30.0
_LAST_FLUSH_TIMEOUT_S = 15.0
_MAX_TEMP_PATH_LENGTH = 16
"""Ray's sockets lie below the temporary directory, and a socket's path may have 107 bytes in all."""


class LocalCluster:
    """Starts Redis, Ray and the application on this machine, watches them, and stops them."""

    def __init__(self, settings: Settings, listen: Listen, nodes: int, variable_names: Sequence[str] = ()) -> None:
        """`variable_names` are those of this process's variables that the config file has set."""
        # Beyond loopback the /cache routes need a key, and so does the last flush.
        self._made_admin_key = not (is_loopback(listen.host) or settings.admin_key or settings.tenants)
        if self._made_admin_key:
            settings = settings.model_copy(update={"admin_key": secrets.token_hex(16)})
        self._settings = settings
        self._listen = listen
        self._nodes = nodes
        self._variable_names = variable_names
        self._pace = read_pace(settings.models[0].model)
        self._console = Console(highlight=False, markup=False, soft_wrap=True)
        key = settings.admin_key or settings.api_key
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self._http = httpx.Client(base_url=listen.url, headers=headers, trust_env=False)

    def run(self) -> None:
        """Never returns. It raises `KeyboardInterrupt` on a stop signal, and `SetupError` on a failure.

        Call it on the main thread, since it sets signal handlers.
        """
        for stop_signal in _STOP_SIGNALS:
            signal.signal(stop_signal, signal.default_int_handler)
        self._check_and_fetch()

        directory = _make_run_directory()
        processes = Processes(directory)
        serving = False
        keep_logs = False
        try:
            self._start(processes, directory)
            self._announce(directory)
            serving = True
            while True:
                time.sleep(_SERVING_POLL_S)
                processes.check(RAY_HEAD)
                processes.reap_orphans()
        except SetupError as error:
            keep_logs = True
            raise SetupError(f"{error}\nThe logs are in {directory}") from None
        finally:
            for stop_signal in _STOP_SIGNALS:  # a second Ctrl-C must not cut the clean-up short
                signal.signal(stop_signal, signal.SIG_IGN)
            if serving:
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
            fetch_model(model, weights=True)

    def _start(self, processes: Processes, directory: Path) -> None:
        redis_url = self._settings.redis_url or start_redis(processes, directory)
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
            variable_names=list(self._variable_names),
            failure_file=str(directory / "failure.txt"),
        )
        self._deploy(order, processes, environment, directory)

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

    def _deploy(self, order: DeployOrder, processes: Processes, environment: dict[str, str], directory: Path) -> None:
        order_file = directory / "order.json"
        order.write(order_file)
        self._console.print("Starting the gateway, the cache and vLLM; this takes a minute or more")
        command = [sys.executable, "-m", "kvgrid.tools.up.deploy", str(order_file)]
        deploying = processes.start(_DEPLOY_PROCESS, command, environment)
        self._show_progress_until_exit(deploying, processes)
        order_file.unlink()  # it holds the keys, and the directory stays after a failure
        if deploying.returncode:
            failure_file = Path(order.failure_file)
            traceback = failure_file.read_text() if failure_file.exists() else processes.output(_DEPLOY_PROCESS)
            raise SetupError(failure_cause(traceback, directory))

    def _show_progress_until_exit(self, deploying: subprocess.Popen[bytes], processes: Processes) -> None:
        began = time.monotonic()
        shown = ""
        while deploying.poll() is None:
            time.sleep(_PROGRESS_POLL_S)
            processes.check(RAY_HEAD)
            progress = re.findall(f"^{PROGRESS_MARK}(.+)\n", processes.output(_DEPLOY_PROCESS), re.MULTILINE)
            if progress and progress[-1] != shown:
                shown = progress[-1]
                self._console.print(f"  {time.monotonic() - began:3.0f} s  running: {shown}")

    def _announce(self, directory: Path) -> None:
        with suppress(httpx.HTTPError):
            response = self._http.get("/cache/status", timeout=_STATUS_TIMEOUT_S)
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
            self._http.post("/cache/flush", timeout=_LAST_FLUSH_TIMEOUT_S)


def _make_run_directory() -> Path:
    """A private directory for this run's logs, sockets and secrets."""
    parent = tempfile.gettempdir()
    if len(parent) > _MAX_TEMP_PATH_LENGTH:
        parent = "/tmp"
    return Path(tempfile.mkdtemp(prefix="kvg-", dir=parent))
