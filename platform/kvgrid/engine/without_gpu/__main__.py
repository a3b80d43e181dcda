"""Prints a model's `KvReport` as one line of JSON. If it cannot, the last line on stderr gives the cause."""

import argparse
import json
import os
import secrets
import sys
import tempfile
import traceback
from pathlib import Path

from kvgrid.config.settings import CacheSettings, ModelSettings
from kvgrid.engine.connector.options import ConnectorOptions
from kvgrid.engine.without_gpu import h100
from kvgrid.engine.without_gpu.report import KvReport
from kvgrid_cache.types.protocol import socket_address


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m kvgrid.engine.without_gpu",
        description="Shows how vLLM would lay out a model's KV cache on H100s. Flags that are not listed go to vLLM.",
        allow_abbrev=False,
    )
    parser.add_argument("model", help="a folder with the model's config.json, or the model's name on the Hub")
    parser.add_argument("--chunk-tokens", type=int, default=CacheSettings().chunk_tokens, help="as cache.chunk_tokens")
    arguments, flags = parser.parse_known_args()
    output = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to stdout
    try:
        with tempfile.TemporaryDirectory(prefix="kvgrid-without-gpu-") as scratch:
            report = _report(arguments.model, flags, arguments.chunk_tokens, Path(scratch))
    except Exception as error:  # vLLM and Transformers raise many kinds for a config that they cannot use
        traceback.print_exc()
        cause = " ".join(str(error).split())
        print(f"Cannot build {arguments.model}: {type(error).__name__}: {cause}", file=sys.stderr, flush=True)
        return 1
    print(json.dumps(report), file=output, flush=True)
    return 0


def _report(model: str, flags: list[str], chunk_tokens: int, scratch: Path) -> KvReport:
    settings = ModelSettings(model=model, engine_args=flags)
    cache = CacheSettings(chunk_tokens=chunk_tokens)
    if Path(model).is_dir():
        os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    h100.pretend(scratch)

    from kvgrid.engine.without_gpu.engine import describe, start_engine

    options = ConnectorOptions(
        address=socket_address(secrets.token_hex(), "no-shard"),
        engine=1,
        deadline_s=cache.restore_deadline_s,
        chunk_tokens=cache.chunk_tokens,
        tokens_per_step=cache.chunk_tokens,
        arena_wait_s=0,
    )
    return describe(start_engine(settings, options))


if __name__ == "__main__":
    os._exit(main())  # the connector's threads are still looking for a shard, and nothing needs to be saved
