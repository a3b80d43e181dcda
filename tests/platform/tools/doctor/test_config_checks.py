"""What `kvgrid doctor` says of a config, wherever it is to run. vLLM's own answers are tested with the engine."""

import json
import re

import pytest
import yaml

from kvgrid.engine.argument_report import Objection
from kvgrid.tools.doctor import config_checks
from kvgrid.tools.examples import configs_directory

RAY_SERVICE = (configs_directory() / "kuberay/rayservice.yaml").read_text()
SERVE_CONFIG = {"applications": [{"import_path": "kvgrid.app:build", "args": {"models": [{"model": "m"}]}}]}


@pytest.fixture
def doctor(kvgrid, monkeypatch, tmp_path):
    """Returns the findings that are not `ok`, a line each. vLLM is taken to know every flag but `--typo`."""

    def ask_parser(questions):
        typo = Objection("unknown", "--typo", "vLLM has no flag --typo")
        return [[typo] if "--typo=1" in question.flags else [] for question in questions]

    monkeypatch.setattr(config_checks, "ask_parser", ask_parser)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))

    def run(config, *options):
        (tmp_path / "c.yaml").write_text(config if isinstance(config, str) else json.dumps(config))
        status, printed = kvgrid("doctor", "--json", "c.yaml", *options)
        findings = [each for each in json.loads(printed)["findings"] if each["status"] != "ok"]
        assert status == any(each["status"] == "failure" for each in findings)
        assert all(each["fix"] for each in findings)
        return [f"{each['status']} {each['check']}: {each['message']}" for each in findings]

    return run


def assert_match(found, *patterns):
    for pattern in patterns:
        assert sum(bool(re.search(pattern, line)) for line in found) == 1, (pattern, found)
    assert len(found) == len(patterns), found


def test_every_fault_of_a_config_is_found_in_one_run(doctor):
    first = {
        "model": "a",
        "replicas": 2,
        "threads": 0,
        "autoscaling": {"max_replica": 2, "upscale_delay_s": "soon"},
        "engine_args": {"typo": 1, "port": 1},
        "device": "cpu",
        "gpu_fraction": 0.5,
    }
    config = {
        "models": [first, {"model_id": "b", "engine_args": ["--typo=1"]}, {"model": "a"}, "c"],
        "cahce": {},
        "cache": {"dram": 5, "io_thread": 1, "scale_down": {"idle_s": 0}},
        "tenants": {"x": {"models": ["nothing"], "api_keys": "k"}, "y": {"priority": "high", "api_keys": "k"}},
    }
    assert_match(
        doctor(config, "--no-machine"),
        "failure config: models.0.threads",
        "failure config: models.0.engine_args: --port cannot",
        "failure config: models.0: gpu_fraction cannot be set with `device: cpu`",
        "failure config: models.0.autoscaling: unknown key 'max_replica'; did you mean 'max_replicas'",
        "failure config: models.0.autoscaling.upscale_delay_s",
        "warning config: models.0.replicas has no effect beside autoscaling",
        "failure engine_args: models.0.engine_args: vLLM has no flag --typo",
        "failure config: models.1.model: Field required",
        "failure config: models.1: unknown key 'model_id'.*`alias`",
        "failure engine_args: models.1.engine_args: vLLM has no flag --typo",
        "failure config: two models are served as 'a'",
        "failure config: models.3: must be a mapping",
        "failure config: unknown key 'cahce'",
        "failure config: cache: dram is 5 bytes",
        "failure config: cache: unknown key 'io_thread'",
        "failure config: cache.scale_down.idle_s",
        "failure config: tenants.y.priority",
        "failure config: tenants.x.models: nothing is served as 'nothing'",
        "failure keys: The tenants x and y have a key in common",
    )


def test_a_fault_in_the_config_does_not_hide_one_of_the_machine(doctor):
    found = doctor({"models": [{"model": "./absent", "replcas": 2}]}, "--disk", "0", "--dram", "8MiB")
    assert any("replcas" in line for line in found) and any("absent does not exist" in line for line in found)


def test_replicas_beside_autoscaling_is_a_warning_since_a_release_accepted_it(doctor):
    model = {"model": "m", "autoscaling": {"max_replicas": 2}}
    assert doctor({"models": [model]}, "--no-machine") == []
    assert_match(doctor({"models": [model | {"replicas": 1}]}, "--no-machine"), "warning config: .*no effect")


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ({"accelerator_type": "h100"}, "warning config: .*accelerator_type:h100"),
        ({"engine_args": {"tensor_parallel_size": 16}, "max_replicas_per_node": 1}, "failure .*spans nodes"),
        ({"runtime_env": {"env_vars": {"OMP_NUM_THREADS": "0"}}}, "failure config: models.0.runtime_env.env_vars"),
    ],
)
def test_what_would_keep_a_replica_from_starting_is_found(doctor, model, expected):
    assert_match(doctor({"models": [{"model": "m", **model}]}, "--no-machine"), expected)


def test_what_serve_would_refuse_is_found(doctor):
    haproxy = {"runtime_env": {"env_vars": {"RAY_SERVE_ENABLE_HA_PROXY": "1"}}}
    config = SERVE_CONFIG | {"proxy_location": "Head", "controller_options": haproxy, "http_options": {"host": "::"}}
    assert_match(doctor(config, "--no-machine"), "failure config: proxy_location", "failure .*HAProxy cannot reach")


def test_the_shipped_ray_service_passes_and_this_machine_is_left_out(doctor):
    assert doctor(RAY_SERVICE) == []


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("gateways: 2", "gatways: 2", ["failure config: unknown key 'gatways'"]),
        ("max_model_len: 32768", "typo: 1", ["failure engine_args"]),
        ("gateways: 2", "tenants: {a: {api_keys_env: A_KEYS}}", ["keys: The head: tenants.a", "keys: The group gpu"]),
        ("key: admin-key", "key: admin-key}}", ["failure config: c.yaml, line"]),
        ("gateways: 2", "gateways: [2", ["failure config: c.yaml: spec.serveConfigV2, line"]),
        ("rayClusterDeletionDelaySeconds: 1800", "", ["warning upgrade: .* 60 s after a switch"]),
        ("DelaySeconds: 1800", "DelaySeconds: 30m", ["failure upgrade: .* whole number"]),
        ("podAntiAffinity", "podAffinity", ["warning gateways: .* one machine"]),
        ("memory: 72Gi", "memory: 32Gi", ["failure memory: The group gpu has a memory limit of 32 GiB"]),
        ("sizeLimit: 40Gi", "sizeLimit: 34Gi", ["warning memory: The group gpu has a /dev/shm of 34 GiB"]),
        ("node_selector: {", "# {", ["failure memory: The head has a memory", "failure memory: The head has a /dev"]),
        ("&image kvgrid", "&image rayproject/ray-llm", ["warning pods: The head", "warning pods: The group gpu"]),
    ],
)
def test_a_fault_inside_a_ray_service_is_found(doctor, old, new, expected):
    assert old in RAY_SERVICE
    assert_match(doctor(RAY_SERVICE.replace(old, new)), *expected)


def test_several_pods_need_redis(doctor):
    without = re.sub(r".*(redis_url|node_selector|dram):.*\n", "", RAY_SERVICE)
    assert_match(doctor(without), "failure redis: The head", "failure redis: The group gpu")
    assert doctor(without.replace("name: HF_TOKEN", "name: KVGRID_REDIS_URL")) == []


@pytest.mark.parametrize(
    ("documents", "expected"),
    [
        ([{"kind": "RayService"}, {"kind": "Secret"}], ["holds no Serve config"]),
        ([{"kind": "Secret"}, None, SERVE_CONFIG], []),
        ([SERVE_CONFIG, {"cache": {}}], ["holds 2 configs"]),
        ([{"applications": [{"args": {"llm_configs": [{}]}}]}], ["is for Ray Serve LLM.*kvgrid convert"]),
    ],
)
def test_the_config_is_found_among_several_documents_or_said_to_be_absent(doctor, documents, expected):
    assert_match(doctor(yaml.safe_dump_all(documents), "--no-machine"), *expected)
