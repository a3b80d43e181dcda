"""Deploys the application on a local cluster. Run as a process of its own, which keeps Ray out of `kvgrid up`."""

import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

import ray
from ray import serve

from kvgrid.app import CHECKED_VARIABLES, build
from kvgrid.tools.up.haproxy import SETUP_HOOK
from kvgrid.tools.up.local_cluster import APP_NAME, PROGRESS_MARK

_FAILED_START = "failed to start"
"""Serve's message says so from the first failure on, while its status is still UPDATING."""


def first_failure(application: Any) -> str | None:
    """Serve's message about a deployment that has failed to start, even if Serve is going to try again."""
    for deployment in application.deployments.values():
        if deployment.status == "DEPLOY_FAILED" or _FAILED_START in deployment.message:
            return str(deployment.message)
    return None


def _watch(failure_file: Path) -> None:
    """Prints progress. Exits at the first failed start, as retries would delay the news of a mistake by minutes."""
    while True:
        time.sleep(1)
        application = serve.status().applications.get(APP_NAME)
        if application is None:
            continue
        if failure := first_failure(application):
            failure_file.write_text(failure)
            os._exit(1)  # the main thread is waiting in serve.run
        states = [
            f"{name} {status.replica_states.get('RUNNING', 0)}/{sum(status.replica_states.values())}"
            for name, status in application.deployments.items()
        ]
        print(f"{PROGRESS_MARK}{', '.join(states)}", flush=True)


def main(order_file: str) -> None:
    order = json.loads(Path(order_file).read_text())
    # Workers inherit the config's variables from their node. `build` looks for these among the application's own.
    checked = {name: os.environ[name] for name in order["variable_names"] if name in CHECKED_VARIABLES}
    runtime_env = {"env_vars": checked | {"HOME": order["home"]}, "worker_process_setup_hook": SETUP_HOOK}
    ray.init(order["address"], log_to_driver=False, runtime_env=runtime_env)
    application = build(order["arguments"])
    address = {"host": order["host"], "port": order["port"]}
    serve.start(proxy_location="HeadOnly", http_options=address, logging_config={"enable_access_log": False})
    failure_file = Path(order["failure_file"])
    threading.Thread(target=_watch, args=(failure_file,), daemon=True).start()
    try:
        serve.run(application, name=APP_NAME)
    except RuntimeError as error:
        failed = serve.status().applications.get(APP_NAME)
        failure_file.write_text((failed and first_failure(failed)) or str(error))
        sys.exit(1)


if __name__ == "__main__":
    main(sys.argv[1])
