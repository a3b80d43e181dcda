"""The whole command, against a stand-in server."""

import json
import re
import signal
import subprocess
import sys

import pytest

from tests.support import wait_for
from tests.trace_samples import lines, row, write_sessions


@pytest.fixture
def bench(kvgrid, fake_server, tmp_path):
    def run(*arguments, out="out"):
        status, printed = kvgrid("bench", *arguments, "--url", fake_server.url, "--out", out)
        assert status == 0
        return json.loads((tmp_path / out / "report.json").read_text()) | {"printed": printed}

    return run


@pytest.mark.parametrize(
    ("arguments", "least", "most"),
    [
        (("agents", "--sessions", 4, "--scale", "1/128"), 0.7, 1),
        (("agents", "--sessions", 4, "--scale", "1/128", "--api", "chat"), 0.7, 1),
        (("chat", "--sessions", 4, "--scale", "1/16"), 0.4, 0.9),
        (("trace", "--sessions", 4, "--scale", "1/16", "--speed", 200), 0.4, 0.9),
        (("documents", "--sessions", 8, "--scale", "1/128"), 0.99, 1),
        (("unique", "--scale", "1/4"), 0, 0),
    ],
)
def test_the_ceiling_is_what_a_cache_without_limit_hits(bench, arguments, least, most):
    (run,) = bench(*arguments, "--requests", 60, "--concurrency", 1)["runs"]
    assert (run["requests"], run["failed"]) == (60, 0)
    assert least <= run["ceiling_hit_rate"] <= most
    assert run["hit_rate"] == pytest.approx(run["ceiling_hit_rate"], abs=0.005)
    assert sum(window["requests"] for window in run["windows"]) == 60


def test_a_second_run_sends_the_same_lengths_and_hits_nothing_of_the_first(bench, fake_server):
    arguments = ("agents", "--scale", "1/128", "--requests", 48, "--sessions", 12)
    first, second = (bench(*arguments, out=out)["runs"][0] for out in ("a", "b"))
    assert sorted(map(len, fake_server.prompts[:49])) == sorted(map(len, fake_server.prompts[49:]))
    assert second["hit_rate"] == pytest.approx(first["hit_rate"], abs=0.005)
    assert bench(*arguments, "--seed", 1, out="c")["runs"][0]["prompt_tokens"] != first["prompt_tokens"]


def test_agents_fill_the_steady_and_the_back_to_back_slots(bench, fake_server, tmp_path):
    fake_server.delay_s = 0.03
    trace = write_sessions(tmp_path / "sessions", count=3, turns=50)
    options = ("--sessions", 5, "--concurrency", 6, "--back-to-back", 1, "--requests", 24)
    (run,) = bench("agents", "--trace", trace, *options)["runs"]
    assert fake_server.max_running == 6
    assert {name: lane["requests"] for name, lane in run["lanes"].items()} == {"back-to-back": 4, "steady": 20}


def test_warm_turns_are_sent_first_and_left_out_of_the_figures(bench, fake_server, tmp_path):
    trace = write_sessions(tmp_path / "sessions", count=3, turns=50)
    options = ("--sessions", 3, "--concurrency", 2, "--back-to-back", 1, "--requests", 6, "--hbm-tokens", 647)
    (run,) = bench("agents", "--trace", trace, "--warm-turns", 1, *options)["runs"]
    lengths = [len(prompt) for prompt in fake_server.prompts[1:]]
    assert (lengths[:4], sorted(lengths[4:])) == ([519] * 4, [647] * 4 + [775, 903])
    assert (run["requests"], run["prompt_tokens"], run["recomputed_tokens"]) == (6, sum(lengths[4:]), 0)
    assert run["ceiling_hit_rate"] > 0.75
    assert (run["working_set_tokens"], run["working_set_to_hbm"], run["simulated"]) == (3 * 647, 3, False)


def test_sessions_joined_midway_start_at_different_turns_and_go_on_from_there(bench, fake_server, tmp_path):
    trace = write_sessions(tmp_path / "sessions", count=4, turns=50)
    options = ("--sessions", 4, "--concurrency", 1, "--requests", 4, "--warm-turns", 1, "--join-midway")
    bench("agents", "--trace", trace, *options)
    lengths = [len(prompt) for prompt in fake_server.prompts[1:]]
    assert len(set(lengths[:4])) > 2
    steps = [later - first for first, later in zip(lengths[:4], lengths[4:], strict=True)]
    assert (steps.count(128), lengths[4:].count(519)) == (3, 1)  # one has ended, and a new one starts at its first turn


def test_a_paced_server_is_known_by_its_answer(bench, monkeypatch, tmp_path):
    monkeypatch.setattr("kvgrid.tools.bench.runner._PACED_PROBE_ANSWER", "ab")
    report = bench("unique", "--requests", 2)
    assert report["simulated"] and "Every figure is simulated" in report["printed"]
    assert "<h1>kvgrid bench: unique (simulated)</h1>" in (tmp_path / "out/report.html").read_text()


def test_a_slow_turn_holds_back_its_own_session_and_no_other(bench, fake_server, tmp_path):
    fake_server.faults = {1: "stall"}
    trace = write_sessions(tmp_path / "sessions", count=2, turns=4)
    bench("agents", "--trace", trace, "--sessions", 2, "--concurrency", 2, "--requests", 8, "--stall-s", 1)
    assert [len(prompt) for prompt in fake_server.prompts[1:]] == [519, 519, 647, 775, 903, 647, 775, 903]


def test_a_server_that_fails_everything_is_given_up_on(complaint, fake_server):
    fake_server.faults = dict.fromkeys(range(3, 1000), "refuse")
    options = ("--url", fake_server.url, "--concurrency", 20, "--stall-s", 0.3)
    assert "Every request for 0.3 s has failed, the last with: HTTP 400" in complaint("bench", "unique", *options)
    assert len(fake_server.prompts) < 100


def test_a_failed_warm_up_is_reported(bench, fake_server):
    fake_server.faults = {1: "refuse"}
    assert "1 warm-up requests failed" in bench("documents", "--scale", "1/512", "--sessions", 2)["printed"]


def test_a_short_trace_is_replayed_with_new_content_and_cut_to_the_context(bench, fake_server, tmp_path):
    fake_server.context = 700
    trace = write_sessions(tmp_path / "sessions", count=1, turns=5)
    (run,) = bench("agents", "--trace", trace, "--sessions", 1, "--requests", 6, "--concurrency", 1)["runs"]
    assert [len(prompt) for prompt in fake_server.prompts[1:]] == [519, 647] * 3
    assert (run["left_out"], run["hit_rate"]) == (3, pytest.approx(512 / (519 + 647), abs=0.005))


def test_a_trace_is_sent_on_its_own_clock_whatever_is_in_flight(bench, fake_server, tmp_path):
    fake_server.delay_s = 0.3
    (tmp_path / "t").write_text(lines(*[row(5000, [1])] * 12, row(5000, list(range(99))), row(9000, [1, 2])))
    (run,) = bench("trace", "--trace", "t", "--speed", 10)["runs"]
    assert (run["requests"], run["left_out"]) == (13, 1)
    assert fake_server.max_running >= 12
    assert run["duration_s"] >= 0.4 + 0.3


def test_failures_count_against_the_run(bench, fake_server, tmp_path):
    fake_server.faults = {2: "refuse", 4: "stall", 6: "cut", 8: "error"}
    report = bench("unique", "--requests", 10, "--concurrency", 1, "--stall-s", 0.5)
    (run,) = report["runs"]
    assert (run["requests"], run["failed"], run["stalled"], len(run["errors"])) == (10, 4, 1, 4)
    assert (run["ttft_under_s"]["5"], run["ttft_s"]["p90"], run["output_tokens"]) == (0.6, None, 6 * 128)
    assert run["requests_per_s"] == pytest.approx(6 / run["duration_s"])
    assert re.search(r"TTFT p90 +failed", report["printed"])
    page = (tmp_path / "out/report.html").read_text()
    assert "<svg" in page and "&lt;script&gt;no" in page
    assert not re.search(r"<script|src=|href=\"(?!data:)", page)


def test_a_sweep_doubles_the_load_until_throughput_stops_rising(bench, monkeypatch):
    answers = iter([False, False, True])
    monkeypatch.setattr("kvgrid.tools.bench.runner.is_saturated", lambda *_: next(answers))
    report = bench("documents", "--scale", "1/512", "--sessions", 3, "--concurrency", "1,3", "--sweep")
    assert [(run["load"], run["requests"]) for run in report["runs"]] == [(1, 24), (3, 24), (6, 24), (12, 24)]
    assert "server peaks at load" in report["printed"]


def test_a_killed_run_has_saved_its_requests(kvgrid, fake_server, tmp_path):
    fake_server.delay_s = 0.02
    journal = tmp_path / "out/journal.jsonl"
    command = [sys.executable, "-m", "kvgrid", "bench", "unique", "--scale=1/64", "--url", fake_server.url, "--out=out"]
    with subprocess.Popen(command) as process:
        try:
            wait_for(lambda: journal.exists() and '"request"' in journal.read_text())
        finally:
            process.send_signal(signal.SIGKILL)
    journal.write_text(journal.read_text() + '{"type":"requ')
    status, printed = kvgrid("bench", "--report", "out")
    assert status == 0 and "server was cut short" in printed


def test_the_key_is_sent_and_not_saved(bench, complaint, fake_server, tmp_path):
    fake_server.key = "sesame"
    (tmp_path / "p.yaml").write_text("engine_args: [--hf-token, sesame, --hf_token=sesame]")
    assert "answered 401. Pass --api-key" in complaint("bench", "unique", "--url", fake_server.url)
    bench("unique", "--requests", 1, "--api-key", "sesame", "--preset", "p.yaml")
    assert not any("sesame" in file.read_text() for file in (tmp_path / "out").iterdir())


def test_earlier_results_are_not_overwritten(bench, complaint, fake_server):
    bench("unique", "--requests", 1)
    assert "already holds results" in complaint("bench", "unique", "--url", fake_server.url, "--out", "out")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "Name a workload"),
        (("agent",), "workload: Input should be 'agents'"),
        (("chat", "--scale", "1/0"), "is not a scale"),
        (("chat", "--concurrency", "0"), "concurrency.0: Input should be greater than 0"),
        (("chat", "--concurrency", "33"), "raise sessions to the concurrency"),
        (("chat", "--warm-turns", "1"), "warm_turns is for the agents workload"),
        (("chat", "--trace", "t"), "reads no trace"),
        (("agents", "--trace", "absent"), "absent: there is no such file"),
        (("chat", "--model", "other"), "does not serve other, only fake"),
        (("documents",), "do not fit the model's context"),
        (("agents",), "do not fit the model's context"),
        (("--preset", "agent-cpu"), "neither a file nor one of the presets: agents-cpu"),
        (("chat", "--arms", "hbm"), "give either url"),
    ],
)
def test_a_mistake_ends_in_one_line_and_writes_nothing(complaint, fake_server, tmp_path, arguments, message):
    assert message in complaint("bench", *arguments, "--url", fake_server.url)
    assert not list(tmp_path.iterdir())
