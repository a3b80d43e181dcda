"""One prompt, cold and then again after the whole platform has restarted, with default settings."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from benchmarks.timing import Timed, first_token
from kvgrid.config.settings import DEFAULT_MODEL
from tests.e2e.harness import kvgrid_up, tokens


@contextmanager
def serving(model: str, cache_dir: str) -> Iterator[Any]:
    server = kvgrid_up(model, cache_dir, engine_flags=[]).ready()
    try:
        yield server
    finally:
        server.stop()


def measure(start: Callable[[], AbstractContextManager[Any]], model: str, prompt: list[int]) -> tuple[Timed, Timed]:
    """Returns the cold run and the run after the restart. `start` gives a server, each time on the same directory."""
    runs = []
    for name in ("cold", "after the restart"):
        with start() as server:
            first_token(server, model, tokens(8))  # the process's own first-request costs
            run = first_token(server, model, prompt)
            waited_s = server.status()["replicas"][0]["waited_for_shard_s"]
        print(f"{name}: {run.seconds:.2f} s, {waited_s:.2f} s of it for the shard")
        print(f"  cached: {run.answer['kvgrid']['cached']}")
        runs.append(run)
    cold, warm = runs
    print(f"{cold.seconds / warm.seconds:.0f} times sooner; the top logprobs differ by {warm.gap_to(cold):.1e} at most")
    return cold, warm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=3080)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as cache_dir:
        measure(lambda: serving(options.model, cache_dir), options.model, tokens(options.tokens, seed=0))


if __name__ == "__main__":
    main()
