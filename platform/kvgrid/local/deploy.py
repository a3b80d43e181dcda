"""Deploys the application on a local cluster. Run as a process of its own, which keeps Ray out of `kvgrid up`."""

import json
import sys
import threading
import time
from pathlib import Path

import ray
from ray import serve

from kvgrid.app import build
from kvgrid.local.haproxy import SETUP_HOOK
from kvgrid.local.up import APP_NAME, PROGRESS_MARK


def _report_progress() -> None:
    while True:
        time.sleep(1)
        if application := serve.status().applications.get(APP_NAME):
            states = [
                f"{name} {status.replica_states.get('RUNNING', 0)}/{sum(status.replica_states.values())}"
                for name, status in application.deployments.items()
            ]
            print(f"{PROGRESS_MARK}{', '.join(states)}", flush=True)


def main(order_file: str) -> None:
    order = json.loads(Path(order_file).read_text())
    runtime_env = {"env_vars": {"HOME": order["home"]}, "worker_process_setup_hook": SETUP_HOOK}
    ray.init(order["address"], log_to_driver=False, runtime_env=runtime_env)
    application = build(order["arguments"])
    address = {"host": order["host"], "port": order["port"]}
    serve.start(proxy_location="HeadOnly", http_options=address, logging_config={"enable_access_log": False})
    threading.Thread(target=_report_progress, daemon=True).start()
    try:
        serve.run(application, name=APP_NAME)
    except RuntimeError as error:
        failed = serve.status().applications.get(APP_NAME)
        deployments = failed.deployments.values() if failed else ()
        reasons = [status.message for status in deployments if status.status == "DEPLOY_FAILED"]
        Path(order["failure_file"]).write_text(reasons[0] if reasons else str(error))
        sys.exit(1)


if __name__ == "__main__":
    main(sys.argv[1])
