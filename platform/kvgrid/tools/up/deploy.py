"""Deploys the application on a local cluster. Run as a process of its own, which keeps Ray out of `kvgrid up`."""

import os
import sys
import threading
import time
from pathlib import Path

import ray
from ray import serve
from ray.serve.schema import ApplicationStatusOverview

from kvgrid.app import CHECKED_VARIABLES, build_update
from kvgrid.tools.up.haproxy import SETUP_HOOK
from kvgrid.tools.up.order import ACCEPTED_MARK, APP_NAME, PROGRESS_MARK, DeployOrder

_POLL_S = 1.0
_FAILED_START = "failed to start"
"""Serve's message contains this from the first failure on, while its status is still UPDATING."""


def first_failure(application: ApplicationStatusOverview) -> str | None:
    """Serve's message about a deployment that has failed to start, even if Serve is going to try again."""
    for deployment in application.deployments.values():
        if deployment.status == "DEPLOY_FAILED" or _FAILED_START in deployment.message:
            return str(deployment.message)
    return None


def _current_failure() -> str | None:
    application = serve.status().applications.get(APP_NAME)
    return first_failure(application) if application else None


def _watch(failure_file: Path, old_failure: str | None) -> None:
    """Runs on a daemon thread, and prints the progress.

    It ends the process at the first failed start, because Serve's retries would hide a mistake for minutes.
    `old_failure` is that of the deployment which this one replaces.
    """
    while True:
        time.sleep(_POLL_S)
        application = serve.status().applications.get(APP_NAME)
        if application is None:
            continue
        failure = first_failure(application)
        if failure is None:
            old_failure = None
        elif failure != old_failure:
            failure_file.write_text(failure)
            os._exit(1)  # the main thread is waiting in serve.run
        print(f"{PROGRESS_MARK}{_describe_replicas(application)}", flush=True)


def _describe_replicas(application: ApplicationStatusOverview) -> str:
    """How many replicas of each deployment run, as in `Gateway 1/1, Replica-llama 0/2`."""
    counts = []
    for name, deployment in application.deployments.items():
        running = deployment.replica_states.get("RUNNING", 0)
        total = sum(deployment.replica_states.values())
        counts.append(f"{name} {running}/{total}")
    return ", ".join(counts)


def main(order: DeployOrder) -> None:
    # Workers inherit the config's variables from their node. But `build` checks a few of them, and looks for those
    # in the application's runtime environment.
    variables = {name: os.environ[name] for name in order.variable_names if name in CHECKED_VARIABLES}
    variables |= order.changed_variables
    variables["HOME"] = order.home
    runtime_env = {"env_vars": variables, "worker_process_setup_hook": SETUP_HOOK}
    ray.init(order.address, log_to_driver=False, runtime_env=runtime_env)
    serve.start(
        proxy_location="HeadOnly",
        http_options={"host": order.host, "port": order.port},
        logging_config={"enable_access_log": False},
    )
    application = build_update(order.arguments, APP_NAME)  # it places the gateways by Serve's options
    print(ACCEPTED_MARK, flush=True)

    failure_file = Path(order.failure_file)
    threading.Thread(target=_watch, args=(failure_file, _current_failure()), daemon=True).start()
    try:
        serve.run(application, name=APP_NAME)
    except RuntimeError as error:
        failure_file.write_text(_current_failure() or str(error))
        sys.exit(1)


if __name__ == "__main__":
    main(DeployOrder.read(Path(sys.argv[1])))
