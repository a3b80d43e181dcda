"""`kvgrid convert`. vLLM is taken to know every flag but `--swap-space`. Its real answers have tests of their own."""

import json
from types import SimpleNamespace

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from kvgrid.config.serve_options import check_application
from kvgrid.config.settings import Settings
from kvgrid.engine.argument_report import Objection
from kvgrid.tools.convert import engine
from kvgrid.tools.convert.conversion import convert_file
from kvgrid.tools.convert.fields import Heading
from kvgrid.tools.doctor import config_checks
from kvgrid_cache.types.errors import SetupError

SECRET = "hunter2"
BUILDER = "ray.serve.llm:build_openai_app"


def llm(model_id="org/model", source=None, **fields):
    return {"model_loading_config": {"model_id": model_id, "model_source": source}, **fields}


def serve_config(*llm_configs, **application):
    return {
        "applications": [{"name": "llms", "import_path": BUILDER, "args": {"llm_configs": llm_configs}} | application]
    }


def ray_service(config):
    def group(**fields):
        variables = [{"name": "FLAG", "value": "y"}, {"name": "LMCACHE_CHUNK_SIZE", "value": "1e3"}]
        return {**fields, "template": {"spec": {"containers": [{"image": "rayproject/ray-llm", "env": variables}]}}}

    cluster = {"headGroupSpec": group(), "workerGroupSpecs": [group(groupName="gpu")]}
    spec = {"serveConfigV2": json.dumps(config), "rayClusterConfig": cluster}
    return {"kind": "RayService", "metadata": {"name": "chat", "namespace": "ml", "uid": "1"}, "spec": spec}


@pytest.fixture(autouse=True)
def fake_vllm(monkeypatch):
    def ask_parser(questions):
        unknown = Objection("unknown", "--swap-space", "vLLM has no flag --swap-space")
        return [[unknown for flag in question.flags if "swap-space" in flag] for question in questions]

    monkeypatch.setattr(engine, "ask_parser", ask_parser)
    monkeypatch.setattr(config_checks, "ask_parser", ask_parser)


@pytest.fixture
def convert(tmp_path):
    """Converts a Serve config or arguments. It first asserts that Serve and kvgrid accept the result."""

    def run(config):
        (tmp_path / "ray.yaml").write_text(json.dumps(config))
        text, notes = convert_file(tmp_path / "ray.yaml")
        converted = yaml.safe_load(text)
        ServeDeploySchema.model_validate(converted)
        (ours,) = [each for each in converted["applications"] if each["import_path"] == "kvgrid.app:build"]
        check_application(Settings.parse(ours["args"]), ours.get("runtime_env", {}))
        assert SECRET not in str(notes)
        return SimpleNamespace(
            config=converted,
            application=ours,
            args=ours["args"],
            model=ours["args"]["models"][0],
            dropped={note.path.removeprefix("llm_configs.0.") for note in notes if note.heading == Heading.DROPPED},
            report="\n".join(f"{note.path}: {note.text}" for note in notes),
        )

    return run


def placed(group, **engine_kwargs):
    return {"placement_group_config": group, "engine_kwargs": engine_kwargs}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {}),
        ({"llm_engine": "vLLM", "log_engine_metrics": True, "lora_config": None}, {}),
        ({"accelerator_type": "A10"}, {"accelerator_type": "A10G"}),
        ({"accelerator_config": {"kind": "cpu"}}, {"device": "cpu"}),
        (placed({"bundles": [{"CPU": None}]}), {"device": "cpu"}),
        (
            placed({"bundle_per_worker": {"GPU": 0.3, "accelerator_type:L4": 0.001}}),
            {"gpu_fraction": 0.3, "accelerator_type": "L4"},
        ),
        (
            placed({"bundles": [{"GPU": 1}] * 2, "strategy": "STRICT_SPREAD"}, pipeline_parallel_size=2),
            {"engine_args": {"pipeline_parallel_size": 2, "nnodes": 2}},
        ),
        (
            placed({"bundle_per_worker": {"GPU": 1}, "strategy": "STRICT_PACK"}, tensor_parallel_size=16),
            {"engine_args": {"tensor_parallel_size": 16, "nnodes": 1}},
        ),
        ({"engine_kwargs": {"tensor_parallel_size": "2"}}, {"engine_args": {"tensor_parallel_size": "2"}}),
        (
            {"deployment_config": {"num_replicas": "3", "max_ongoing_requests": 40, "max_replicas_per_node": 2}},
            {"replicas": 3, "max_ongoing_requests": 40, "max_replicas_per_node": 2},
        ),
        (
            {"deployment_config": {"num_replicas": "auto", "autoscaling_config": {"upscale_delay_s": 5}}},
            {
                "autoscaling": {
                    "min_replicas": 1,
                    "max_replicas": 100,
                    "target_ongoing_requests": 2,
                    "upscale_delay_s": 5,
                }
            },
        ),
        (
            {
                "runtime_env": {"env_vars": {"HF_TOKEN": SECRET}, "pip": ["timm"]},
                "deployment_config": {
                    "ray_actor_options": {"runtime_env": {"env_vars": {"A": "1"}}, "label_selector": {"zone": "a"}}
                },
            },
            {
                "node_selector": {"zone": "a"},
                "runtime_env": {"pip": ["timm"], "env_vars": {"A": "1", "HF_TOKEN": SECRET}},
            },
        ),
        ({"engine_kwargs": {"task": "embed"}}, {"engine_args": {"runner": "pooling", "convert": "embed"}}),
    ],
)
def test_what_has_an_equivalent_is_carried_over(convert, given, expected):
    result = convert({"llm_configs": [llm(**given)]})
    assert result.model == {"model": "org/model", **expected}
    assert not result.dropped


@pytest.mark.parametrize(
    ("source", "model", "variables"),
    [
        ("org/weights", "org/weights", None),
        ("/mnt/weights", "/mnt/weights", None),
        ({"bucket_uri": "gs://bucket/weights"}, "gs://bucket/weights", None),
        ("s3://anonymous@bucket/weights", "s3://bucket/weights", {"RUNAI_STREAMER_S3_UNSIGNED": "1"}),
        ("abfss://box@acme.dfs.core.windows.net/weights", "az://box/weights", {"AZURE_STORAGE_ACCOUNT_NAME": "acme"}),
    ],
)
def test_the_model_id_stays_the_name_that_clients_use(convert, source, model, variables):
    environment = {"runtime_env": {"env_vars": variables}} if variables else {}
    assert convert(llm("chat", source)).model == {"model": model, "alias": "chat", **environment}


def test_everything_else_is_listed(convert):
    config = {
        "model_loading_config": {
            "model_id": "chat",
            "model_source": {"bucket_uri": "s3://bucket/weights", "extra_files": [{}]},
            "tokenizer_source": "org/tokenizer",
        },
        "accelerator_type": "TPU-V6E",
        "placement_group_config": {"bundles": [{"GPU": 1, "CPU": 2}] * 2, "strategy": "SPREAD"},
        "engine_kwargs": {"tensor_parallel_size": 2, "distributed_executor_backend": "ray", "swap_space": 4, "port": 1},
        "lora_config": {"dynamic_lora_loading_path": "s3://bucket/adapters", "max_download_tries": 1},
        "deployment_config": {"name": "n", "request_router_config": {}, "ray_actor_options": {"num_cpus": 4}},
        "runtime_env": {"env_vars": {"VLLM_RAY_PER_WORKER_GPUS": "1", "PYTHONHASHSEED": "0"}},
        "experimental_configs": {"stream_batching_interval_ms": 0, "num_ingress_replicas": 3},
        "server_cls": "mine:Server",
        "callback_config": {"callback_kwargs": {"token": SECRET}},
        "log_engine_metrics": False,
        "from_a_later_ray": 1,
    }
    result = convert({"llm_configs": [config], "ingress_cls_config": {}})
    model = {"model": "s3://bucket/weights", "alias": "chat", "engine_args": {"tensor_parallel_size": 2}}
    assert result.args == {"models": [model], "gateways": 3}
    assert result.dropped == {
        "model_loading_config.model_source.extra_files",
        "model_loading_config.tokenizer_source",
        "accelerator_type",
        "placement_group_config.bundles.CPU",
        "placement_group_config.strategy",
        "engine_kwargs.distributed_executor_backend",
        "engine_kwargs.swap_space",
        "engine_kwargs.port",
        "lora_config.dynamic_lora_loading_path",
        "lora_config.max_download_tries",
        "deployment_config.name",
        "deployment_config.request_router_config",
        "deployment_config.ray_actor_options.num_cpus",
        "runtime_env.env_vars.VLLM_RAY_PER_WORKER_GPUS",
        "runtime_env.env_vars.PYTHONHASHSEED",
        "experimental_configs.stream_batching_interval_ms",
        "server_cls",
        "callback_config",
        "log_engine_metrics",
        "from_a_later_ray",
        "ingress_cls_config",
    }
    assert '"chat:ADAPTER"' in result.report


def test_a_key_of_the_engines_still_guards_the_server(convert):
    assert convert(llm(engine_kwargs={"api_key": [SECRET]})).args["api_key"] == SECRET
    result = convert({"llm_configs": [llm(name, engine_kwargs={"api_key": SECRET + name}) for name in "ab"]})
    assert (result.args["api_key"], result.dropped) == (f"{SECRET}a", {"llm_configs.1.engine_kwargs.api_key"})


def test_a_key_in_the_environment_still_guards_the_server_wherever_it_was(convert):
    keyed = {"runtime_env": {"env_vars": {"VLLM_API_KEY": SECRET}}}
    (plain,) = serve_config(llm("a"), route_prefix="/a")["applications"]
    (second,) = serve_config(llm("b"), name="b", **keyed)["applications"]
    router = second | {"args": {"model_applications": {}, **plain["args"]}}
    for config in (llm(**keyed), {"applications": [plain, second]}, {"applications": [plain, router]}):
        assert convert(config).application["runtime_env"] == {"env_vars": {"KVGRID_API_KEY": SECRET}}


def test_the_user_is_told_that_replicas_will_now_be_added(convert):
    scaled = convert(llm(deployment_config={"autoscaling_config": {"max_replicas": 4}}))
    fixed = convert(llm(deployment_config={"autoscaling_config": {"min_replicas": 4, "max_replicas": 4}}))
    assert "target_ongoing_requests" in scaled.report and "target_ongoing_requests" not in fixed.report


def test_an_entry_may_name_a_file(convert, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/a.yaml").write_text(json.dumps(llm("a", server_cls="mine:Server")))
    result = convert(serve_config("models/a.yaml", llm("b")))
    assert result.args["models"] == [{"model": "a"}, {"model": "b"}]
    assert result.dropped == {"models/a.yaml: server_cls"}


def test_lmcache_gives_way_to_the_cache_section(convert, tmp_path):
    connector = {"kv_transfer_config": {"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"}}
    settings = {"chunk_size": 512, "local_disk": "file:///nvme/kv/", "max_local_disk_size": 200.0}
    settings |= {"max_local_cpu_size": 60, "remote_url": f"redis://:{SECRET}@host"}
    (tmp_path / "lmcache.yaml").write_text(json.dumps(settings))
    in_variables = {f"LMCACHE_{key.upper()}": str(value) for key, value in settings.items()}
    for variables in (in_variables, {"LMCACHE_CONFIG_FILE": "lmcache.yaml"}):
        result = convert(serve_config(llm(engine_kwargs=connector), runtime_env={"env_vars": variables | {"A": "1"}}))
        assert result.args["cache"] == {"chunk_tokens": 512, "dirs": ["/nvme/kv/kvgrid"], "disk": "200GiB"}
        assert (result.model, result.application["runtime_env"]) == ({"model": "org/model"}, {"env_vars": {"A": "1"}})
        assert len(result.dropped) == 3 and "cache.dram to 60 GiB" in result.report


def test_vllms_own_offloading_gives_way_too(convert):
    tiers = {"kv_connector_extra_config": {"secondary_tiers": [{"type": "fs", "root_dir": "/nvme"}]}}
    result = convert(llm(engine_kwargs={"kv_offloading_size": 8, "kv_transfer_config": tiers}))
    assert result.args == {"models": [{"model": "org/model"}], "cache": {"dirs": ["/nvme/kvgrid"]}}


def test_limits_that_ray_counts_by_data_parallel_rank_are_added_up(convert):
    deployment = {"max_ongoing_requests": 10, "autoscaling_config": {"max_replicas": 2, "target_ongoing_requests": 5}}
    config = llm(
        deployment_config=deployment,
        engine_kwargs={"data_parallel_size": 4},
        experimental_configs={"dp_size_per_node": 2},
    )
    assert convert({"llm_config": config}).model == {
        "model": "org/model",
        "autoscaling": {"max_replicas": 2, "target_ongoing_requests": 20},
        "max_ongoing_requests": 40,
        "engine_args": {"data_parallel_size": 4, "nnodes": 2},
    }


def test_prefill_and_decode_become_one_model_on_the_gpus_of_both(convert):
    prefill = llm(deployment_config={"num_replicas": 1}, engine_kwargs={"tensor_parallel_size": 2})
    decode = llm(deployment_config={"autoscaling_config": {"min_replicas": 3, "max_replicas": 5}})
    result = convert({"prefill_config": prefill, "decode_config": decode})
    assert result.args["models"] == [{"model": "org/model", "autoscaling": {"min_replicas": 5, "max_replicas": 7}}]
    assert "engine_args.tensor_parallel_size differs" in result.report


def test_llm_applications_become_one_and_the_rest_of_the_serve_config_stays(convert):
    other = {"name": "web", "route_prefix": "/web", "import_path": "web:app"}
    (first,) = serve_config(llm("a"), route_prefix="/a", deployments=[{"name": "LLMServer:a"}])["applications"]
    (second,) = serve_config(llm("b"), name="b", route_prefix="/b", runtime_env={"pip": ["timm"]})["applications"]
    result = convert({"http_options": {"port": 9000}, "applications": [other, first, second]})
    models = [{"model": "a"}, {"model": "b", "runtime_env": {"pip": ["timm"]}}]
    ours = {"name": "llms", "route_prefix": "/a", "import_path": "kvgrid.app:build", "args": {"models": models}}
    assert result.config == {"http_options": {"port": 9000}, "applications": [other, ours]}
    assert result.dropped == {"applications.1.deployments"}
    assert "applications.2: Its models are now in the one kvgrid application, at the route prefix /a" in result.report


def test_a_router_gives_its_route_to_the_models_behind_it(convert):
    (model,) = serve_config(llm("a"), route_prefix="/a")["applications"]
    router = model | {"name": "all", "route_prefix": "/", "args": {"model_applications": {}, **model["args"]}}
    result = convert({"applications": [model, router]})
    assert (result.application["route_prefix"], result.args) == ("/", {"models": [{"model": "a"}]})


def test_a_ray_service_gets_a_redis_and_passes_doctor(kvgrid, tmp_path):
    secret = {"kind": "Secret", "stringData": {"token": SECRET}}
    given = yaml.safe_dump_all([ray_service(serve_config(llm(engine_kwargs={"swap_space": 4}))), secret])
    (tmp_path / "ray.yaml").write_text(given)
    (tmp_path / "ray.yaml").chmod(0o600)
    assert kvgrid("convert", "ray.yaml", "-o", "new.yaml", "--image", "kvgrid:1") == (0, "")
    text = (tmp_path / "new.yaml").read_text()
    service, kept, *redis = yaml.safe_load_all(text)
    assert (kept, service["metadata"]) == (secret, {"name": "chat", "namespace": "ml"})
    assert [each["metadata"] for each in redis] == [{"name": "chat-kvgrid-redis", "namespace": "ml"}] * 3
    assert service["spec"]["rayClusterDeletionDelaySeconds"] == 600
    assert "redis_url: redis://chat-kvgrid-redis:6379" in service["spec"]["serveConfigV2"]
    admitted = redis[-1]["spec"]["ingress"][0]["from"][0]["podSelector"]["matchLabels"]
    assert service["spec"]["rayClusterConfig"]["workerGroupSpecs"][0]["template"]["metadata"]["labels"] == admitted
    assert 'value: "y"' in text and 'value: "1e3"' in text  # Kubernetes would read them bare as true and 1000
    assert "swap_space: vLLM" in text and "LMCACHE_CHUNK_SIZE stays" in text
    assert (tmp_path / "new.yaml").stat().st_mode & 0o777 == 0o600
    status, printed = kvgrid("doctor", "new.yaml")
    assert (status, printed.splitlines()[-1]) == (0, "0 failure(s), 0 warning(s)")


def test_no_file_is_overwritten_and_a_key_stays_inside_its_comment(kvgrid, complaint, tmp_path):
    given = json.dumps(llm(**{"a\nb: c\u2028d: e": 1}))
    (tmp_path / "ray.yaml").write_text(given)
    assert "never overwritten" in complaint("convert", "ray.yaml", "-o", "ray.yaml")
    status, printed = kvgrid("convert", "ray.yaml")
    assert (status, list(yaml.safe_load(printed))) == (0, ["applications"])
    assert (tmp_path / "ray.yaml").read_text() == given


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"models": [{"model": "m"}]}, "holds no config of Ray Serve LLM"),
        ({"applications": [{"import_path": "serve_llama:app"}]}, "built in Python"),
        ({"llm_configs": []}, "llm_configs has no model"),
        ({"llm_configs": llm()}, "llm_configs must be a list"),
        ({"llm_configs": ["absent.yaml"]}, "llm_configs.0 names absent.yaml"),
        ({"llm_configs": [{"engine_kwargs": {}}]}, "llm_configs.0.model_loading_config.model_id is missing"),
        (llm(engine_kwargs=["-tp", 2]), "engine_kwargs must be a mapping"),
        (llm(engine_kwargs={"tensor_parallel_size": "two"}), "tensor_parallel_size must be a whole number"),
        (llm(deployment_config={"num_replicas": "many"}), "num_replicas must be a whole number or `auto`"),
        ({"llm_configs": [llm(), llm()]}, "two models are served as 'org/model'"),
        ({"prefill_config": llm()}, "decode_config.model_loading_config.model_id is missing"),
    ],
)
def test_a_bad_file_is_explained(convert, config, message):
    with pytest.raises(SetupError, match=message):
        convert(config)
