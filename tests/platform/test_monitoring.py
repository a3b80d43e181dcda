import shutil
import subprocess

import pytest
import yaml

from tests.monitoring import MONITORING, alerts, dashboard, named_metrics, panel_queries

SHARD = 'shard_problems{node="n1", shard="s1"}'
TRAFFIC = {'answers_total{status="200"}': "0+600x20", 'cached_tokens_total{model="m"}': "0+9000x20"}
QUIET = TRAFFIC | {
    'replicas{model="m"}': "1x20",
    "index_up{}": "1x20",
    "index_lag_seconds{}": "0.01x20",
    SHARD: "0x20",
    "corrupt_chunks_total{}": "0x20",
    "dropped_writes_total{}": "5x20",
    "quarantined_slots{}": "0x20",
    'answers_total{status="429"}': "0+1x20",
    'missed_tokens_total{model="m", reason="new"}': "0+9000x20",
    'missed_tokens_total{model="m", reason="deadline"}': "0+100x20",
}
GATEWAY = {"index_up{}": "1x20"}
CASES = [
    (None, QUIET),
    (None, GATEWAY | {SHARD: "0x9 stale", 'shard_problems{node="n2", shard="s1"}': "_x11 0x9"}),
    (None, GATEWAY | {SHARD: "0x9 stale", 'shard_problems{node="n1", shard="s2"}': "_x11 0x9"}),
    ("KvgridShardGone", GATEWAY | {SHARD: "0x9 stale", 'shard_problems{node="n2", shard="s2"}': "0x20"}),
    ("KvgridNoReplica", QUIET | {'replicas{model="other"}': "1x9 0x10"}),
    ("KvgridNoReplica", QUIET | {'replicas{model="other"}': "1x9 0x10", 'min_replicas{model="other"}': "1x20"}),
    (None, QUIET | {'replicas{model="other"}': "1x9 0x10", 'min_replicas{model="other"}': "0x20"}),
    ("KvgridNoGateway", TRAFFIC | {"index_up{}": "1x9 stale"}),
    ("KvgridNoGateway", {SHARD: "0x20"}),
    (None, QUIET | {'index_up{gateway="replaced"}': "1x9 stale"}),
    ("KvgridRefusingRequests", QUIET | {'answers_total{status="503"}': "0+60x20"}),
    (None, QUIET | {'answers_total{status="429"}': "0+900x20", 'rate_limited_total{tenant="t"}': "0+899x20"}),
    ("KvgridRefusingRequests", QUIET | {'answers_total{status="429"}': "0+90x20", "rate_limited_total{}": "0+9x20"}),
    ("KvgridIndexDown", QUIET | {'index_up{gateway="other"}': "1x9 0x10"}),
    ("KvgridIndexLag", QUIET | {"index_lag_seconds{}": "5x20"}),
    ("KvgridPoolSplit", QUIET | {'pool_split{model="m"}': "1x20"}),
    (None, QUIET | {'pool_split{model="m"}': "0x10 1x9"}),
    ("KvgridShardProblems", QUIET | {SHARD: "0x9 1x10"}),
    ("KvgridCorruptChunks", QUIET | {"corrupt_chunks_total{}": "0x15 1x4"}),
    ("KvgridDroppedWrites", QUIET | {"dropped_writes_total{}": "0+3x20"}),
    ("KvgridQuarantinedSlots", QUIET | {"quarantined_slots{}": "4x20"}),
    ("KvgridAvoidableMisses", QUIET | {'missed_tokens_total{model="m", reason="shard_unavailable"}': "0+2000x20"}),
]
"""The one alert that fires after 20 minutes of these series."""


@pytest.fixture
def promtool(tmp_path):
    if shutil.which("promtool") is None:
        pytest.skip("no promtool on PATH; scripts/install-test-tools installs it when run as root")

    def run(action, content):
        (tmp_path / "input.yml").write_text(yaml.safe_dump(content))
        result = subprocess.run(["promtool", action, "rules", tmp_path / "input.yml"], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

    return run


def inputs(series):
    return [
        {"series": "ray_kvgrid_" + name.replace("{", '{application="a", '), "values": values}
        for name, values in series.items()
    ]


def rule_tests(*tests):
    return {"rule_files": [str(MONITORING / "alerts.yml")], "tests": [{"interval": "1m"} | test for test in tests]}


def test_prometheus_accepts_the_alerts(promtool):
    promtool("check", yaml.safe_load((MONITORING / "alerts.yml").read_text()))


def test_prometheus_accepts_every_panels_query(promtool):
    rules = [{"record": f"panel_{number}", "expr": expr} for number, (_, expr) in enumerate(panel_queries())]
    promtool("check", {"groups": [{"name": "panels", "rules": rules}]})


def test_each_alert_fires_on_its_own_trouble_and_on_nothing_else(promtool):
    def case(alert, series):
        firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
        check = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "20m"}
        return {"input_series": inputs(series), "promql_expr_test": [check | {"exp_samples": firing}]}

    assert {alert for alert, _ in CASES if alert} == {rule["alert"] for rule in alerts()}
    promtool("test", rule_tests(*(case(*pair) for pair in CASES)))


@pytest.mark.parametrize(
    ("status", "advice"),
    [
        ("429", "Add replicas, or raise limits.queued_requests."),
        ("503", "Run `kvgrid status` to find the replicas that are down."),
    ],
)
def test_the_advice_on_refusals_fits_their_status(promtool, status, advice):
    expected = {
        "exp_labels": {"application": "a", "severity": "critical", "status": status},
        "exp_annotations": {"summary": f"25% of requests get {status}. {advice}"},
    }
    series = inputs(TRAFFIC | {f'answers_total{{status="{status}"}}': "0+200x20"})
    check = {"alertname": "KvgridRefusingRequests", "eval_time": "20m", "exp_alerts": [expected]}
    promtool("test", rule_tests({"input_series": series, "alert_rule_test": [check]}))


def test_every_panel_has_its_own_place_and_follows_the_variables():
    panels = dashboard()["panels"]
    places = {(panel["gridPos"]["x"], panel["gridPos"]["y"]) for panel in panels}
    assert len(places) == len({panel["id"] for panel in panels}) == len(panels)
    for panel in panels:
        for target in panel.get("targets", ()):
            assert panel["datasource"]["uid"] == "${datasource}"
            assert target["expr"].count("ray_kvgrid_") == target["expr"].count('application=~"$application"')


def test_the_metrics_of_panels_and_alerts_are_both_named():
    assert {"ray_kvgrid_ttft_seconds_bucket", "ray_kvgrid_shard_problems"} <= named_metrics()
