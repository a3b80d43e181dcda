"""What kvgrid knows of Serve's two proxies: HAProxy, and the slower one in Python.

Run as a module, it prints which of them a cluster uses. It imports Ray only then, so that `kvgrid doctor` stays light.
"""

import sys

from kvgrid.cluster.ray_compat import ask_for_haproxy

PYTHON_PROXY_COST = (
    "Serve runs its Python proxy and not HAProxy. That costs about 0.7 ms of CPU for each streamed token, "
    "so one proxy carries about 1,400 tokens a second."
)
PYTHON_PROXY_LOSES_BODIES = (
    "Serve's Python proxy loses the body of a request that offers HTTP/2 without TLS (`Upgrade: h2c`), as "
    "`curl --http2` and Java's HttpClient do. Such a client must use HTTP/1.1, or Serve must run HAProxy."
)
PYTHON_PROXY_FIX = (
    "Set RAY_SERVE_ENABLE_HA_PROXY=1 in every Ray node's environment and restart Ray, or set it in the config's "
    "controller_options and restart Serve. Set http_options.host to 127.0.0.1 or 0.0.0.0 too: see docs/deploying.md."
)
HAPROXY_VARIABLE = "RAY_SERVE_ENABLE_HA_PROXY"
HAPROXY_HOSTS = ("127.0.0.1", "localhost", "0.0.0.0")
"""The hosts that work with HAProxy. A gateway listens on Serve's host, but HAProxy looks for it on 127.0.0.1."""
ANSWER_MARK = "haproxy: "
"""Starts the line with the answer, among all that Ray prints."""


def _print_answer(address: str, configured: str) -> None:
    """`kvgrid doctor` runs this in a process of its own, which it can end if Ray does not answer.

    `configured` is the config's value of `HAPROXY_VARIABLE`, or empty. A controller that already runs ignores it.
    """
    import ray

    variables = {HAPROXY_VARIABLE: configured} if configured else {}
    ray.init(address, log_to_driver=False, runtime_env={"env_vars": variables})
    print(f"{ANSWER_MARK}{ray.get(ask_for_haproxy())}")


if __name__ == "__main__":
    _print_answer(sys.argv[1], sys.argv[2])
