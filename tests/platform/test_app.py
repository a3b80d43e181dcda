"""What Serve makes of the application, asked of Serve's own builder with no cluster."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import ray
from ray._private.ray_constants import get_num_threads_env_vars
from ray.runtime_env import RuntimeEnv
from ray.serve._private.build_app import build_app
from ray.serve._private.constants import MAX_PER_REPLICA_RETRY_COUNT
from ray.serve.config import HTTPOptions

from kvgrid.app import build
from kvgrid.cluster import devices
from kvgrid.cluster.deployed import Deployed
from kvgrid.cluster.shard_settings import shard_config
from kvgrid.config.settings import Settings
from kvgrid.tools.up.deploy import first_failure
from kvgrid_cache.index.address import IndexAddress
from kvgrid_cache.types.errors import SetupError

GCS_ADDRESS = "127.0.0.1:1"


@pytest.fixture
def deployments(monkeypatch):
    """Builds one model's application as Serve's build task would, on a cluster of one node."""

    def run(runtime_env=None, resources=None, labels=None, **model):
        context = SimpleNamespace(runtime_env=RuntimeEnv(**runtime_env or {}), gcs_address=GCS_ADDRESS)
        node = {"Alive": True, "Resources": resources or {}, "Labels": labels or {}}
        dead_node = {"Alive": False, "Resources": {"GPU": 8}, "Labels": {}}
        with monkeypatch.context() as cluster:
            cluster.setattr(ray, "is_initialized", lambda: True)
            cluster.setattr(ray, "get_runtime_context", lambda: context)
            cluster.setattr(ray, "nodes", lambda: [node, dead_node])
            application = build({"models": [{"model": "m", **model}]})
        built = build_app(application, name="a", default_runtime_env=context.runtime_env)
        return {deployment.name: deployment for deployment in built.deployments}

    return run


def variables(deployment):
    return deployment.ray_actor_options["runtime_env"]["env_vars"]


def gpus(deployments):
    return deployments["Replica-m"].ray_actor_options["num_gpus"]


def test_the_applications_whole_runtime_env_reaches_gateways_and_replicas(deployments):
    given = {"HF_TOKEN": "secret", "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "50"}
    built = deployments({"env_vars": given, "py_executable": "/opt/python"})
    assert built.keys() == {"Gateway", "Replica-m"}
    for deployment in built.values():
        assert given.items() <= variables(deployment).items()
        assert variables(deployment)["RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD"] == "0"
        assert deployment.ray_actor_options["runtime_env"]["py_executable"] == "/opt/python"


@pytest.mark.parametrize(("name", "value"), [("RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP", "1"), ("OMP_NUM_THREADS", "0")])
def test_a_variable_that_cannot_be_obeyed_is_refused(deployments, name, value):
    with pytest.raises(SetupError, match=name):
        deployments({"env_vars": {name: value}})


@pytest.mark.parametrize(("threads", "expected"), [(None, 6), (3, 3)])
def test_the_applications_thread_count_is_the_default_of_threads(deployments, threads, expected):
    replica = deployments({"env_vars": {"OMP_NUM_THREADS": "6"}}, threads=threads)["Replica-m"]
    assert replica.init_args[0].models[0].threads == expected


def test_ray_limits_the_gateways_threads_and_not_a_gpu_replicas(deployments, monkeypatch):
    limited = {}
    for name, deployment in deployments(device="cuda").items():
        monkeypatch.setattr("os.environ", variables(deployment))
        limited[name] = get_num_threads_env_vars()
        monkeypatch.undo()
    assert limited == {"Gateway": ["OMP_NUM_THREADS"], "Replica-m": []}


def test_every_replica_of_a_large_deployment_gets_all_of_serves_tries(deployments):
    for deployment in deployments(replicas=1000).values():
        assert deployment._deployment_config.max_constructor_retry_count >= 1000 * MAX_PER_REPLICA_RETRY_COUNT


def test_kvgrid_up_reports_the_first_failed_start_and_not_a_slow_one():
    slow = SimpleNamespace(status="UPDATING", message="1 replicas have taken more than 30s to initialize.")
    failed = SimpleNamespace(status="UPDATING", message="A replica failed to start with exception. Error:\nno model")
    assert first_failure(SimpleNamespace(deployments={"a": slow})) is None
    assert first_failure(SimpleNamespace(deployments={"a": slow, "b": failed})) == failed.message


@pytest.mark.parametrize(
    ("cluster", "expected"),
    [
        ({}, 0),
        ({"resources": {"GPU": 1}}, 1),
        ({"resources": {"GPU": 1}, "device": "cpu"}, 0),
        ({"labels": {"ray.io/node-group": "headgroup"}}, 1),
    ],
)
def test_auto_takes_a_gpu_if_a_node_has_one_or_kuberay_may_bring_one(deployments, cluster, expected):
    assert gpus(deployments(**cluster)) == expected


@pytest.mark.parametrize(
    ("workers", "expected"),
    [
        ({"resources": {"GPU": 8}, "min_workers": 0}, 1),
        ({"resources": {"GPU": 8}, "max_workers": 0}, 0),
        ({"resources": {"CPU": 8}}, 0),
    ],
)
def test_auto_takes_a_gpu_if_the_autoscaler_can_launch_one(deployments, tmp_path, workers, expected):
    config = tmp_path / "cluster.yaml"
    config.write_text(json.dumps({"available_node_types": {"head": {}, "workers": workers}}))
    options = [f"--gcs-address={GCS_ADDRESS}", f"--autoscaling-config={config}"]
    command = [sys.executable, "-c", "print(flush=True); open(0).read()", *options]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as autoscaler:
        autoscaler.stdout.readline()
        assert gpus(deployments(labels={"ray.io/node-group": "head"})) == expected


@pytest.mark.parametrize("present", [[], ["0"]])
def test_before_ray_has_started_auto_goes_by_this_machine(monkeypatch, present):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(devices, "visible_gpus", lambda: present)
    assert devices.expects_gpus() == bool(present)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"host": "127.0.0.1"}, {"node:__internal_head__": 0.001}),
        ({"host": "0.0.0.0"}, None),
        ({"host": "192.0.2.1"}, "cannot reach gateways on http_options.host 192.0.2.1"),
        ({"host": "::"}, "cannot reach gateways"),
        ({"host": "0.0.0.0", "ssl_certfile": "c.pem", "ssl_keyfile": "k.pem"}, "does not speak TLS"),
    ],
)
def test_gateways_run_where_haproxy_reaches_them_or_the_cause_is_named(deployments, monkeypatch, options, expected):
    monkeypatch.setattr("kvgrid.app.haproxy_http_options", lambda: HTTPOptions(**options))
    if isinstance(expected, str):
        with pytest.raises(SetupError, match=expected):
            deployments()
    else:
        assert deployments()["Gateway"].ray_actor_options.get("resources") == expected


def test_gateways_ask_for_a_resource_so_that_one_node_spreads_them_all(deployments):
    assert deployments()["Gateway"].ray_actor_options["memory"] > 0


def test_a_nodes_label_wins_and_a_budget_that_nobody_gives_is_left_to_its_shard():
    settings = Settings.parse({"models": [{"model": "m"}]})
    node = {"NodeID": "n", "Labels": {"kvgrid/disk": "1GiB"}, "Resources": {"object_store_memory": 1 << 30}}
    config = shard_config(Deployed(settings, 0, IndexAddress("app", "cluster", None)), node)
    assert (config.dram_bytes, config.disk_bytes) == (None, 1 << 30)


def test_a_relative_shared_folder_is_refused_since_each_node_would_have_its_own():
    settings = Settings.parse({"models": [{"model": "m"}], "cache": {"shared": "mnt/kvgrid"}})
    node = {"NodeID": "n", "Labels": {}, "Resources": {"object_store_memory": 1 << 30}}
    with pytest.raises(SetupError, match="must be an absolute path"):
        shard_config(Deployed(settings, 0, IndexAddress("app", "cluster", None)), node)


KUBERAY = {"ray.io/node-group": "workers"}
SMALL_NODE = {"resources": {"GPU": 4}, "labels": {"size": "small"}}


@pytest.mark.parametrize(
    ("cluster", "flags", "bundles"),
    [
        ({"resources": {"GPU": 8}}, {"tensor_parallel_size": 8}, None),
        ({"resources": {"GPU": 16}}, {"tensor_parallel_size": 16}, None),
        ({"resources": {"GPU": 8}}, {"tensor_parallel_size": 8, "pipeline_parallel_size": 2}, [8, 8]),
        ({"resources": {"GPU": 8}}, {"data_parallel_size": 12}, [6, 6]),
        ({"resources": {"GPU": 4}}, {"data_parallel_size": 2, "tensor_parallel_size": 8}, [4] * 4),
        ({"labels": KUBERAY}, {"tensor_parallel_size": 16}, [8, 8]),
        ({"resources": {"GPU": 4}}, {"tensor_parallel_size": 8}, None),
        ({"resources": {"GPU": 4}}, {"tensor_parallel_size": 8, "nnodes": 2}, [4, 4]),
        (SMALL_NODE | {"node_selector": {"size": "large"}}, {"data_parallel_size": 16}, [8, 8]),
        (SMALL_NODE | {"node_selector": {"size": "in(small,tiny)"}}, {"data_parallel_size": 16}, [4] * 4),
        ({"resources": {"GPU": 8}}, {"tensor_parallel_size": 16, "nnodes": 1}, None),
    ],
)
def test_a_replica_that_fits_no_node_gets_a_bundle_on_each_of_the_fewest(deployments, cluster, flags, bundles):
    built = deployments(**cluster, engine_args=flags)
    replica = built["Replica-m"]
    assert replica._replica_config.placement_group_bundles == (bundles and [{"GPU": count} for count in bundles])
    for deployment in built.values():
        topology = deployment.init_args[0].models[0].flags.topology
        assert (topology.nodes, topology.workers_per_node) == (len(bundles or [1]), gpus(built))


def test_the_nodes_that_a_user_asks_for_are_distinct_and_obey_the_selector(deployments):
    flags = {"pipeline_parallel_size": 2, "nnodes": 2}
    config = deployments(engine_args=flags, node_selector={"role": "engine"})["Replica-m"]._replica_config
    assert config.placement_group_strategy == "STRICT_SPREAD"
    assert config.placement_group_bundle_label_selector == [{"role": "engine"}] * 2


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"engine_args": {"nnodes": 2}}, "--nnodes 2 cannot share out 1 data-parallel rank"),
        (
            {"engine_args": {"data_parallel_size": 16, "data_parallel_backend": "ray"}, "device": "cuda"},
            "`ray`",
        ),
        ({"engine_args": {"nnodes": 0}}, "--nnodes 0 cannot"),
        ({"engine_args": {"nnodes": 2, "data_parallel_size": 3, "tensor_parallel_size": 2}}, "whole ranks"),
        ({"engine_args": {"nnodes": 2, "data_parallel_size": 2, "node_rank": 1}}, "--node-rank cannot be passed"),
        ({"engine_args": {"data_parallel_size": 16, "master_addr": "a"}, "device": "cuda"}, "m needs 2 nodes"),
        ({"engine_args": {"nnodes": 2, "data_parallel_size": 2}, "max_replicas_per_node": 1}, "max_replicas_per_node"),
    ],
)
def test_settings_that_cannot_span_nodes_are_refused(deployments, model, message):
    with pytest.raises(SetupError, match=message):
        deployments(**model)
