"""What a changed config restarts, and what it changes in place."""

import copy
import os
import typing
from unittest.mock import Mock

import pytest
import ray
from ray.exceptions import ActorUnavailableError, GetTimeoutError
from ray.serve.exceptions import RayServeException

from kvgrid import app
from kvgrid.cluster import model_check, versions
from kvgrid.cluster.cache_check import check_cache_change
from kvgrid.cluster.deployed import Deployed
from kvgrid.cluster.model_variables import model_variables
from kvgrid.cluster.shard_settings import shard_config, tenant_quotas
from kvgrid.config.section import Section
from kvgrid.config.settings import ModelSettings, Settings
from kvgrid.gateway.errors import Refusal
from kvgrid.messages import Call, settings_digest
from kvgrid_cache.index.address import IndexAddress
from kvgrid_cache.types.errors import SetupError
from tests.platform.serve_rig import FakeServe, catch_up

CONFIG = {
    "models": [{"model": "org/m"}],
    "cache": {"shared": "/mount"},
    "redis_url": "redis://127.0.0.1:1",
    "admin_key": "admin-secret",
    "tenants": {"t": {"api_keys": ["old-secret"]}},
}
NODE = {"NodeID": "n", "Labels": {}, "Resources": {"object_store_memory": 1 << 30}}
ENGINE = {"Replica-m"}
GATEWAY = {"Gateway"}


@pytest.fixture
def serve(monkeypatch):
    return FakeServe(monkeypatch)


def changed(path, value, config=CONFIG):
    config = section = copy.deepcopy(config)
    *sections, key = path.split(".")
    for name in sections:
        section = section[0] if name == "0" else section.setdefault(name, {})
    section[key] = value
    return config


def settings_in(section, prefix=""):
    """The path of each setting, with `0` for a model and `t` for a tenant."""
    for name, field in section.model_fields.items():
        kinds = (field.annotation, *typing.get_args(field.annotation))
        inner = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)
        if inner is None:
            yield prefix + name
        else:
            entry = {list: "0.", dict: "t."}.get(typing.get_origin(field.annotation), "")
            yield from settings_in(inner, f"{prefix}{name}.{entry}")


def tenant_of(gateway, key):
    try:
        return gateway._access.tenant({"x-api-key": key})
    except Refusal:
        return None


def grant(gateway):
    admitted = gateway._model_routes.tenant_limits.admit("t", 1)
    limits = [header for header in admitted.headers if header[0].startswith(b"x-ratelimit-limit")]
    return limits, admitted.mark(Call("POST", "/", [], b"", "t"))


def for_supervisor(gateway):
    """What the gateway sends the supervisor every few seconds."""
    return Deployed.here(gateway._live.revision.settings, gateway._live.revision.generation)


def shard_of(serve):
    settings = serve.infos["Gateway"].replica_config.init_args[0]
    return settings.cache.node_selector, shard_config(Deployed(settings, 0, IndexAddress("a", "c", "redis://")), NODE)


RESTARTS = {
    "models.0.model": ("other/m", ENGINE | GATEWAY),
    "models.0.alias": (["org/m", "second-name"], ENGINE | GATEWAY),
    "models.0.engine_args": (["--seed=1"], ENGINE | GATEWAY),
    "models.0.runtime_env": ({"env_vars": {"HF_TOKEN": "t"}}, ENGINE | GATEWAY),
    "models.0.restart": (1, ENGINE | GATEWAY),
    "models.0.device": ("cpu", ENGINE),
    "models.0.accelerator_type": ("H100", ENGINE),
    "models.0.gpu_fraction": (0.5, ENGINE),
    "models.0.threads": (3, ENGINE),
    "models.0.node_selector": ({"a": "b"}, ENGINE),
    "models.0.max_replicas_per_node": (2, ENGINE),
    "models.0.caching": ("none", ENGINE),
    "models.0.fair_scheduling": (False, ENGINE),
    "cache.dram": ("1GiB", ENGINE | GATEWAY),
    "cache.chunk_tokens": (512, ENGINE | GATEWAY),
    "cache.restore": ("always", ENGINE | GATEWAY),
    "cache.restore_deadline_s": (1, ENGINE | GATEWAY),
    "cache.arena_wait_s": (1, ENGINE | GATEWAY),
    "redis_url": ("redis://127.0.0.1:2", ENGINE | GATEWAY),
    "token_cache": ("1MiB", GATEWAY),
    "record_dir": ("/traces", GATEWAY),
}
"""Each setting's new value, and the deployments that read it as they start."""

FOR_SHARDS = {
    "cache.dirs": ["/drive"],
    "cache.disk": "1GiB",
    "cache.daily_writes": "1TB",
    "cache.shared": "/other",
    "cache.shared_size": "1TB",
    "cache.io_threads": 2,
    "cache.copies": 2,
    "cache.transport": "ray",
    "cache.simulated_read_rate": "1GB",
    "cache.node_selector": {"a": "b"},
}

LIVE = {
    "models.0.replicas": (2, lambda serve, _: serve.config_of("Replica-m").num_replicas),
    "models.0.autoscaling": ({"min_replicas": 0}, lambda _, gateway: gateway._fleet.backends[0].least_replicas),
    "models.0.max_ongoing_requests": (2, lambda serve, _: serve.config_of("Replica-m").user_config),
    "gateways": (2, lambda serve, _: serve.config_of("Gateway").num_replicas),
    "routing": ("round_robin", lambda _, gateway: gateway._fleet.backends[0].router.policy),
    "sort_tool_keys": (True, lambda _, gateway: gateway._model_routes._sorts_tools),
    "api_key": ("new", lambda _, gateway: tenant_of(gateway, "new")),
    "admin_key": ("new", lambda _, gateway: tenant_of(gateway, "admin-secret")),
    "tenants.t.api_keys": (["new"], lambda _, gateway: tenant_of(gateway, "old-secret")),
    "tenants.t.api_keys_env": ("KVT_KEYS", lambda _, gateway: tenant_of(gateway, "from-the-node")),
    "tenants.t.dram": ("1GiB", lambda _, gateway: tenant_quotas(for_supervisor(gateway).settings)),
    "tenants.t.disk": ("1GiB", lambda _, gateway: tenant_quotas(for_supervisor(gateway).settings)),
    "tenants.t.shares_with": ("default", lambda _, gateway: gateway._access.cache_owner("t")),
    "tenants.t.requests_per_minute": (9, lambda _, gateway: grant(gateway)),
    "tenants.t.tokens_per_minute": (9, lambda _, gateway: grant(gateway)),
    "tenants.t.priority": (9, lambda _, gateway: grant(gateway)),
    "tenants.t.low_latency": (False, lambda _, gateway: grant(gateway)),
    "tenants.t.models": (["org/m"], lambda _, gateway: gateway._model_routes.tenant_limits.may_use("t", "other")),
    "limits.body": ("1MiB", lambda _, gateway: gateway._model_routes._limits.body),
    "limits.json_depth": (9, lambda _, gateway: gateway._model_routes._limits.json_depth),
    "limits.stream": ("1MiB", lambda _, gateway: gateway._model_routes._limits.stream),
    "limits.queued_requests": (9, lambda _, gateway: gateway._model_routes.waiting._limits.queued_requests),
    "limits.queued_bytes": ("1MiB", lambda _, gateway: gateway._model_routes.waiting._limits.queued_bytes),
    "limits.json_values": (9999, lambda _, gateway: gateway._model_routes._limits.json_values),
    "limits.messages": (9, lambda _, gateway: gateway._model_routes._limits.messages),
    "limits.prompt_characters": (9, lambda _, gateway: gateway._model_routes._limits.prompt_characters),
    "responses.lifetime": (9, lambda _, gateway: gateway._model_routes._responses._settings.lifetime),
    "responses.size": ("1MiB", lambda _, gateway: gateway._model_routes._responses._settings.size),
    **{
        f"cache.scale_down.{key}": (value, lambda _, gateway: for_supervisor(gateway).settings.cache.scale_down)
        for key, value in {"enabled": False, "idle_s": 9, "drain_s": 9, "wait_s": 9}.items()
    },
}
"""Each setting's new value, and what shows it in the running deployment."""


def test_every_setting_is_in_one_of_the_tables():
    assert sorted(settings_in(Settings)) == sorted([*RESTARTS, *FOR_SHARDS, *LIVE])


def test_these_settings_restart_what_reads_them_and_a_rollback_brings_back_the_first_versions(serve):
    serve.deploy(CONFIG)
    first = serve.infos
    for path, (value, restarted) in RESTARTS.items():
        serve.infos = first
        assert serve.deploy(changed(path, value)) == restarted, path
        assert bool(serve.checked) == (restarted >= ENGINE), path
    serve.deploy(CONFIG)
    assert [info.version for info in serve.infos.values()] == [info.version for info in first.values()]


def test_these_settings_give_the_shards_another_config_and_leave_the_engines_alone(serve):
    serve.deploy(CONFIG)
    first, first_shard = serve.infos, shard_of(serve)
    for path, value in FOR_SHARDS.items():
        serve.infos = first
        assert serve.deploy(changed(path, value)) == GATEWAY, path
        assert shard_of(serve) != first_shard, path


async def test_these_settings_are_applied_with_no_restart(serve, monkeypatch):
    monkeypatch.setenv("KVT_KEYS", "from-the-node")
    serve.deploy(CONFIG)
    first = serve.infos
    gateway = await serve.start_gateway()
    for path, (value, observe) in LIVE.items():
        before = observe(serve, gateway)
        assert (serve.deploy(changed(path, value)), serve.checked) == (set(), []), path
        await catch_up(gateway)
        assert observe(serve, gateway) != before, path
        serve.infos = first
        await catch_up(gateway)
        assert observe(serve, gateway) == before, path


def test_rays_own_router_needs_new_gateways_and_no_new_engine(serve):
    serve.deploy(CONFIG)
    assert serve.deploy(changed("routing", "prefix_affinity")) == GATEWAY


def test_other_code_or_another_runtime_env_restarts_everything(serve, monkeypatch):
    serve.deploy(CONFIG)
    assert serve.deploy(CONFIG, VLLM_SETTING="1") == ENGINE | GATEWAY
    monkeypatch.setattr(versions, "_code_digest", lambda: "newer")
    assert serve.deploy(CONFIG, VLLM_SETTING="1") == ENGINE | GATEWAY


def test_a_gateway_sends_no_tokens_to_an_engine_that_may_have_read_other_files():
    assert settings_digest(ModelSettings(model="m")) != settings_digest(ModelSettings(model="m", restart=1))


async def test_models_come_go_and_change_one_by_one_even_if_their_names_end_alike(serve):
    def deploy(*models):
        return serve.deploy(CONFIG | {"models": list(models)}) - GATEWAY

    first, second, third = ({"model": f"{owner}/m"} for owner in "abc")
    deploy(first, second)
    gateway = await serve.start_gateway()
    assert (deploy(third, first, second), serve.checked) == (set(), ["c/m"])
    assert (deploy(third, first, second | {"restart": 1}), serve.checked) == ({"Replica-m-1"}, ["b/m"])
    assert deploy(third, second | {"restart": 1}) == {"Replica-m"}
    await catch_up(gateway)
    assert [backend.name for backend in gateway._fleet.backends] == ["b/m"]
    deploy(first, second)
    await catch_up(gateway)
    assert [backend.name for backend in gateway._fleet.backends] == ["a/m", "b/m"]


def test_a_build_on_a_node_whose_clock_is_behind_still_counts_as_newer(serve, monkeypatch):
    def generation():
        serve.deploy(CONFIG)
        return serve.infos["Gateway"].replica_config.init_args[1]

    first = generation()
    monkeypatch.setattr("time.time_ns", lambda: 1)
    assert generation() > first


def test_an_upgrade_replaces_a_release_whose_arguments_cannot_be_read(serve):
    serve.deploy(CONFIG)
    for info in serve.infos.values():
        info.version = "Serve's own"
        info.replica_config.serialized_init_args = b"ckvgrid.config\nSettings\n."  # where release 0.1 had that class
    assert (serve.deploy(CONFIG), serve.checked) == (ENGINE | GATEWAY, ["org/m"])


def test_nodes_that_have_come_or_gone_restart_no_engine(serve):
    config = changed("models.0.engine_args", {"tensor_parallel_size": 16})
    serve.gpus = 8
    serve.deploy(config)
    for serve.gpus in (4, 0):
        assert serve.deploy(changed("api_key", "new", config)) == set()


def test_a_change_does_not_take_an_autoscaled_model_back_to_its_initial_replicas(serve):
    def initial_after(**scaling):
        serve.deploy(changed("models.0.autoscaling", {"max_replicas": 8} | scaling))
        return serve.config_of("Replica-m").autoscaling_config.initial_replicas

    assert initial_after(initial_replicas=2) == 2
    assert initial_after(initial_replicas=2, max_replicas=9) is None
    assert initial_after(initial_replicas=2) is None
    assert initial_after(initial_replicas=3) == 3


async def test_keys_in_the_runtime_env_change_in_place_and_serve_shows_no_key(serve):
    config = changed("tenants.u.api_keys_env", "U_KEYS")
    serve.deploy(config, U_KEYS="first-secret", KVGRID_API_KEY="default-secret")
    gateway = await serve.start_gateway()
    assert (tenant_of(gateway, "first-secret"), tenant_of(gateway, "default-secret")) == ("u", "default")
    shown = [(info.to_dict(), info.replica_config.ray_actor_options) for info in serve.infos.values()]
    assert "secret" not in repr([shown, gateway._live.revision, gateway._live._last_target])

    assert serve.deploy(config, U_KEYS="second-secret") == set()
    await catch_up(gateway)
    assert [tenant_of(gateway, f"{key}-secret") for key in ("first", "default", "second")] == [None, None, "u"]
    assert serve.deploy(CONFIG, U_KEYS="second-secret") == set()


async def test_a_key_that_was_revoked_while_a_gateway_started_is_never_taken(serve):
    serve.deploy(CONFIG)
    old = serve.infos["Gateway"]
    serve.deploy(changed("tenants.t.api_keys", ["new"]))
    answer = serve.controller.get_deployment_info.remote("Gateway", "a")
    serve.controller.get_deployment_info.remote = lambda *_: answer
    serve.infos["Gateway"] = old
    assert tenant_of(await serve.start_gateway(), "old-secret") is None


async def test_a_gateway_keeps_its_keys_while_serves_controller_is_away(serve):
    serve.deploy(CONFIG)
    gateway = await serve.start_gateway()
    serve.controller.get_deployment_info.remote = serve.controller.away
    serve.controller.away.side_effect = ActorUnavailableError("restarting", None)
    await catch_up(gateway)
    assert tenant_of(gateway, "old-secret") == "t"


async def test_a_variable_that_the_gateways_node_lacks_does_not_hold_up_a_revocation(serve, monkeypatch):
    serve.deploy(CONFIG)
    gateway = await serve.start_gateway()
    with monkeypatch.context() as builders_node:
        builders_node.setenv("KVT_KEYS", "elsewhere")
        serve.deploy(changed("tenants.t", {"api_keys_env": "KVT_KEYS"}))
    await catch_up(gateway)
    assert (tenant_of(gateway, "old-secret"), tenant_of(gateway, "")) == (None, None)
    await gateway.check_health()


async def test_a_gateway_that_cannot_take_the_new_keys_has_itself_replaced(serve, monkeypatch):
    serve.deploy(CONFIG)
    gateway = await serve.start_gateway()
    monkeypatch.setenv("KVT_KEYS", "elsewhere")
    serve.deploy(changed("tenants.u.api_keys_env", "KVT_KEYS"))
    monkeypatch.setenv("KVT_KEYS", "old-secret")
    await catch_up(gateway)
    with pytest.raises(SetupError, match="have a key in common"):
        await gateway.check_health()


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("tenants.u.api_keys", ["old-secret"], "The tenants t and u have a key in common"),
        ("tenants.u.api_keys_env", "KVT_UNSET", "names a variable that is not set"),
        ("admin_key", None, "With tenants, set admin_key"),
    ],
)
def test_bad_keys_are_refused_by_the_build_in_a_way_that_serve_does_not_retry(serve, path, value, message):
    with pytest.raises(RayServeException, match=message):
        app.build(changed(path, value))


def test_a_key_variable_that_expands_to_nothing_is_refused_and_does_not_open_the_server(serve, monkeypatch):
    monkeypatch.setenv("KVGRID_API_KEY", "")  # as Ray expands it
    with pytest.raises(SetupError, match="KVGRID_API_KEY holds keys, and refers to a variable that is not set"):
        serve.deploy({"models": CONFIG["models"]}, KVGRID_API_KEY="${KVT_MISSPELT}")


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [("redis_url", None, "would span 2 nodes"), ("cache.node_selector", {"a": "typo"}, "no Ray node has the labels")],
)
def test_a_change_that_would_leave_no_shard_is_refused(serve, path, value, message):
    serve.deploy(CONFIG)
    with pytest.raises(SetupError, match=message):
        serve.deploy(changed(path, value))


def test_a_new_redis_must_answer_and_the_old_one_need_not(redis_server, monkeypatch):
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Labels": {}}])
    well, absent = (Settings.parse(changed("redis_url", redis_server.url + end)) for end in ("", "-absent"))
    check_cache_change(absent, well)
    check_cache_change(absent, absent)
    with pytest.raises(SetupError, match="the new redis_url does not work"):
        check_cache_change(well, absent)


def test_a_check_of_a_model_that_hangs_is_ended(monkeypatch):
    fake_ray = Mock(get=Mock(side_effect=GetTimeoutError))
    monkeypatch.setattr(model_check, "ray", fake_ray)
    with pytest.raises(SetupError, match="vLLM has not read m in"):
        model_check.check_models([ModelSettings(model="m")], {}, {})
    fake_ray.cancel.assert_called_once()


def test_a_models_variables_are_lent_for_a_block_only(monkeypatch):
    monkeypatch.setenv("KVT_TOKEN", "the node's")
    with model_variables(ModelSettings(model="m", runtime_env={"env_vars": {"KVT_TOKEN": "a", "KVT_NEW": "b"}})):
        assert (os.environ["KVT_TOKEN"], os.environ["KVT_NEW"]) == ("a", "b")
    assert (os.environ["KVT_TOKEN"], os.environ.get("KVT_NEW")) == ("the node's", None)
