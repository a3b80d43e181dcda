import json
import math
import subprocess
import time
from collections import Counter
from contextlib import suppress

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvgrid.replica.metrics import LATENCY_BUCKETS_S
from tests.browser import page_text
from tests.e2e.harness import BIN, bench, tokens
from tests.e2e.prometheus import started_prometheus
from tests.monitoring import named_metrics, panel_queries
from tests.support import wait_for

pytestmark = pytest.mark.e2e


def scrape(grid):
    (service,) = json.loads((grid.run_directory / "ray/prom_metrics_service_discovery.json").read_text())
    headers = {"authorization": f"Bearer {(grid.run_directory / 'token').read_text()}"}
    texts = [httpx.get(f"http://{target}/metrics", headers=headers, timeout=30).text for target in service["targets"]]
    return [sample for text in texts for family in text_string_to_metric_families(text) for sample in family.samples]


def test_every_metric_of_a_panel_or_an_alert_is_exported_and_the_token_counts_are_true(grid):
    before, prompt = grid.status()["totals"], tokens(600)
    answers = [grid.complete(prompt)]
    grid.clear("hbm", "dram")
    answers += [grid.complete(prompt), grid.complete(prompt)]
    totals, replicas = grid.status()["totals"], grid.replicas()
    for kind in ("cached", "missed"):
        assert Counter(totals[kind]) - Counter(before[kind]) == sum(
            (Counter(a["kvgrid"][kind]) for a in answers), Counter()
        )

    def agrees():
        counts = Counter()
        for name, labels, value, *_ in scrape(grid):
            if name.startswith(("ray_kvgrid_cached_tokens_total", "ray_kvgrid_missed_tokens_total")):
                counts[labels.get("tier") or labels["reason"]] += value * (labels["replica"] in replicas)
        return +counts == +Counter(totals["cached"] | totals["missed"])

    wait_for(agrees, pause_s=2)

    def missing():
        return sorted(named_metrics() - {sample.name for sample in scrape(grid)})

    with suppress(AssertionError):  # each process exports on its own schedule
        wait_for(lambda: not missing(), 30, pause_s=1)
    assert missing() == []


@pytest.fixture
def prometheus(grid):
    with started_prometheus(grid) as query:
        wait_for(lambda: query("count_over_time(ray_kvgrid_index_up[1m]) > 2"), pause_s=1)
        yield query


@pytest.mark.long
def test_every_panel_shows_what_a_benchmark_reports(grid, prometheus, tmp_path):
    """The window starts and ends in quiet, so a rate times its length is a count."""
    began = time.monotonic() - 15
    load = ("--sessions=96", "--concurrency=3", "--back-to-back=1", "--requests=600")
    run = bench(grid, tmp_path, "agents", "--scale=1/32", *load)
    time.sleep(35)  # Ray's export, and then two scrapes
    window_s, panels = round(time.monotonic() - began), {}
    for title, expression in panel_queries(f"{window_s}s"):
        panels.setdefault(title, []).append(found := prometheus(expression))
        print(title, found)
        assert any(map(math.isfinite, found.values())), title

    def close_to(count):
        """Prometheus stretches what it has sampled over the whole window, by up to one scrape's interval."""
        return pytest.approx(count / window_s, rel=11 / window_s, abs=20 / window_s)

    print({name: value for name, value in run.items() if name not in ("windows", "lanes")}, window_s)
    restored, computed = panels["Prompt tokens by tier"]
    assert panels["Hit rate"] == [{"tiny": pytest.approx(run["hit_rate"], abs=0.002)}]
    assert restored == {tier: close_to(share * run["prompt_tokens"]) for tier, share in run["hit_rate_by_tier"].items()}
    assert min(restored[tier] for tier in ("hbm", "dram", "disk")) > 0
    missed = close_to(run["prompt_tokens"] * (1 - run["hit_rate"]))
    assert [computed[""], sum(panels["Misses by reason"][0].values())] == [missed, missed]
    assert panels["Answers by status"][0]["200"] == close_to(run["requests"])
    assert sum(panels["Routing decisions"][0].values()) == close_to(run["requests"])
    assert panels["Generated tokens"] == [{"tiny": close_to(run["output_tokens"])}]
    assert panels["Output tokens by tenant"][0]["tiny/default"] == close_to(run["output_tokens"])
    assert panels["Running and waiting requests"] == [{"tiny": 0}, {"tiny": 0}]
    for shown, percentile in zip(panels["Time to first token"], ("p50", "p95"), strict=True):
        edges = sorted((shown["tiny"], run["ttft_s"][percentile]))
        assert sum(edges[0] < edge < edges[1] for edge in LATENCY_BUCKETS_S) <= 1


def test_the_status_command_and_the_live_page_work_on_a_real_server(grid):
    command = [BIN / "kvgrid", "status", "--url", grid.url, "--admin-key", grid.key]
    printed = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    assert all(replica in printed for replica in grid.replicas())
    assert "admin key" in page_text(f"{grid.url}/cache/").lower()
