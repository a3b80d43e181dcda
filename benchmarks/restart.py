"""One prompt, cold and then again after the whole platform has restarted, with default settings."""

import argparse
import tempfile

from benchmarks.timing import first_token
from kvgrid.config import DEFAULT_MODEL
from tests.e2e.harness import kvgrid_up, tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=3080)
    options = parser.parse_args()
    prompt, runs = tokens(options.tokens, seed=0), []
    with tempfile.TemporaryDirectory(dir="/var/tmp") as cache:
        for name in ("cold", "after the restart"):
            server = kvgrid_up(options.model, cache, engine_flags=[]).ready()
            try:
                first_token(server, options.model, tokens(8))  # the process's own first-request costs
                runs.append(first_token(server, options.model, prompt))
                waited_s = server.status()["replicas"][0]["waited_for_shard_s"]
            finally:
                server.stop()
            print(f"{name}: {runs[-1].seconds:.2f} s, {waited_s:.2f} s of it for the shard")
            print(f"  cached: {runs[-1].answer['kvgrid']['cached']}")
    cold, warm = runs
    print(f"{cold.seconds / warm.seconds:.0f} times sooner; the top logprobs differ by {warm.gap_to(cold):.1e} at most")


if __name__ == "__main__":
    main()
