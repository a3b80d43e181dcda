"""vLLM's command-line flags as kvgrid handles them before vLLM is imported."""

import argparse
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from kvgrid.config.topology import Topology
from kvgrid.config.yaml_file import read_yaml
from kvgrid_cache.types.errors import SetupError

USUAL_GPUS_PER_NODE = 8
_TOKEN_FLAG = "--hf-token"
_FILE_FLAG = "--config"
_OVERRIDDEN_IN_FILE = ("model", "host", "port", "prefix-caching-hash-algo")
"""A file written for `vllm serve` often has these keys, and a release has accepted them there."""
_RESERVED = {
    "--model": "use the `model` key (--model before the --)",
    "--host": "set http_options in the Serve config",
    "--port": "set http_options in the Serve config (--port before the --)",
    "--api-key": "use the `api_key` key (--api-key before the --)",
    "--prefix-caching-hash-algo": "cache keys need sha256_cbor",
}
"""The flags that kvgrid sets itself, each with what to tell a user who gives it."""
_CONNECTOR_FLAGS = {
    "--kv-transfer-config": "kvgrid is the engine's KV connector",
    "--kv-offloading-size": "kvgrid is the engine's KV connector; size it with cache.dram",
}
"""The flags that turn kvgrid's tiers off."""
_NODE_FLAGS = dict.fromkeys(
    ("--node-rank", "-r", "--master-addr", "--headless", "--data-parallel-address", "-dpa"),
    "with --nnodes, kvgrid starts vLLM on each node itself",
)


def to_flags(arguments: object) -> object:
    """Turns `{max_model_len: 8192, enable_lora: true}` into flags. A list is taken to be flags already."""
    if arguments is None:
        return []
    return mapping_to_flags(arguments) if isinstance(arguments, Mapping) else arguments


def mapping_to_flags(arguments: Mapping[str, object]) -> list[str]:
    flags = []
    for key, value in arguments.items():
        name = str(key).lstrip("-").replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list):
            flags.append(f"--{name}")
            flags.extend(_flag_value(item) for item in value)
        elif value is not None:
            flags.append(f"--{name}={_flag_value(value)}")
    return flags


def _flag_value(value: object) -> str:
    return json.dumps(value) if isinstance(value, Mapping) else str(value)


def _dashed(flag: str) -> str:
    """Turns `--max_model_len=8` into `--max-model-len=8`. vLLM accepts both spellings."""
    if not flag.startswith("--"):
        return flag
    name, equals, value = flag.partition("=")
    return name.replace("_", "-") + equals + value


def with_file_inlined(flags: list[str]) -> list[str]:
    """Replaces vLLM's `--config FILE` by the file's flags. They come first, so that the others override them.

    kvgrid must see them to place a replica, and to refuse the reserved ones. Raises `ValueError` for a bad file.
    """
    others = []
    files = []
    remaining = iter(flags)
    for flag in remaining:
        name, has_value, value = flag.partition("=")
        if name == _FILE_FLAG:
            files.append(value if has_value else next(remaining, ""))
        else:
            others.append(flag)
    if not files:
        return flags
    if len(files) > 1 or not files[0]:
        raise ValueError(f"{_FILE_FLAG} must name one file")
    try:
        content = read_yaml(Path(files[0]))
    except SetupError as error:
        raise ValueError(str(error)) from None
    if not isinstance(content, dict) or "config" in content:
        raise ValueError(f"{files[0]} must hold a mapping of vLLM's arguments, and name no further file")
    arguments = {}
    for key, value in content.items():
        name = str(key).replace("_", "-")
        if name in _OVERRIDDEN_IN_FILE:
            warnings.warn(f"{files[0]}: {key} has no effect: {_RESERVED[f'--{name}']}", stacklevel=1)
        elif value != []:
            arguments[key] = value
    return [*mapping_to_flags(arguments), *others]


def check_flags(flags: list[str], allow_connector: bool = False) -> list[str]:
    """Returns the flags unchanged. Raises `ValueError` if `flag_problems` finds any."""
    problems = "; ".join(flag_problems(flags, allow_connector))
    if problems:
        raise ValueError(problems)
    return flags


def flag_problems(flags: list[str], allow_connector: bool = False) -> Iterator[str]:
    """Names each flag that is reserved, or that `EngineFlags` cannot read."""
    reserved = _RESERVED if allow_connector else _RESERVED | _CONNECTOR_FLAGS
    try:
        known = EngineFlags.read(flags)
    except ValueError as error:
        yield str(error)
        known = EngineFlags.read([])
    topology = known.topology
    if topology.nodes > 1:
        reserved = reserved | _NODE_FLAGS
        if "ray" in (known.distributed_executor_backend, known.data_parallel_backend):
            yield "vLLM's `ray` backend cannot be used: kvgrid places the engine on its nodes itself"
    for flag in flags:
        name = flag_name(flag)
        if name in reserved:
            yield f"{name} cannot be passed to vLLM: {reserved[name]}"
    if not topology.is_even:
        yield (
            f"--nnodes {topology.nodes} cannot share out {topology.ranks} data-parallel rank(s) of "
            f"{topology.workers_per_rank} worker(s): each node must have whole ranks, or an equal part of one"
        )


def flag_name(flag: str) -> str:
    """vLLM takes one member of a JSON flag as `--flag.member`. Its name is then `--flag`."""
    return _dashed(flag).partition("=")[0].partition(".")[0]


def flag_groups(flags: list[str]) -> dict[str, list[str]]:
    """Each flag with its values, by `flag_name`. Values before the first flag come under the empty name."""
    groups: dict[str, list[str]] = {}
    name = ""
    for flag in flags:
        if re.match(r"--?[A-Za-z]", flag):
            name = flag_name(flag)
        groups.setdefault(name, []).append(flag)
    return groups


def without_token(flags: list[str]) -> list[str]:
    """The flags without Hugging Face's token, which is a secret."""
    kept = []
    follows_token_flag = False
    for flag in flags:
        name, has_value, _ = _dashed(flag).partition("=")
        is_token = follows_token_flag and not flag.startswith("-")
        if name != _TOKEN_FLAG and not is_token:
            kept.append(flag)
        follows_token_flag = name == _TOKEN_FLAG and not has_value
    return kept


@dataclass(frozen=True)
class EngineFlags:
    """The few flags that decide placement and downloads. vLLM itself checks all of them later."""

    served_model_name: list[str] | None
    tensor_parallel_size: int
    pipeline_parallel_size: int
    data_parallel_size: int
    nnodes: int | None
    distributed_executor_backend: str | None
    data_parallel_backend: str | None
    revision: str | None
    download_dir: str | None
    load_format: str
    lora_modules: list[str] | None
    hf_token: str | None = field(repr=False)

    @property
    def gpus(self) -> int:
        """How many GPUs one replica needs."""
        return self.tensor_parallel_size * self.pipeline_parallel_size * self.data_parallel_size

    @property
    def adapter_names(self) -> list[str]:
        """vLLM takes an adapter as `NAME=PATH` or as JSON. It refuses any other form itself."""
        names = []
        for module in self.lora_modules or ():
            if "=" in module and "," not in module:
                names.append(module.partition("=")[0])
                continue
            with suppress(ValueError, TypeError, KeyError):
                names.append(str(json.loads(module)["name"]))
        return names

    @property
    def topology(self) -> Topology:
        nodes = 1 if self.nnodes is None else self.nnodes
        return Topology(nodes, self.data_parallel_size, self.tensor_parallel_size * self.pipeline_parallel_size)

    @property
    def may_span_nodes(self) -> bool:
        """Without `--nnodes`, a replica that would fit a usual node waits for one, since that may join later."""
        return self.gpus > USUAL_GPUS_PER_NODE if self.nnodes is None else self.nnodes > 1

    @classmethod
    def read(cls, flags: list[str]) -> "EngineFlags":
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        parser.add_argument("--served-model-name", nargs="+")
        parser.add_argument("--tensor-parallel-size", "-tp", type=int, default=1)
        parser.add_argument("--pipeline-parallel-size", "-pp", type=int, default=1)
        parser.add_argument("--data-parallel-size", "-dp", type=int, default=1)
        parser.add_argument("--nnodes", "-n", type=int)
        parser.add_argument("--distributed-executor-backend")
        parser.add_argument("--data-parallel-backend", "-dpb")
        parser.add_argument("--revision")
        parser.add_argument("--download-dir")
        parser.add_argument("--load-format", default="auto")
        parser.add_argument("--lora-modules", nargs="*")
        parser.add_argument(_TOKEN_FLAG, nargs="?")  # with no value it means the token of the last login
        try:
            known, _ = parser.parse_known_args([_dashed(flag) for flag in flags])
        except argparse.ArgumentError as error:
            raise ValueError(str(error)) from None
        return cls(**vars(known))
