import os
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.harness import ENGINE_FLAGS, assert_same, tiers, tokens
from tests.support import wait_for

pytestmark = pytest.mark.e2e

VARIABLES = {"KVGRID_ADMIN_KEY": "none", "VLLM_MAX_N_SEQUENCES": "7"}
"""One for the gateway and one for the replicas. The cluster's client sends `none` as its key."""


@pytest.fixture
def update(arguments):
    """Makes the model autoscale from one replica, and adds it again with tensor parallelism."""
    (model,) = arguments["models"]
    scaling = {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 2, "upscale_delay_s": 0}
    scaling |= {"initial_replicas": 1, "look_back_period_s": 2, "metrics_interval_s": 0.5}
    split = model | {"replicas": 1, "engine_args": [*ENGINE_FLAGS, "--served-model-name=split", "-tp=2"]}
    return arguments | {"models": [model | {"autoscaling": scaling}, split]}


def deploy_with_variables(cluster, arguments, variables=VARIABLES):
    application = {"name": "kvgrid", "import_path": "kvgrid.app:build", "args": arguments}
    cluster._deploy_all([application | {"runtime_env": {"env_vars": variables}}])


def starting_replica(cluster, deployment):
    replicas = cluster.application()["deployments"].get(deployment, {}).get("replicas", [])
    return next((replica.get("pid") for replica in replicas if replica["state"] == "STARTING"), None)


def open_stream(cluster, length):
    long_answer = {"prompt": tokens(5), "max_tokens": length, "ignore_eos": True, "stream": True}
    return cluster.http.send(cluster.http.build_request("POST", "/v1/completions", json=long_answer), stream=True)


def assert_whole(stream):
    events = stream.read()
    assert (events.count(b'"finish_reason":"length"'), events.endswith(b"[DONE]\n\n")) == (1, True)


def processes(cluster):
    """The ids of the gateways' processes, of the shards' and of the replicas'."""
    gateways = cluster.application()["deployments"]["Gateway"]["replicas"]
    status = cluster.status()
    return [{part["pid"] for part in parts} for parts in (gateways, status["shards"], status["replicas"])]


def test_a_new_key_and_fewer_replicas_restart_nothing_and_fail_no_request(cluster, arguments):
    cluster.deploy(**arguments, gateways=2)
    gateways, shards, replicas = processes(cluster.ready())
    stream = open_stream(cluster, 500)
    fewer = arguments | {"models": [arguments["models"][0] | {"replicas": 1}], "gateways": 2}
    deploy_with_variables(cluster, fewer, {"KVGRID_ADMIN_KEY": VARIABLES["KVGRID_ADMIN_KEY"]})

    def changed():
        cluster.complete(tokens(5))
        application = cluster.application()
        assert application["status"] != "DEPLOY_FAILED", application
        return application["status"] == "RUNNING"

    wait_for(changed, 200, pause_s=0.5)
    assert_whole(stream)
    wait_for(lambda: cluster.http.get("/cache/status", headers={"authorization": "Bearer other"}).status_code == 401)
    *others, remaining = processes(cluster)
    assert (others, len(remaining)) == ([gateways, shards], 1)
    assert remaining < replicas


@pytest.mark.long
def test_a_rolling_update_outlasts_a_failed_start_fails_no_request_and_keeps_the_shards(
    cluster, arguments, update, plain
):
    cluster.deploy(**arguments, gateways=2)
    cluster.ready()
    prompt = tokens(800)
    old = cluster.complete(prompt)["kvgrid"]["replica"]
    shards = {shard["pid"] for shard in cluster.status()["shards"]}
    stream = open_stream(cluster, 1500)
    deploy_with_variables(cluster, update)
    reference = plain.uncached(prompt)
    os.kill(wait_for(lambda: starting_replica(cluster, "Replica-split"), 200, pause_s=0.5), signal.SIGKILL)

    def updated():
        assert_same(cluster.complete(prompt), reference)
        application = cluster.application()
        assert application["status"] != "DEPLOY_FAILED", application
        return application["status"] == "RUNNING" and len(application["deployments"]) == 3

    wait_for(updated, 500, pause_s=1)
    assert {shard["pid"] for shard in cluster.status()["shards"]} == shards
    assert old not in cluster.replicas()
    assert_whole(stream)


@pytest.mark.long
def test_the_applications_variables_reach_the_gateway_and_vllm(cluster):
    assert cluster.http.get("/cache/status", headers={"authorization": "Bearer other"}).status_code == 401
    refusal = cluster.http.post("/v1/completions", json={"model": "tiny", "prompt": [5], "n": 8})
    assert refusal.status_code == 400
    assert "at most 7" in refusal.text


def test_the_status_knows_that_serve_runs_haproxy(cluster):
    status = cluster.status()
    assert status["proxy"] == "haproxy"
    assert not [warning for warning in status["warnings"] if "proxy" in warning]


@pytest.mark.long
def test_a_tensor_parallel_model_is_cached_apart_from_the_other(cluster, plain):
    prompt = tokens(1300)
    assert [model["id"] for model in cluster.http.get("/v1/models").json()["data"]] == ["tiny", "split"]
    cluster.complete(prompt)
    cluster.flush()
    assert cluster.complete(prompt, model="split")["kvgrid"]["cached"] == tiers()
    cached = Counter()
    while not (cached["disk"] and cached["remote"]):  # each chunk's home is as good as random
        cluster.clear("hbm", "dram")
        answer = cluster.complete(prompt, model="split")
        assert answer["kvgrid"]["cached"]["disk"] + answer["kvgrid"]["cached"]["remote"] == 1280
        assert_same(answer, plain.uncached(prompt))
        cached.update(answer["kvgrid"]["cached"])
        cluster.complete(prompt := tokens(1300), model="split")


@pytest.mark.long
def test_a_replica_added_by_autoscaling_is_warm_at_once(cluster, update, plain):
    deploy_with_variables(cluster, update)
    cluster.ready()
    prompt, known, scaled = tokens(1300), cluster.replicas(), threading.Event()
    cluster.complete(prompt)

    def keep_busy():
        while not scaled.is_set():
            cluster.complete(tokens(5), max_tokens=100, ignore_eos=True)

    with ThreadPoolExecutor(6) as clients:
        for _ in range(6):
            clients.submit(keep_busy)
        try:
            wait_for(lambda: cluster.application()["deployments"]["Replica-tiny"]["target_num_replicas"] == 2)
        finally:
            scaled.set()
    (added,) = wait_for(lambda: set(cluster.replicas()) - set(known), 200, pause_s=1)
    answer = cluster.complete(prompt, added)
    assert (sum(answer["kvgrid"]["cached"].values()), answer["kvgrid"]["cached"]["hbm"]) == (1280, 0)
    assert_same(answer, plain.uncached(prompt))
    cluster.assert_idle()
