import json
import subprocess
from collections import Counter

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.browser import page_text
from tests.e2e.harness import BIN, tokens
from tests.monitoring import named_metrics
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
    assert not named_metrics() - {sample.name for sample in scrape(grid)}


def test_the_status_command_and_the_live_page_work_on_a_real_server(grid):
    command = [BIN / "kvgrid", "status", "--url", grid.url, "--admin-key", grid.key]
    printed = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    assert all(replica in printed for replica in grid.replicas())
    assert "admin key" in page_text(f"{grid.url}/cache/").lower()
