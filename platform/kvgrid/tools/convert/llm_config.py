"""Converts Ray's `LLMConfig`s into entries of `models`, and gathers what they say of the whole application."""

from pathlib import Path

from kvgrid.config.yaml_file import read_yaml
from kvgrid.tools.convert.cache import CacheSection
from kvgrid.tools.convert.engine import EngineArguments, convert_engine_kwargs, topology_of
from kvgrid.tools.convert.environment import convert_runtime_env, merge_runtime_envs
from kvgrid.tools.convert.fields import Fields, Heading, Note
from kvgrid.tools.convert.files import find_file
from kvgrid.tools.convert.placement import Placement
from kvgrid.tools.convert.scaling import convert_scaling
from kvgrid.tools.convert.source import convert_source
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

_OWN_TIMES = "kvgrid checks a replica every 2 s, and gives its requests 120 s to end."
_CONFIG_REASONS = {
    "server_cls": "kvgrid runs its own server around vLLM. Install a custom model as a vLLM plugin.",
    "callback_config": "kvgrid runs no callbacks. Do their work in the image, or in an init container.",
    "llm_engine": "kvgrid runs only vLLM.",
    "log_engine_metrics": "kvgrid exports vLLM's metrics unless engine_args.disable_log_stats is set.",
}
_DEPLOYMENT_REASONS = {
    "name": "kvgrid names a deployment after its model.",
    "request_router_config": "kvgrid routes each request by what is cached where, and by load.",
    "max_queued_requests": "The nearest is limits.queued_requests, which counts one tenant's requests at one gateway.",
    "logging_config": "Set logging_config on the application.",
    "health_check_period_s": _OWN_TIMES,
    "health_check_timeout_s": _OWN_TIMES,
    "graceful_shutdown_timeout_s": _OWN_TIMES,
    "graceful_shutdown_wait_loop_s": _OWN_TIMES,
}
_LORA_REASONS = {
    "max_num_adapters_per_replica": "A replica has all of lora_modules. engine_args.max_loras of them run at a time.",
}
_EXPERIMENTAL_REASONS = {"stream_batching_interval_ms": "kvgrid sends each token at once."}


class ModelConverter:
    """Converts the models of one Serve config."""

    def __init__(self, folder: Path, notes: list[Note]) -> None:
        """`folder` has the user's config."""
        self._folder = folder
        self._notes = notes
        self.cache = CacheSection(folder)
        self.top_level: JsonObject = {}
        """kvgrid's arguments other than `models` and `cache`."""
        self.server_variables: JsonObject = {}
        """Those that must be in the application's `runtime_env`."""

    def convert(self, entry: object, path: str, has_rank_replicas: bool) -> EngineArguments:
        """`entry` is an `LLMConfig` or its file's name. `has_rank_replicas` if Ray makes each DP rank a replica."""
        config = self._read(entry, path)
        deployment = config.section("deployment_config")
        actor = deployment.section("ray_actor_options")
        experimental = config.section("experimental_configs")
        engine = config.section("engine_kwargs")
        topology = topology_of(engine)

        source_variables: dict[str, str] = {}
        model = convert_source(config.section("model_loading_config"), source_variables)
        model |= convert_scaling(deployment, topology.ranks if has_rank_replicas else 1)
        runtime_env = self._runtime_env(config, actor, source_variables)
        placement = Placement(topology)
        placement.convert(config, deployment, actor, experimental)
        model |= placement.keys
        if runtime_env:
            model["runtime_env"] = runtime_env

        self.cache.take_connector(engine)
        self._take_api_key(engine)
        arguments = convert_engine_kwargs(engine)
        if placement.nodes is not None:
            arguments.setdefault("nnodes", placement.nodes)
        if arguments:
            model["engine_args"] = arguments

        _drop_lora(config.section("lora_config"), model.get("alias") or model["model"])
        if (gateways := experimental.take("num_ingress_replicas", int)) is not None:
            self.want_gateways(gateways)
        for key, default in (("llm_engine", "vLLM"), ("log_engine_metrics", True)):
            if config.left.get(key) == default:
                config.take(key)
        experimental.drop_rest(_EXPERIMENTAL_REASONS)
        deployment.drop_rest(_DEPLOYMENT_REASONS)
        config.drop_rest(_CONFIG_REASONS)
        return EngineArguments(model, engine)

    def take_runtime_env(self, owner: Fields) -> JsonObject:
        return convert_runtime_env(owner.section("runtime_env"), self.cache, self.server_variables)

    def want_gateways(self, count: int) -> None:
        self.top_level["gateways"] = max(count, self.top_level.get("gateways", 1))

    def _read(self, entry: object, path: str) -> Fields:
        if not isinstance(entry, str):
            return Fields(entry, path, self._notes)
        file = find_file(entry, self._folder)
        if file is None:
            raise SetupError(f"{path} names {entry}, which is neither in this directory nor beside the config.")
        return Fields(read_yaml(file), f"{entry}:", self._notes)

    def _runtime_env(self, config: Fields, actor: Fields, source_variables: dict[str, str]) -> JsonObject:
        given = [self.take_runtime_env(fields) for fields in (actor, config)]
        runtime_env = merge_runtime_envs({"env_vars": source_variables}, *given)
        if runtime_env.keys() - {"env_vars"}:
            text = (
                "Gateways load the model's config and tokenizer, and get only its env_vars. "
                "Move what those need to the application's runtime_env."
            )
            config.note(Heading.CHANGED, "runtime_env", text)
        return runtime_env

    def _take_api_key(self, engine: Fields) -> None:
        given = engine.take("api_key", str, list)
        if not given:
            return
        keys = [given] if isinstance(given, str) else given
        kept = self.top_level.setdefault("api_key", keys[0])
        if kept in keys:
            engine.note(Heading.CHANGED, "api_key", "It is now the top level's api_key, and holds for every model.")
        if any(key != kept for key in keys):
            text = "Only the first key in the file is kept. For more keys, or keys for some models, add tenants."
            engine.note(Heading.DROPPED, "api_key", text)


def _drop_lora(lora: Fields, model_id: str) -> None:
    lora.drop(
        "dynamic_lora_loading_path",
        "kvgrid loads no adapter on demand. Copy each to every node, and list it in engine_args.lora_modules under "
        f'the name that clients use: {{name: "{model_id}:ADAPTER", path: /adapters/ADAPTER}}.',
    )
    lora.drop_rest(_LORA_REASONS, otherwise="kvgrid does not download adapters.")
