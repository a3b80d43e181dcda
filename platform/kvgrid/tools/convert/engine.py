"""Converts `engine_kwargs`. Both are vLLM's arguments, but kvgrid sets some, and vLLM has dropped others."""

from typing import NamedTuple

from kvgrid.config.engine_flags import mapping_to_flags
from kvgrid.config.flag_names import flag_name
from kvgrid.config.topology import Topology
from kvgrid.config.unsupported_flags import OTHER_SERVER, WITHOUT_EFFECT
from kvgrid.engine.argument_report import Question
from kvgrid.engine.environment import SUPPORTED_VLLM
from kvgrid.tools.ask_parser import ask_parser
from kvgrid.tools.convert.fields import Fields, Heading
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

_IN_SERVE = "Serve listens, as its http_options say."
_REASONS = {
    "model": "The weights come from model_source.",
    "host": _IN_SERVE,
    "port": _IN_SERVE,
    "prefix_caching_hash_algo": "kvgrid's keys need sha256_cbor.",
    "data_parallel_rank": "kvgrid starts every rank itself.",
    "data_parallel_address": "kvgrid starts every rank itself.",
}
_POOLING_TASKS = {"embed": "embed", "embedding": "embed", "classify": "classify", "score": "classify"}
"""vLLM's former `task`, and the `convert` that has taken its place beside `runner: pooling`."""


class EngineArguments(NamedTuple):
    """One model's arguments, which vLLM has yet to see."""

    model: JsonObject
    given: Fields


def topology_of(engine: Fields) -> Topology:
    sizes = []
    for key in (
        "data_parallel_size",
        "tensor_parallel_size",
        "pipeline_parallel_size",
        "prefill_context_parallel_size",
    ):
        size = engine.left.get(key, 1)
        if isinstance(size, str) and size.isdecimal():  # templates often write a number in quotes
            size = int(size)
        if type(size) is not int or size < 1:
            raise SetupError(f"{engine.path_of(key)} must be a whole number from 1 up.")
        sizes.append(size)
    ranks, tensor, pipeline, context = sizes
    return Topology(ranks=ranks, workers_per_rank=tensor * pipeline * context)


def convert_engine_kwargs(engine: Fields) -> JsonObject:
    for key, reason in _REASONS.items():
        engine.drop(key, reason)
    for key in ("distributed_executor_backend", "data_parallel_backend"):
        if engine.left.get(key) == "ray":
            engine.drop(key, "kvgrid places the workers itself, also on several nodes.")
    task = str(engine.left.get("task"))
    if task in _POOLING_TASKS:
        engine.take("task")
        engine.left = {"runner": "pooling", "convert": _POOLING_TASKS[task]} | engine.left
    for key in [key for key, value in engine.left.items() if value == []]:
        engine.drop(key, "vLLM's flags cannot be an empty list, so its default applies.")
    unsupported = OTHER_SERVER | WITHOUT_EFFECT
    for key, value in list(engine.left.items()):
        name = _flag_of(key, value)
        if name in unsupported:
            engine.drop(key, f"{name} has no effect: {unsupported[name]}.")
    try:
        mapping_to_flags(engine.left)
    except ValueError as error:
        raise SetupError(f"{engine.path}: {error}.") from None
    return dict(engine.left)


def _flag_of(key: str, value: object) -> str:
    return flag_name(mapping_to_flags({key: value})[0])


def drop_what_vllm_lacks(engines: list[EngineArguments]) -> None:
    """Asks vLLM, and takes the arguments that it does not have out of each model's `engine_args`."""
    questions = [Question(model["model"], mapping_to_flags(model.get("engine_args", {}))) for model, _ in engines]
    for (model, given), objections in zip(engines, ask_parser(questions), strict=True):
        arguments = model.get("engine_args", {})
        keys = {_flag_of(key, value): key for key, value in arguments.items()}
        for kind, flag, message in objections:
            key = keys.get(flag or "", "")
            if key and kind in ("unknown", "abbreviated"):
                del arguments[key]
                # It is no typo, since Ray refuses those. So the most similar flag would mislead.
                given.note(Heading.DROPPED, key, f"vLLM {SUPPORTED_VLLM} has no such argument.")
            else:
                given.note(Heading.TO_DO, key, f"It is kept, but vLLM objects here: {message}")
        if not arguments:
            model.pop("engine_args", None)
