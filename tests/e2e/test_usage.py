"""Usage over two gateways, in the route and in Prometheus. These tests share one server, and run in file order."""

import json
import re
import signal
import subprocess
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from tests.e2e.faults import command_of
from tests.e2e.harness import BIN, ENGINE_FLAGS, kvgrid_up, path_without, tokens
from tests.e2e.prometheus import started_prometheus
from tests.e2e.usage import Team, figures, request_lines, usage_of
from tests.support import wait_for

pytestmark = [pytest.mark.e2e, pytest.mark.long]

TENANTS = {name: {"api_keys": f"key-of-{name}"} for name in ("acme", "partner", "quitter")}
TENANTS["partner"]["shares_with"] = "acme"
ENDLESS = {"model": "tiny", "max_tokens": 3000, "ignore_eos": True}


@pytest.fixture(scope="module", params=["redis", "embedded"])
def grid(request, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("usage")
    models = [{"model": str(tiny_model), "engine_args": ENGINE_FLAGS}]
    (folder / "config.yaml").write_text(json.dumps({"models": models, "tenants": TENANTS, "gateways": 2}))
    options = [folder / "config.yaml", "--dashboard", "--dram", "64MiB", "--disk", "128MiB", "--restore", "always"]
    environment = {"PATH": path_without("redis-server")} if request.param == "embedded" else {}
    server = kvgrid_up(
        None, folder / "cache", *options, "--admin-key", "admin", key="admin", environment=environment, engine_flags=()
    )
    try:
        server.ready()
        config_file = wait_for(lambda: re.search(r"--config.file=(\S+)", server.output), 300)[1]
        server.config = folder / "config.yaml"
        server.run_directory = Path(config_file).parent
        assert server.status()["index"]["kind"] == request.param
        yield server
    finally:
        server.stop()


@pytest.fixture(scope="module")
def prometheus(grid):
    with started_prometheus(grid) as query:
        yield query


@pytest.fixture(scope="module")
def teams(grid):
    return {name: Team(grid.url, tenant["api_keys"]) for name, tenant in TENANTS.items()}


def processes(grid, *names):
    return [process for process in grid.descendants() if any(name in " ".join(command_of(process)) for name in names)]


def usage_in_prometheus(query):
    usage = {name: Counter() for name in (*TENANTS, "default")}
    for name in ("requests", "prompt_tokens", "cached_tokens", "output_tokens"):
        for tenant, value in query(f'sum by (tenant) (ray_kvgrid_usage_{name}_total{{model="tiny"}})').items():
            usage[tenant][name] = value
    for labels, value in query("sum by (tenant, tier) (ray_kvgrid_usage_cached_tokens_total)").items():
        tenant, tier = labels.split("/")
        usage[tenant][tier] = value
    return {tenant: +counts for tenant, counts in usage.items()}


def assert_agree(grid, prometheus, teams):
    expected = {name: team.stated for name, team in teams.items()} | {"default": Counter()}
    for read, timeout_s in ((lambda: usage_of(grid), 10), (lambda: usage_in_prometheus(prometheus), 90)):
        with suppress(AssertionError):
            wait_for(lambda read=read: read() == expected, timeout_s, pause_s=0.5)
        assert read() == expected


def test_cancelled_requests_count_what_vllm_says_it_made(grid, prometheus, teams):
    quitter = teams["quitter"]
    with quitter.http.stream(
        "POST", "/v1/completions", json=ENDLESS | {"prompt": tokens(50), "stream": True}
    ) as stream:
        lines = stream.iter_lines()
        events = [next(lines) for _ in range(20)][::2]
    with pytest.raises(httpx.ReadTimeout):
        quitter.http.post("/v1/completions", json=ENDLESS | {"prompt": tokens(70), "n": 2}, timeout=3)

    def cancelled():
        found = [line for line in request_lines(grid.run_directory).values() if line["tenant"] == "quitter"]
        return len(found) == 2 and sorted(found, key=lambda line: line["at"])

    streamed, whole = wait_for(cancelled)
    assert [(line["status"], line["outcome"]) for line in (streamed, whole)] == [(200, "cancelled"), (499, "cancelled")]
    assert len(events) <= streamed["output_tokens"] < 3000 and 0 < whole["output_tokens"] < 6000
    made = streamed["output_tokens"] + whole["output_tokens"]
    wait_for(lambda: prometheus("sum(ray_vllm_generation_tokens_total)") == {"": made}, 90, pause_s=1)
    quitter.stated_by_id["both"] = Counter(requests=2, prompt_tokens=120, output_tokens=made)
    assert_agree(grid, prometheus, teams)


def test_each_tenants_usage_is_the_sum_of_its_answers_over_both_gateways(grid, prometheus, teams):
    teams["acme"].ask_every_api(seed=1)
    for emptied in (["hbm"], ["hbm", "dram"]):
        grid.flush()
        grid.clear(*emptied)
        teams["partner"].ask_every_api(seed=1)
    teams["acme"].ask("/v1/completions", prompt=tokens(20), max_tokens=3, n=2, use_beam_search=True)
    assert all(teams["partner"].stated[tier] for tier in ("hbm", "dram", "disk"))
    assert_agree(grid, prometheus, teams)
    assert len(prometheus("sum by (gateway) (ray_kvgrid_usage_requests_total) > 0")) == 2
    assert usage_of(teams["partner"]) == {"partner": teams["partner"].stated}
    assert figures(grid.status()["usage"]["tenants"]["acme"]["models"]["tiny"]) == teams["acme"].stated


def test_a_requests_id_is_returned_and_logged_also_if_it_is_refused(grid):
    given = httpx.post(f"{grid.url}/v1/completions", headers={"x-request-id": 'trace "7"'}, trust_env=False)
    made = grid.http.get("/no/such/route")
    assert given.headers.get_list("x-request-id") == ['trace "7"']
    for request_id, status in (("trace%20%227%22", 401), (made.headers["x-request-id"], 404)):
        line = wait_for(lambda request_id=request_id: request_lines(grid.run_directory).get(request_id))
        assert (line["status"], line["outcome"]) == (status, "refused")


def test_a_gateway_that_is_stopped_under_traffic_loses_nothing(grid, prometheus, teams):
    grid.config.write_text(json.dumps(json.loads(grid.config.read_text()) | {"gateways": 1}))

    def one_is_left():
        teams["acme"].ask("/v1/completions", prompt=tokens(10), max_tokens=2)
        return len(processes(grid, ":Gateway")) == 1

    with subprocess.Popen([BIN / "kvgrid", "reload", "--port", str(grid.http.base_url.port)]) as reload:
        wait_for(one_is_left, 120, pause_s=0.2)
    assert reload.returncode == 0
    assert_agree(grid, prometheus, teams)


def test_totals_and_history_neither_fall_nor_double_when_every_process_is_killed(grid, prometheus, teams):
    before = grid.status()
    victims = processes(grid, ":Gateway", ":Replica-", "ShardSupervisor", "redis-server")
    assert len(victims) == (4 if before["index"]["kind"] == "redis" else 3)
    for process in victims:
        process.send_signal(signal.SIGKILL)
    psutil.wait_procs(victims, timeout=2)

    def is_back():
        with suppress(httpx.HTTPError):
            return grid.healthy() and grid.replicas() not in ([], [before["replicas"][0]["id"]])

    wait_for(is_back, 400, pause_s=2)
    after = grid.status()
    assert after["usage"] == before["usage"] | {"prefill_saved_s": pytest.approx(before["usage"]["prefill_saved_s"])}
    oldest = after["history"][0]["at"]
    steps = [step for step in before["history"] if step["at"] >= oldest]
    assert after["history"][: len(steps)] == steps and any(step["disk"] for step in steps)
    teams["acme"].ask_every_api(seed=2)
    assert_agree(grid, prometheus, teams)
