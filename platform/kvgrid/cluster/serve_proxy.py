"""Asks Serve which proxy it runs. Ray is imported only when it is asked, so that `kvgrid doctor` stays light."""

import sys
from typing import Any

PYTHON_PROXY_COST = (
    "Serve runs its Python proxy and not HAProxy. That costs about 0.7 ms of CPU for each streamed token, "
    "so one proxy carries about 1,400 tokens a second."
)
PYTHON_PROXY_FIX = (
    "Set RAY_SERVE_ENABLE_HA_PROXY=1 in every Ray node's environment and restart Ray, or set it in the config's "
    "controller_options and restart Serve. Set http_options.host to 127.0.0.1 or 0.0.0.0 too: see docs/deploying.md."
)
HAPROXY_VARIABLE = "RAY_SERVE_ENABLE_HA_PROXY"
HAPROXY_HOSTS = ("127.0.0.1", "localhost", "0.0.0.0")
"""A gateway listens on Serve's host, but HAProxy looks for those of its own node on 127.0.0.1."""
ANSWER_MARK = "haproxy: "


def ask_for_haproxy() -> Any:
    """A Ray object that says whether Serve runs HAProxy or, if Serve has not started, whether it would."""
    import ray
    from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE

    def read_setting() -> bool:
        from ray.serve._private.constants import RAY_SERVE_ENABLE_HA_PROXY

        return bool(RAY_SERVE_ENABLE_HA_PROXY)

    try:
        controller = ray.get_actor(SERVE_CONTROLLER_NAME, SERVE_NAMESPACE)
    except ValueError:  # it would start on the head node
        return ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.001})(read_setting).remote()
    return controller.__ray_call__.remote(lambda controller: controller._ha_proxy_enabled)


def _print_answer(address: str, configured: str) -> None:
    """`kvgrid doctor` runs this in a process of its own, which it can end if Ray does not answer."""
    import ray

    variables = {HAPROXY_VARIABLE: configured} if configured else {}  # a controller that runs already ignores it
    ray.init(address, log_to_driver=False, runtime_env={"env_vars": variables})
    print(f"{ANSWER_MARK}{ray.get(ask_for_haproxy())}")


if __name__ == "__main__":
    _print_answer(sys.argv[1], sys.argv[2])
