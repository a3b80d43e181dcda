"""Converts the arguments of Ray Serve LLM's builders, and the Serve config around them."""

from pathlib import Path

from kvgrid.cluster.serve_proxy import HAPROXY_VARIABLE
from kvgrid.config.engine_flags import EngineFlags, mapping_to_flags
from kvgrid.config.manifests import mappings_in, member
from kvgrid.config.ray_llm_keys import APPLICATION_KEYS
from kvgrid.tools.convert.engine import EngineArguments
from kvgrid.tools.convert.environment import merge_runtime_envs
from kvgrid.tools.convert.fields import Fields, Heading, Note
from kvgrid.tools.convert.llm_config import ModelConverter
from kvgrid.tools.convert.scaling import add_replicas
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

_IMPORT_PATH = "kvgrid.app:build"
_KEPT_KEYS = ("name", "route_prefix", "logging_config", "host", "port")
_OTHER_NAMES = "It is for Ray Serve LLM's deployments, and kvgrid's have other names. Set each model's own keys."
_APPLICATION_REASONS = dict.fromkeys(("deployments", "autoscaling_policy", "external_scaler_enabled"), _OTHER_NAMES)
_ARGUMENT_REASONS = {"ingress_cls_config": "kvgrid's gateway cannot be replaced. It has keys, tenants and limits."}


def is_llm_application(application: object) -> bool:
    """It goes by the arguments, since the builders' import paths have changed from release to release."""
    return any(member(application, "args", key) is not None for key in APPLICATION_KEYS)


class ApplicationConverter:
    """Makes one kvgrid application of all the LLM applications of a Serve config, since a node has one cache."""

    def __init__(self, folder: Path, notes: list[Note]) -> None:
        self._notes = notes
        self._models = ModelConverter(folder, notes)
        self.engines: list[EngineArguments] = []
        self.arguments: JsonObject = {}
        """The `args` of kvgrid's application."""

    def convert_serve_config(self, serve_config: JsonObject) -> JsonObject:
        """Other applications and Serve's own options stay as they are."""
        applications = mappings_in(serve_config["applications"])
        positions = [position for position, each in enumerate(applications) if is_llm_application(each)]
        # With a router, clients use its route, and it repeats the models of the applications behind it.
        routers = [position for position in positions if "model_applications" in applications[position]["args"]]
        main = (routers or positions)[0]
        ours: JsonObject = {}
        for position in positions:
            fields = Fields(applications[position], f"applications.{position}", self._notes)
            if position == main:
                ours |= {key: fields.take(key) for key in _KEPT_KEYS if key in fields.left}
            else:
                self._note_merged(fields, applications[main])
            ours |= self._convert_application(fields, is_router=position in routers, is_alone=len(positions) == 1)
        if member(serve_config, "controller_options", "runtime_env", "env_vars", HAPROXY_VARIABLE) is None:
            text = "Turn on Serve's HAProxy, unless the nodes do: see docs/deploying.md#haproxy."
            self._notes.append(Note(Heading.TO_DO, "", text))
        applications[main] = self.application(ours)
        kept = [each for position, each in enumerate(applications) if position == main or position not in positions]
        return serve_config | {"applications": kept}

    def application(self, keys: JsonObject) -> JsonObject:
        """kvgrid's application, with `keys` such as its name."""
        runtime_env = merge_runtime_envs(keys.get("runtime_env", {}), {"env_vars": self._models.server_variables})
        with_environment = keys | {"runtime_env": runtime_env} if runtime_env else keys
        return with_environment | {"import_path": _IMPORT_PATH, "args": self.arguments}

    def _convert_application(self, application: Fields, is_router: bool, is_alone: bool) -> JsonObject:
        """Returns its `runtime_env` under that key, unless its models have taken it."""
        if not str(application.take("import_path")).startswith("ray."):
            application.note(Heading.DROPPED, "import_path", "What your own builder adds to Ray's is not carried over.")
        runtime_env = self._models.take_runtime_env(application)
        if is_router:
            if runtime_env:
                application.note(Heading.DROPPED, "runtime_env", "It was for Ray's router alone.")
            application.drop("args", "kvgrid's gateway routes by model. The models come from their own applications.")
            application.drop_rest(_APPLICATION_REASONS)
            return {}
        first = len(self.engines)
        self.convert_arguments(application.section("args"))
        application.drop_rest(_APPLICATION_REASONS)
        if is_alone or not runtime_env:
            return {"runtime_env": runtime_env} if runtime_env else {}
        for model, _ in self.engines[first:]:
            model["runtime_env"] = merge_runtime_envs(runtime_env, model.get("runtime_env", {}))
        application.note(Heading.CHANGED, "runtime_env", "It is now its models' own. Gateways get only its env_vars.")
        return {}

    def _note_merged(self, application: Fields, main: JsonObject) -> None:
        application.take("name")
        application.take("route_prefix")
        text = f"Its models are now in the one kvgrid application, at the route prefix {main.get('route_prefix', '/')}."
        application.note(Heading.CHANGED, "", text)

    def convert_arguments(self, arguments: Fields) -> None:
        """Adds the models of any of the builders to `self.arguments`."""
        for position, entry in enumerate(arguments.take("llm_configs", list) or ()):
            path = arguments.path_of(f"llm_configs.{position}")
            self.engines.append(self._models.convert(entry, path, has_rank_replicas=False))
        if "llm_config" in arguments.left:
            self.engines.append(self._convert_one(arguments, "llm_config"))
        if arguments.left.keys() & {"prefill_config", "decode_config"}:
            self.engines.append(self._join_prefill_and_decode(arguments))
        if not self.engines:
            raise SetupError(f"{arguments.path_of('llm_configs')} has no model.")
        self._take_ingress(arguments.section("ingress_deployment_config"))
        arguments.drop_rest(_ARGUMENT_REASONS)
        self.arguments["models"] = [model for model, _ in self.engines]
        self.arguments |= self._models.top_level
        if self._models.cache.keys:
            self.arguments["cache"] = self._models.cache.keys

    def _convert_one(self, arguments: Fields, key: str) -> EngineArguments:
        return self._models.convert(arguments.take(key), arguments.path_of(key), has_rank_replicas=True)

    def _join_prefill_and_decode(self, arguments: Fields) -> EngineArguments:
        prefill, _ = self._convert_one(arguments, "prefill_config")
        decode = self._convert_one(arguments, "decode_config")
        text = "Every replica both prefills and decodes. They have the settings of decode_config, and the GPUs of both."
        arguments.note(Heading.CHANGED, "prefill_config", text)
        for name in _differences(prefill, decode.model):
            if name != "replicas" and not name.endswith("_replicas"):
                arguments.note(Heading.DROPPED, "prefill_config", f"Its {name} differs from that of decode_config.")
        add_replicas(decode.model, prefill, weight=_gpus(prefill) / _gpus(decode.model))
        return decode

    def _take_ingress(self, ingress: Fields) -> None:
        count = ingress.take("num_replicas", int, str)
        least = member(ingress.left, "autoscaling_config", "min_replicas")
        if ingress.take("autoscaling_config") is not None or count == "auto":
            ingress.note(Heading.CHANGED, "", "Gateways do not autoscale. `gateways` sets their number.")
        for given in (count, least):
            if type(given) is int:
                self._models.want_gateways(given)
        ingress.drop_rest()


def _differences(prefill: JsonObject, decode: JsonObject, path: str = "") -> list[str]:
    """The paths of the keys of `prefill` whose value `decode` does not have."""
    paths = []
    for key, value in prefill.items():
        other = decode.get(key, {})
        if isinstance(value, dict) and isinstance(other, dict):
            paths += _differences(value, other, f"{path}{key}.")
        elif value != other:
            paths.append(f"{path}{key}")
    return paths


def _gpus(model: JsonObject) -> int:
    sizes = {key: value for key, value in model.get("engine_args", {}).items() if key.endswith("_parallel_size")}
    return EngineFlags.read(mapping_to_flags(sizes)).gpus
