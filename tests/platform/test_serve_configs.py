"""The shipped configs, most of which need hardware that the tests do not have."""

import os
import re
from importlib.metadata import version
from itertools import takewhile
from pathlib import Path

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from kvgrid.config.settings import Settings
from kvgrid.tools.examples import configs_directory
from kvgrid.tools.up.config_file import ConfigFile, read_config
from kvgrid.tools.up.haproxy import connection_limit_warning, haproxy_environment
from kvgrid.tools.up.preflight import gpus_wanted
from kvgrid.tools.up.services import ray_environment
from kvgrid.units import parse_size
from kvgrid_cache.types.errors import SetupError

CONFIGS = configs_directory()
SERVE_FILES = sorted(CONFIGS.glob("*.yaml"))
RAY_SERVICE, DOCKERFILE = CONFIGS / "kuberay/rayservice.yaml", CONFIGS / "kuberay/Dockerfile"


def head_comment(path):
    return "\n".join(takewhile(lambda line: line.startswith("#"), path.read_text().splitlines()))


def validate(text):
    (application,) = ServeDeploySchema.model_validate(yaml.safe_load(text)).applications
    assert application.import_path == "kvgrid.app:build"
    return Settings.parse(application.args)


@pytest.fixture
def manifests():
    return {manifest["kind"]: manifest for manifest in yaml.safe_load_all(RAY_SERVICE.read_text())}


@pytest.mark.parametrize("path", SERVE_FILES, ids=lambda path: path.name)
def test_a_config_fits_rays_schema_and_ours_given_the_variables_that_it_names(path, monkeypatch):
    for name in re.findall(r"(\w+)=\.\.\.", head_comment(path)):
        monkeypatch.setenv(name, f"key-of-{name}")
    assert validate(path.read_text()) == Settings.parse(read_config(path).arguments)


@pytest.mark.parametrize("path", [*SERVE_FILES, RAY_SERVICE, DOCKERFILE], ids=lambda path: path.name)
def test_a_file_says_how_to_use_it_and_whether_it_has_been_run(path):
    assert f"serve_configs/{path.relative_to(CONFIGS)}" in head_comment(path)
    assert re.search("It has (not )?been run", head_comment(path))


def test_the_image_finds_the_driver_where_gke_mounts_it():
    variables = dict(re.findall(r"^ENV (\w+)=(.+)", DOCKERFILE.read_text(), re.MULTILINE))
    assert {"$PATH", "/usr/local/nvidia/bin"} <= set(variables["PATH"].split(":"))
    assert "/usr/local/nvidia/lib64" in variables["LD_LIBRARY_PATH"].split(":")


def test_the_config_for_eight_gpus_uses_them_all():
    assert gpus_wanted(validate((CONFIGS / "gpu-8.yaml").read_text()), 8) == 8


def test_the_ray_services_workers_have_what_its_config_needs(manifests):
    spec = manifests["RayService"]["spec"]
    settings = validate(spec["serveConfigV2"])
    (group,) = spec["rayClusterConfig"]["workerGroupSpecs"]
    pod = group["template"]["spec"]
    (container,) = pod["containers"]
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    shm, limits = mounted["/dev/shm"]["emptyDir"], container["resources"]["limits"]
    needed = settings.cache.dram + int(group["rayStartParams"]["object-store-memory"])
    assert shm["medium"] == "Memory"
    assert needed < parse_size(shm["sizeLimit"]) < parse_size(limits["memory"])
    assert set(settings.cache.dirs) <= mounted.keys()
    assert settings.cache.node_selector.items() <= group["labels"].items()
    assert gpus_wanted(settings, 1) == group["replicas"] * limits["nvidia.com/gpu"]
    assert settings.redis_url == f"redis://{manifests['Service']['metadata']['name']}:6379"


def test_every_pod_of_the_ray_service_has_the_keys_and_may_reach_redis(manifests):
    cluster = manifests["RayService"]["spec"]["rayClusterConfig"]
    admitted = manifests["NetworkPolicy"]["spec"]["ingress"][0]["from"][0]["podSelector"]["matchLabels"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["rayVersion"].split(".")[:2] == version("ray").split(".")[:2]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        variables = {entry["name"]: entry for entry in group["template"]["spec"]["containers"][0]["env"]}
        assert variables["RAY_worker_niceness"]["value"] == "0"
        assert all("secretKeyRef" in variables[name]["valueFrom"] for name in ("KVGRID_API_KEY", "KVGRID_ADMIN_KEY"))
        assert admitted.items() <= group["template"]["metadata"]["labels"].items()


@pytest.mark.parametrize("path", [*SERVE_FILES, RAY_SERVICE], ids=lambda path: path.name)
def test_a_config_asks_for_haproxy_and_lets_long_streams_outlast_its_reloads(path, manifests):
    text = manifests["RayService"]["spec"]["serveConfigV2"] if path == RAY_SERVICE else path.read_text()
    variables = ServeDeploySchema.model_validate(yaml.safe_load(text)).controller_options.runtime_env["env_vars"]
    assert variables["RAY_SERVE_ENABLE_HA_PROXY"] == "1"
    assert int(variables["RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S"]) >= 3600
    assert variables["RAY_SERVE_HAPROXY_MAXCONN"] == "0"  # HAProxy does not start with more than it has files for
    for setting in ("RETRY_ON", "RETRIES", "OBSERVE_ERROR_LIMIT", "TIMEOUT_CLIENT_S"):
        name = f"RAY_SERVE_HAPROXY_{setting}"
        assert variables[name] == haproxy_environment(Path())[name]


def test_a_configs_variables_are_expanded_as_ray_expands_them(monkeypatch):
    monkeypatch.setenv("PATH", "/bin")
    monkeypatch.setenv("HF_TOKEN", "secret")
    variables = {"PATH": "/cuda:${PATH}", "HF_TOKEN": "${HF_TOKEN}", "KEY": "a$b${KVGRID_UNSET}"}
    with ConfigFile({}, variables=variables).exported():
        assert [os.environ[name] for name in variables] == ["/cuda:/bin", "secret", "a$b"]
    assert os.environ["PATH"] == "/bin" and "KEY" not in os.environ


def test_kvgrid_up_takes_no_more_connections_than_it_has_files_for(monkeypatch, tmp_path):
    monkeypatch.setattr("resource.getrlimit", lambda _: (1024, 3000))
    for asked, taken, warned in ((None, "0", False), ("0", "0", False), ("900", "900", False), ("20000", "1000", True)):
        if asked:
            monkeypatch.setenv("RAY_SERVE_HAPROXY_MAXCONN", asked)
        assert ray_environment(tmp_path)["RAY_SERVE_HAPROXY_MAXCONN"] == taken
        assert ("allows 1000 connections" in (connection_limit_warning() or "")) == warned
    monkeypatch.setenv("RAY_SERVE_HAPROXY_MAXCONN", "many")
    with pytest.raises(SetupError, match="MAXCONN is 'many'"):
        ray_environment(tmp_path)


def test_kvgrid_up_takes_a_configs_variables_and_names_what_it_cannot_use(tmp_path):
    def read(runtime_env):
        config = yaml.safe_load((CONFIGS / "cpu.yaml").read_text())
        config["applications"][0]["runtime_env"] = runtime_env
        (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
        return read_config(tmp_path / "serve.yaml")

    file = read({"env_vars": {"HF_TOKEN": "secret"}, "pip": ["timm"]})
    assert (file.variables["HF_TOKEN"], file.variables["RAY_SERVE_ENABLE_HA_PROXY"]) == ("secret", "1")
    assert file.unused == ["pip"]
    with pytest.raises(SetupError, match=r"runtime_env\.env_vars\.VLLM_USE_X: Input should be a valid string"):
        read({"env_vars": {"VLLM_USE_X": 1}})
