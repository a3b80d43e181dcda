"""What Serve is asked for when a model names an accelerator, part of a GPU or its own environment."""

import pytest
from ray.serve._private.build_app import build_app

from kvgrid.app import build
from kvgrid_cache.types.errors import SetupError


def deployments(*models):
    built = build_app(build({"models": list(models)}), name="a")
    return {deployment.name: deployment for deployment in built.deployments}


def test_a_replica_asks_for_its_part_of_its_kind_of_gpu():
    model = {"model": "m", "alias": "chat", "accelerator_type": "L4", "gpu_fraction": 0.25}
    replica = deployments(model)["Replica-chat"]
    assert replica._replica_config.resource_dict == {
        "CPU": 0,
        "GPU": 0.25,
        "accelerator_type:L4": 0.001,
    }


def test_every_node_of_a_replica_has_its_kind_of_gpu():
    model = {"model": "m", "accelerator_type": "H100", "engine_args": {"tensor_parallel_size": 4, "nnodes": 2}}
    bundles = deployments(model)["Replica-m"]._replica_config.placement_group_bundles
    assert bundles == [{"GPU": 2, "accelerator_type:H100": 0.001}] * 2


def test_a_models_environment_reaches_its_own_replicas_alone():
    own = {"env_vars": {"OWN": "1"}, "py_executable": "/opt/python"}
    built = deployments({"model": "a", "runtime_env": own}, {"model": "b"})
    environments = {name: deployment.ray_actor_options["runtime_env"] for name, deployment in built.items()}
    assert [name for name, environment in environments.items() if "OWN" in environment["env_vars"]] == ["Replica-a"]
    assert environments["Replica-a"]["py_executable"] == "/opt/python"
    assert environments["Replica-a"]["env_vars"]["RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP"] == "0"


@pytest.mark.parametrize(("limit", "target"), [(None, 16), (4, 4), (64, 16)])
def test_the_autoscalers_default_target_is_within_a_replicas_limit(limit, target):
    replica = deployments({"model": "m", "autoscaling": {}, "max_ongoing_requests": limit})["Replica-m"]
    assert replica._deployment_config.autoscaling_config.target_ongoing_requests == target


def test_all_that_ray_would_refuse_is_named_at_once():
    first = {"model": "a", "autoscaling": {"max_replica": 2, "upscale_delay_s": -1}, "node_selector": {"a b": "c"}}
    second = {"model": "b", "autoscaling": {"min_replicas": 2}, "runtime_env": {"pipp": [], "working_dir": "."}}
    with pytest.raises(SetupError) as raised:
        deployments(first, second)
    for expected in (
        "models.0.autoscaling: unknown key 'max_replica'; did you mean 'max_replicas'?",
        "models.0.autoscaling.upscale_delay_s",
        "models.0.node_selector",
        "models.1.autoscaling: max_replicas (1) must be greater",
        "models.1.runtime_env: unknown key 'pipp'; did you mean 'pip'?",
        "models.1.runtime_env: runtime_envs in the Serve config support only remote URIs",
    ):
        assert expected in str(raised.value)
