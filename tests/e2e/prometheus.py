"""A real Prometheus that scrapes a `kvgrid up`."""

import re
import shlex
from contextlib import contextmanager

from tests.e2e.harness import Server
from tests.support import wait_for


@contextmanager
def started_prometheus(grid):
    """Runs the command that `kvgrid up` printed, on a free port. Gives a function that answers a query."""
    command = wait_for(lambda: re.search("Metrics: (.+)", grid.output))[1]
    server = Server(shlex.split(command.replace(":9090", ":{port}")))

    def query(expression):
        found = server.http.get("/api/v1/query", params={"query": expression}).raise_for_status().json()
        return {"/".join(row["metric"].values()): float(row["value"][1]) for row in found["data"]["result"]}

    try:
        wait_for(lambda: "ready to receive" in server.output)
        yield query
    finally:
        server.stop()
