"""Checks what Ray and vLLM would say of a config. The result is the same on every machine that has the same files."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from kvgrid.cluster.serve_proxy import HAPROXY_HOSTS, HAPROXY_VARIABLE
from kvgrid.config.engine_flags import USUAL_GPUS_PER_NODE, flag_problems
from kvgrid.config.manifests import member
from kvgrid.config.section import list_problems
from kvgrid.config.settings import ModelSettings, Settings
from kvgrid.engine.argument_report import Objection, Question
from kvgrid.tools.ask_parser import ask_parser
from kvgrid.tools.doctor.findings import Finding, failure, ok, warning
from kvgrid.tools.up.config_file import ConfigFile
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

CORRECT_IT = "Correct it: docs/configuration.md has every key. The other checks ran without it."


def check_with_ray(settings: Settings, file: ConfigFile) -> Iterator[Finding]:
    """Ray is imported only if the config has something for it to judge."""
    if file.serve_config is None and not any(map(_has_ray_settings, settings.models)):
        yield from map(_as_warning, settings.warnings)
        return
    from kvgrid.config.serve_options import application_problems, application_warnings

    for problem in application_problems(settings, {"env_vars": file.variables}):
        yield failure("config", problem, CORRECT_IT)
    yield from map(_as_warning, application_warnings(settings))
    if file.serve_config is not None:
        yield from _check_serve_config(file.serve_config)


def _as_warning(text: str) -> Finding:
    message, _, fix = text.partition(". ")
    return warning("config", f"{message}.", fix)


def _has_ray_settings(model: ModelSettings) -> bool:
    return model.autoscaling is not None or bool(model.runtime_env or model.node_selector or model.accelerator_type)


def _check_serve_config(serve_config: JsonObject) -> Iterator[Finding]:
    from ray.serve.schema import ServeDeploySchema

    try:
        ServeDeploySchema.model_validate(serve_config)
    except ValidationError as error:
        for problem in list_problems(error):
            yield failure("config", problem, "Correct it, or `serve deploy` refuses the file.")
    if member(serve_config, "controller_options", "runtime_env", "env_vars", HAPROXY_VARIABLE) != "1":
        return
    host = member(serve_config, "http_options", "host")
    if host not in (None, *HAPROXY_HOSTS):
        message = f"Serve's HAProxy cannot reach gateways on http_options.host {host}."
        yield failure("config", message, f"Use 127.0.0.1 or 0.0.0.0, or remove {HAPROXY_VARIABLE}.")
    if member(serve_config, "http_options", "ssl_certfile"):
        fix = f"End TLS before it and remove http_options.ssl_certfile, or remove {HAPROXY_VARIABLE}."
        yield failure("config", "Serve's HAProxy does not speak TLS.", fix)


def check_large_replicas(settings: Settings) -> Iterator[Finding]:
    """A replica that fits no node is spread over several at start, and some settings then no longer work."""
    for position, model in enumerate(settings.models):
        flags = model.flags
        if model.device == "cpu" or flags.nnodes is not None or not flags.may_span_nodes:
            continue
        nodes = flags.topology.spread(USUAL_GPUS_PER_NODE).nodes
        problems = list(flag_problems([*model.engine_args, f"--nnodes={nodes}"], allow_connector=True))
        if model.max_replicas_per_node is not None:
            problems.append("Serve allows no max_replicas_per_node")
        for problem in problems:
            message = f"models.{position} spans nodes unless one has {flags.gpus} GPUs, and then {problem}."
            yield failure("config", message, "Remove that setting, or set engine_args.nnodes to 1 for so large a node.")


def check_engine_args(settings: Settings, has_every_file: bool) -> Iterator[Finding]:
    """Unless this machine `has_every_file` that the server will have, an absent file is only a warning."""
    questions = [
        Question(model.model, model.engine_args, model.env_vars, Path(model.model, "config.json").is_file())
        for model in settings.models
    ]
    try:
        answers = ask_parser(questions)
    except SetupError as error:
        yield failure("engine_args", str(error), 'See whether `python -c "import vllm"` works here.')
        return
    for position, (question, objections) in enumerate(zip(questions, answers, strict=True)):
        path = f"models.{position}.engine_args"
        yield from (_finding(path, objection, has_every_file) for objection in objections)
        if question.flags and not objections:
            against = " for this model" if question.opens_model else ", and was not shown the model"
            yield ok("engine_args", f"vLLM accepts {path}{against}.")


def _finding(path: str, objection: Objection, has_every_file: bool) -> Finding:
    message = f"{path}: {objection.message}"
    if objection.kind == "absent":
        report = failure if has_every_file else warning
        return report("engine_args", message, "Every node with a replica or a gateway needs that file.")
    if objection.kind == "abbreviated":
        return warning("engine_args", message, "Write the name in full.")
    return failure("engine_args", message, "Correct it: `vllm serve --help=all` lists the flags.")
