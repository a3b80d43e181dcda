"""Has vLLM judge the models that an update would start, before Serve stops anything for them."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Sequence

import ray
from ray.exceptions import GetTimeoutError, RuntimeEnvSetupError

from kvgrid.config.serve_options import replica_runtime_env
from kvgrid.config.settings import ModelSettings
from kvgrid.engine.argument_report import Question
from kvgrid.engine.environment import prepare_process
from kvgrid.engine.token_cache import TokenCache
from kvgrid.weights import fetch_model
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

_TIMEOUT_S = 900
"""Ray itself allows 600 s to install a `runtime_env`."""


def check_models(models: Sequence[ModelSettings], runtime_env: JsonObject, placement: JsonObject) -> None:
    """Raises one `SetupError` with each model's problem. `runtime_env` is the application's.

    Each task imports vLLM, which takes seconds and a gigabyte. So models with the same `runtime_env` share a task, and
    the tasks run in turn. `placement` has the actor options of the gateways.
    """
    by_environment: defaultdict[str, list[ModelSettings]] = defaultdict(list)
    for model in models:
        environment = replica_runtime_env(model, runtime_env)
        by_environment[json.dumps(environment, sort_keys=True)].append(model)

    problems = []
    for environment_json, group in by_environment.items():
        options = {"num_cpus": 0, "max_calls": 1, "runtime_env": json.loads(environment_json), **placement}
        task = ray.remote(**options)(find_problems).remote(group)
        try:
            problems += ray.get(task, timeout=_TIMEOUT_S)
        except GetTimeoutError:
            ray.cancel(task, force=True)
            names = ", ".join(model.names[0] for model in group)
            raise SetupError(f"vLLM has not read {names} in {_TIMEOUT_S} s. Check the models' sources.") from None
        except RuntimeEnvSetupError as error:
            problems.append(f"{group[0].names[0]}: Ray cannot set up its runtime_env: {error}")
    if problems:
        raise SetupError(f"Invalid configuration: {'; '.join(problems)}")


def find_problems(models: Sequence[ModelSettings]) -> list[str]:
    """Makes `kvgrid doctor`'s check of each model, and then reads its tokenizer as a gateway would."""
    prepare_process(on_gpu=False)

    from kvgrid.engine.argument_check import find_objections
    from kvgrid.engine.arguments import FlagParser
    from kvgrid.engine.render.renderer import Renderer

    parser = FlagParser()
    problems = []
    for model in models:
        try:
            fetch_model(model, weights=False)
            objections = find_objections(Question(model.model, model.engine_args, opens_model=True), parser)
            found = [each.message for each in objections if each.kind != "abbreviated"]
            if not found:
                asyncio.run(Renderer.start(model, TokenCache(0)))
        except Exception as error:  # vLLM refuses with errors of many kinds, whose later lines may quote a token
            found = str(error).strip().splitlines()[:1] or [type(error).__name__]
        problems += [f"{model.names[0]}: {problem}" for problem in found]
    return problems
