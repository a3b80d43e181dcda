"""vLLM's command-line flags as kvgrid handles them before vLLM is imported."""

import argparse
import json
from collections.abc import Mapping
from dataclasses import dataclass

_RESERVED = {
    "--model": "use the `model` key (--model before the --)",
    "--host": "set http_options in the Serve config",
    "--port": "set http_options in the Serve config (--port before the --)",
    "--api-key": "use the `api_key` key (--api-key before the --)",
    "--kv-transfer-config": "kvgrid is the engine's KV connector",
    "--kv-offloading-size": "kvgrid is the engine's KV connector; size it with cache.dram",
    "--prefix-caching-hash-algo": "cache keys need sha256_cbor",
}


def to_flags(arguments: object) -> object:
    """Turns `{max_model_len: 8192, enable_lora: true}` into flags. A list is taken to be flags already."""
    if not isinstance(arguments, Mapping):
        return [] if arguments is None else arguments
    flags = []
    for key, value in arguments.items():
        name = str(key).lstrip("-").replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list):
            flags += [f"--{name}", *(json.dumps(item) if isinstance(item, Mapping) else str(item) for item in value)]
        elif value is not None:
            flags.append(f"--{name}={json.dumps(value) if isinstance(value, Mapping) else value}")
    return flags


def _dashed(flag: str) -> str:
    name, equals, value = flag.partition("=")
    return name.replace("_", "-") + equals + value if flag.startswith("--") else flag


def check_flags(flags: list[str]) -> list[str]:
    for flag in flags:
        name = _dashed(flag).partition("=")[0].partition(".")[0]
        if name in _RESERVED:
            raise ValueError(f"{name} cannot be passed to vLLM: {_RESERVED[name]}")
    EngineFlags.read(flags)
    return flags


@dataclass(frozen=True)
class EngineFlags:
    """The few flags that decide placement and downloads. vLLM itself checks all of them later."""

    served_model_name: list[str] | None
    tensor_parallel_size: int
    pipeline_parallel_size: int
    data_parallel_size: int
    revision: str | None
    download_dir: str | None
    load_format: str

    @property
    def gpus(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size * self.data_parallel_size

    @classmethod
    def read(cls, flags: list[str]) -> "EngineFlags":
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        parser.add_argument("--served-model-name", nargs="+")
        for kind in ("tensor", "pipeline", "data"):
            parser.add_argument(f"--{kind}-parallel-size", f"-{kind[0]}p", type=int, default=1)
        parser.add_argument("--revision")
        parser.add_argument("--download-dir")
        parser.add_argument("--load-format", default="auto")
        try:
            return cls(**vars(parser.parse_known_args([_dashed(flag) for flag in flags])[0]))
        except argparse.ArgumentError as error:
            raise ValueError(str(error)) from None
