"""vLLM's command-line flags as kvgrid handles them before vLLM is imported."""

import argparse
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from kvgrid.config.flag_names import flag_groups, flag_name, spelled_out
from kvgrid.config.topology import Topology
from kvgrid.config.unsupported_flags import CONNECTORS, REFUSED, REFUSED_WITH_NODES, WITHOUT_EFFECT

USUAL_GPUS_PER_NODE = 8
_TOKEN_FLAG = "--hf-token"
_JSON_LISTS = ("--allowed-origins", "--allowed-methods", "--allowed-headers")
"""vLLM takes each of these lists as one value, in JSON."""
_REPEATED = ("--middleware",)
"""vLLM takes these once for each item."""
_NULL_IS_NOT_THE_DEFAULT = ("--prefix-cache-retention-interval",)


def to_flags(arguments: object) -> object:
    """Turns `{max_model_len: 8192, enable_lora: true}` into flags. A list is taken to be flags already.

    Raises `ValueError` for a mapping that gives one flag twice.
    """
    if arguments is None:
        return []
    return mapping_to_flags(arguments) if isinstance(arguments, Mapping) else arguments


def mapping_to_flags(arguments: Mapping[str, object]) -> list[str]:
    flags = []
    key_by_flag: dict[str, str] = {}
    for key, value in arguments.items():
        name, dot, member = str(key).lstrip("-").partition(".")
        flag = f"--{name.replace('_', '-')}{dot}{member}"  # a member keeps its underscores
        first_key = key_by_flag.setdefault(flag, key)
        if first_key != key and arguments[first_key] != value:
            raise ValueError(f"{first_key} and {key} are the same argument, and have different values")
        flags += _member_flags(flag, value) if member else _flags(flag, value)
    return flags


def _flags(flag: str, value: object) -> list[str]:
    if value is None:
        return [f"{flag}=None"] if flag in _NULL_IS_NOT_THE_DEFAULT else []
    if isinstance(value, bool):
        return [flag if value else flag.replace("--", "--no-", 1)]
    if not isinstance(value, list):
        return [f"{flag}={_text(value)}"]
    if not value:
        return []
    if flag in _JSON_LISTS and not _text(value[0]).startswith("["):
        return [f"{flag}={_json(value)}"]
    if flag in _REPEATED:
        return [f"{flag}={_text(item)}" for item in value]
    return [flag, *map(_text, value)]


def _member_flags(flag: str, value: object) -> list[str]:
    """vLLM reads the value of `--flag.member` as JSON if it can. `--flag.member+` adds text to a list."""
    if flag.endswith("+") and isinstance(value, list):
        return [f"{flag}={_text(item)}" for item in value]
    return [f"{flag}={value if isinstance(value, str) else _json(value)}"]


def _text(value: object) -> str:
    return _json(value) if isinstance(value, Mapping) else str(value)


def _json(value: object) -> str:
    return json.dumps(value, default=str)  # YAML has dates, and JSON does not


def check_flags(flags: list[str], allow_connector: bool = False) -> list[str]:
    """Returns the flags unchanged. Raises `ValueError` if `flag_problems` finds any."""
    problems = "; ".join(flag_problems(flags, allow_connector))
    if problems:
        raise ValueError(problems)
    return flags


def flag_problems(flags: list[str], allow_connector: bool = False) -> Iterator[str]:
    """Names each flag that is reserved, or that `EngineFlags` cannot read."""
    reserved = REFUSED if allow_connector else REFUSED | CONNECTORS
    try:
        known = EngineFlags.read(flags)
    except ValueError as error:
        yield str(error)
        known = EngineFlags.read([])
    topology = known.topology
    if topology.nodes > 1:
        reserved = reserved | REFUSED_WITH_NODES
        if "ray" in (known.distributed_executor_backend, known.data_parallel_backend):
            yield "vLLM's `ray` backend cannot be used: kvgrid places the engine on its nodes itself"
    for name in flag_groups(flags):
        if not name:
            yield "it begins with a value that belongs to no flag"
        elif name in reserved:
            yield f"{name} cannot be passed to vLLM: {reserved[name]}"
    if not topology.is_even:
        yield (
            f"--nnodes {topology.nodes} cannot share out {topology.ranks} data-parallel rank(s) of "
            f"{topology.workers_per_rank} worker(s): each node must have whole ranks, or an equal part of one"
        )


def flag_warnings(flags: list[str]) -> list[str]:
    """Names each flag that has no effect under kvgrid, and says why."""
    return [f"{name} has no effect: {WITHOUT_EFFECT[name]}" for name in flag_groups(flags) if name in WITHOUT_EFFECT]


def without_token(flags: list[str]) -> list[str]:
    """The flags without Hugging Face's token, which is a secret."""
    kept = []
    follows_token_flag = False
    for flag in flags:
        name = flag_name(flag)
        is_token = follows_token_flag and not flag.startswith("-")
        if name != _TOKEN_FLAG and not is_token:
            kept.append(flag)
        follows_token_flag = name == _TOKEN_FLAG and "=" not in flag
    return kept


@dataclass(frozen=True)
class EngineFlags:
    """The few flags that decide placement and downloads. vLLM itself checks all of them later."""

    served_model_name: list[str] | None
    tensor_parallel_size: int
    pipeline_parallel_size: int
    prefill_context_parallel_size: int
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
        return self.topology.ranks * self.topology.workers_per_rank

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
        workers = self.tensor_parallel_size * self.pipeline_parallel_size * self.prefill_context_parallel_size
        return Topology(nodes, self.data_parallel_size, workers)

    @property
    def may_span_nodes(self) -> bool:
        """Without `--nnodes`, a replica that would fit a usual node waits for one, since that may join later."""
        return self.gpus > USUAL_GPUS_PER_NODE if self.nnodes is None else self.nnodes > 1

    @classmethod
    def read(cls, flags: list[str]) -> "EngineFlags":
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        parser.add_argument("--served-model-name", nargs="+", type=_served_name)
        for kind in ("tensor", "pipeline", "prefill-context", "data"):
            parser.add_argument(f"--{kind}-parallel-size", type=_size, default=1)
        parser.add_argument("--nnodes", type=int)
        parser.add_argument("--distributed-executor-backend", type=_optional)
        parser.add_argument("--data-parallel-backend")
        parser.add_argument("--revision", type=_optional)
        parser.add_argument("--download-dir", type=_optional)
        parser.add_argument("--load-format", default="auto")
        parser.add_argument("--lora-modules", nargs="*")
        parser.add_argument(_TOKEN_FLAG, nargs="?")  # with no value it means the token of the last login
        try:
            known, _ = parser.parse_known_args([spelled_out(flag) for flag in flags])
        except argparse.ArgumentError as error:
            raise ValueError(str(error)) from None
        return cls(**vars(known))


def _optional(text: str) -> str | None:
    """As vLLM reads a value that may be absent."""
    return None if text in ("", "None") else text


def _served_name(text: str) -> str:
    if _optional(text) is None:
        raise argparse.ArgumentTypeError(f"vLLM takes {text!r} to mean no name")
    return text


def _size(text: str) -> int:
    try:
        size = int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"invalid int value: {text!r}") from None
    if size < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return size
