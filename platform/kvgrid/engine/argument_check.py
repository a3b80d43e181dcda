"""Finds all that vLLM has against a model's flags, where its parser would stop at the first fault.

Run as a module, it reads `Question`s as JSON from its input, and prints the `Objection`s to each.
"""

import copy
import difflib
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Annotated
from unittest.mock import patch

import msgspec
from pydantic import TypeAdapter, ValidationError
from vllm import AsyncEngineArgs, config
from vllm.entrypoints.common.cli_args import validate_api_server_args

from kvgrid.config.flag_names import flag_groups
from kvgrid.config.settings import ModelSettings
from kvgrid.engine.argument_report import ANSWER_MARK, Objection, Question
from kvgrid.engine.arguments import NEEDS_GPU, REJECTION, FlagParser, resolve_model
from kvgrid.engine.own_connector import adopt_own_connector
from kvgrid.engine.spanning import check_topology
from kvgrid_cache.types.errors import SetupError

_CONFIGS_WITH_RANGES = (
    config.ModelConfig,
    config.CacheConfig,
    config.SchedulerConfig,
    config.ParallelConfig,
    config.LoRAConfig,
)
"""The parser takes any number. These check its range when an engine starts."""
_FILE_ARGUMENTS = ("chat_template", "tool_parser_plugin", "reasoning_parser_plugin")


def find_objections(question: Question, parser: FlagParser) -> list[Objection]:
    objections: list[Objection] = []
    usable: list[str] = []
    for name, group in flag_groups(question.flags).items():
        found = list(_check_flag(name, group, parser))
        objections += found
        if all(objection.kind == "abbreviated" for objection in found):
            usable += group
    # A flag that was left out may be one that the others need, so their faults are then no longer certain.
    is_whole = len(usable) == len(question.flags)
    settings = ModelSettings.model_construct(model=question.model, engine_args=usable)
    with patch.dict(os.environ, question.variables):
        together = list(_check_together(settings, parser, question.opens_model and is_whole))
    faulty = [objection.flag for objection in objections if objection.kind in ("refused", "absent") and objection.flag]
    return objections + [each for each in together if not any(flag in each.message for flag in faulty)]


def _check_flag(name: str, group: list[str], parser: FlagParser) -> Iterator[Objection]:
    if not name:
        yield Objection("refused", None, "it begins with a value that belongs to no flag")
        return
    if not parser.knows(name):
        yield _about_unknown(name, parser)
        return
    try:
        arguments = parser.parse_flags(group)
    except (SetupError, ValueError, TypeError) as error:
        cause = _first_line(error).removeprefix(REJECTION)
        if cause.startswith("unrecognized arguments"):  # it quotes them, and one may be a token
            cause = f"vLLM does not take {name} with the values that follow it"
        yield Objection("refused", name, cause if name in cause else f"{name}: {cause}")
        return
    yield from _check_values(name, arguments, parser.defaults)


def _about_unknown(name: str, parser: FlagParser) -> Objection:
    """It does not quote the flag's value, which may be a token."""
    completions = [known for known in parser.names if known.startswith(name)]
    if len(completions) == 1:
        return Objection("abbreviated", name, f"vLLM takes {name} as short for {completions[0]}")
    asked = name.replace("--no-", "--", 1)  # `key: false` in a config
    closest = difflib.get_close_matches(asked, parser.names, n=1, cutoff=0.8)
    advice = f"; did you mean {closest[0]}?" if closest else ""
    return Objection("unknown", name, f"vLLM has no flag {asked}{advice}")


def _check_values(name: str, arguments: Namespace, defaults: Namespace) -> Iterator[Objection]:
    for key, value in vars(arguments).items():
        is_plain = type(value) in (int, float, str)
        if not is_plain or value == getattr(defaults, key):
            continue
        if key in _FILE_ARGUMENTS and "{" not in value and value.endswith((".py", ".jinja")):
            if not os.path.exists(value):  # noqa: PTH110 (`Path.exists` raises for a name that is too long)
                yield Objection("absent", name, f"{name}: {value} does not exist")
        elif not isinstance(value, str):
            yield from _check_range(name, key, value)


def _check_range(name: str, key: str, value: float) -> Iterator[Objection]:
    for config_class in _CONFIGS_WITH_RANGES:
        field = config_class.__pydantic_fields__.get(key)
        bounds = [item for item in field.metadata if type(item).__module__ == "annotated_types"] if field else []
        if not bounds:
            continue
        try:
            TypeAdapter(Annotated[float, *bounds]).validate_python(value)
        except ValidationError as error:
            yield Objection("refused", name, f"{name}: {error.errors()[0]['msg']}")
        return


def _check_together(settings: ModelSettings, parser: FlagParser, opens_model: bool) -> Iterator[Objection]:
    """The steps that a gateway and a replica take before they load anything."""
    try:
        arguments = copy.deepcopy(parser.parse_model(settings))  # vLLM changes the parser's defaults in place
        # Offline, vLLM at once looks for the model and the tokenizer in Hugging Face's cache.
        arguments.tokenizer = None
        if not opens_model:
            arguments.model = os.curdir
        engine_arguments = AsyncEngineArgs.from_cli_args(arguments)
    except Exception as error:  # a plugin may raise anything
        yield Objection("refused", None, _first_line(error).removeprefix(REJECTION))
        return
    arguments.structured_outputs_config = engine_arguments.create_structured_outputs_config()
    try:
        validate_api_server_args(arguments)
    except KeyError as error:
        yield Objection("refused", None, error.args[0])
    try:
        adopt_own_connector(engine_arguments)
    except ValueError as error:
        yield Objection("refused", None, str(error))
    if not opens_model:
        return
    for name in NEEDS_GPU:
        setattr(engine_arguments, name, False)
    try:
        check_topology(settings.flags.topology, resolve_model(engine_arguments))
    except OSError as error:
        yield Objection("absent", None, _first_line(error))
    except Exception as error:  # a model's own code may raise anything
        yield Objection("refused", None, _first_line(error))


def _first_line(error: Exception) -> str:
    """A `ValidationError`'s own text quotes every argument, among them the token."""
    text = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
    return text.removeprefix("Value error, ").strip().partition("\n")[0] or type(error).__name__


def main() -> None:
    questions = msgspec.json.decode(sys.stdin.buffer.read(), type=list[Question])
    parser = FlagParser()
    answers = [find_objections(question, parser) for question in questions]
    print(f"\n{ANSWER_MARK}{msgspec.json.encode(answers).decode()}")


if __name__ == "__main__":
    main()
