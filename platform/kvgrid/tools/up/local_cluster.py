"""Runs a local cluster until Ctrl-C, and leaves nothing behind but the cache directory."""

import json
import os
import re
import secrets
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import httpx
from rich.console import Console

from kvgrid.cluster.serve_proxy import HAPROXY_HOSTS, HAPROXY_VARIABLE
from kvgrid.config.settings import Settings
from kvgrid.gateway.access import Access, is_loopback
from kvgrid.paced.pace import read_pace
from kvgrid.paced.settings import describe_simulation
from kvgrid.paced.steps import STEPS_FOLDER, STEPS_VARIABLE, read_steps
from kvgrid.tools.up.haproxy import connection_limit_warning
from kvgrid.tools.up.monitoring import prometheus_command
from kvgrid.tools.up.preflight import check_machine
from kvgrid.tools.up.processes import Processes
from kvgrid.tools.up.services import RAY_HEAD, ray_environment, start_ray, start_redis
from kvgrid.weights import fetch_model
from kvgrid_cache.types.errors import SetupError

APP_NAME = "kvgrid"
PROGRESS_MARK = "progress: "
_LAST_FLUSH_S = 15.0
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_LONGEST_TEMP_PATH = 16
"""Ray's socket paths lie below it, and may take 107 bytes in all."""


class Listen(NamedTuple):
    host: str
    port: int
    dashboard_port: int | None

    @property
    def url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://{f'[{host}]' if ':' in host else host}:{self.port}"


class LocalCluster:
    def __init__(self, settings: Settings, listen: Listen, nodes: int, variable_names: Sequence[str] = ()) -> None:
        """`variable_names` are those of this process's variables that the config file has set."""
        self._variable_names = variable_names
        # Beyond loopback the /cache routes need a key, and so does the last flush.
        self._own_admin_key = not (is_loopback(listen.host) or settings.admin_key or settings.tenants)
        if self._own_admin_key:
            settings = settings.model_copy(update={"admin_key": secrets.token_hex(16)})
        self._settings, self._listen, self._nodes = settings, listen, nodes
        self._pace = read_pace(settings.models[0].model)
        self._console = Console(highlight=False, markup=False, soft_wrap=True)
        key = settings.admin_key or settings.api_key
        self._http = httpx.Client(
            base_url=listen.url, headers={"authorization": f"Bearer {key}"} if key else {}, trust_env=False
        )

    def run(self) -> None:
        for stop in _STOP_SIGNALS:
            signal.signal(stop, signal.default_int_handler)
        check_machine(self._settings, self._listen.host, self._listen.port, self._nodes)
        Access(self._settings, os.environ, loopback=True)  # its complaints should not wait for the gateway to start
        if self._nodes > 1 and not self._settings.redis_url and not shutil.which("redis-server"):
            raise SetupError("Several nodes need Redis: install redis-server, or pass --redis-url.")
        for model in self._settings.models:
            self._console.print(f"Fetching {model.model}")
            fetch_model(model, weights=True)
        temp = tempfile.gettempdir()
        directory = Path(tempfile.mkdtemp(prefix="kvg-", dir=temp if len(temp) <= _LONGEST_TEMP_PATH else "/tmp"))
        processes, serving, keep_logs = Processes(directory), False, False
        try:
            self._start(processes, directory)
            serving = True
            while True:
                time.sleep(1)
                processes.check(RAY_HEAD)
                processes.reap_orphans()
        except SetupError as error:
            keep_logs = True
            raise SetupError(f"{error}\nThe logs are in {directory}") from None
        finally:
            for stop in _STOP_SIGNALS:
                signal.signal(stop, signal.SIG_IGN)
            if serving:
                with suppress(OSError):  # the terminal may be what has gone
                    self._print_lateness(directory)
                    self._console.print("Saving the cache and stopping")
                with suppress(httpx.HTTPError):
                    self._http.post("/cache/flush", timeout=_LAST_FLUSH_S)
            processes.stop()
            if not keep_logs:
                shutil.rmtree(directory, ignore_errors=True)

    def _start(self, processes: Processes, directory: Path) -> None:
        redis_url = self._settings.redis_url or start_redis(processes, directory)
        index = "your Redis" if self._settings.redis_url else "a private Redis" if redis_url else "the embedded index"
        self._console.print(f"Starting Ray with {self._nodes} node(s) and {index}")
        environment, failure = ray_environment(directory), directory / "failure.txt"
        if self._listen.host not in HAPROXY_HOSTS:
            environment[HAPROXY_VARIABLE] = "0"
        elif warning := connection_limit_warning():
            self._console.print(f"Warning: {warning}", style="yellow")
        if self._pace:
            (directory / STEPS_FOLDER).mkdir()
            environment[STEPS_VARIABLE] = str(directory / STEPS_FOLDER)
        order = {
            "address": start_ray(processes, environment, self._nodes, self._listen.dashboard_port),
            "arguments": self._settings.model_dump() | {"redis_url": redis_url},
            "host": self._listen.host,
            "port": self._listen.port,
            "home": str(Path.home()),
            "variable_names": self._variable_names,
            "failure_file": str(failure),
        }
        (directory / "order.json").write_text(json.dumps(order))
        (directory / "token").write_text(environment["RAY_AUTH_TOKEN"])
        self._console.print("Starting the gateway, the cache and vLLM; this takes a minute or more")
        command = [sys.executable, "-m", "kvgrid.tools.up.deploy", str(directory / "order.json")]
        deploying, began, shown = processes.start("deploy", command, environment), time.monotonic(), ""
        while deploying.poll() is None:
            time.sleep(0.25)
            processes.check(RAY_HEAD)
            progress = re.findall(f"^{PROGRESS_MARK}(.+)\n", processes.output("deploy"), re.MULTILINE)
            if progress and progress[-1] != shown:
                shown = progress[-1]
                self._console.print(f"  {time.monotonic() - began:3.0f} s  running: {shown}")
        (directory / "order.json").unlink()  # it has the keys, and the folder is kept if this fails
        if deploying.returncode:
            traceback = failure.read_text() if failure.exists() else processes.output("deploy")
            raise SetupError(_cause(traceback, directory))
        self._announce(directory)

    def _print_lateness(self, directory: Path) -> None:
        if self._pace:
            self._console.print(f"Simulated {self._pace.name}: {read_steps(directory / STEPS_FOLDER).describe()}")

    def _announce(self, directory: Path) -> None:
        with suppress(httpx.HTTPError):
            status = self._http.get("/cache/status", timeout=30).raise_for_status().json()
            warnings = {
                f"{r['model']} bypasses the cache: {r['bypass']}" for r in status["replicas"] if r.get("bypass")
            }
            warnings.update(problem for part in (*status["shards"], status["index"]) for problem in part["problems"])
            warnings.update(status["warnings"])
            for warning in sorted(warnings):
                self._console.print(f"Warning: {warning}", style="yellow")
        if self._listen.host not in HAPROXY_HOSTS:
            message = f"Warning: HAProxy cannot serve on --host {self._listen.host}, only on 127.0.0.1 or 0.0.0.0."
            self._console.print(message, style="yellow")
        if self._pace:
            self._console.print(describe_simulation(self._settings.cache, self._pace), style="yellow")
        messages = [{"role": "user", "content": "Name three colours."}]
        body = json.dumps({"model": self._settings.models[0].names[0], "messages": messages, "max_tokens": 32})
        key = ' -H "Authorization: Bearer $KVGRID_API_KEY"' if self._settings.api_key or self._settings.tenants else ""
        self._console.print(f"kvgrid is serving at {self._listen.url}. Ctrl-C stops it. Try:", style="bold green")
        self._console.print(
            f"  curl {self._listen.url}/v1/chat/completions -H 'Content-Type: application/json'{key} "
            f"-d {shlex.quote(body)}"
        )
        if not (is_loopback(self._listen.host) or key):
            self._console.print(
                "Warning: with no --api-key, whoever reaches this port can use the model.", style="yellow"
            )
        if self._own_admin_key:
            (directory / "admin-key").write_text(self._settings.admin_key or "")
            self._console.print(f"The admin key is in {directory / 'admin-key'}")
        self._console.print(f"Live page: {self._listen.url}/cache/")
        if port := self._listen.dashboard_port:  # it also writes Prometheus's list of targets
            self._console.print(f"Metrics: {shlex.join(prometheus_command(directory))}")
            self._console.print(f"Ray dashboard: http://127.0.0.1:{port}, with the token in {directory / 'token'}")


def _cause(traceback: str, directory: Path) -> str:
    """The one message worth showing from a failed deployment: that of the last exception."""
    raised = list(re.finditer(r"^(?:[\w.]+\.)?(\w*(?:Error|Exception)): ", traceback, re.MULTILINE))
    if not raised:
        return f"Deploying failed: {traceback.strip()[-500:]}"
    last = raised[-1]
    cause = " ".join(traceback[last.end() if last[1] == "SetupError" else last.start() :].split())
    if "Engine core initialization failed" in cause:  # the engine's own process knows why
        for log in directory.glob("ray/session_latest/logs/worker-*"):
            if found := re.findall(r"EngineCore.*\] (\w*(?:Error|Exception): .+)", log.read_text(errors="replace")):
                return f"{cause.partition('Engine core')[0]}{found[0]}"
    return cause
