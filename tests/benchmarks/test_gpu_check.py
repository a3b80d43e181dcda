"""The verdicts and the report of gpu-check. Small programs stand in for its stages."""

import json
import math
import os
import subprocess
import sys
import textwrap

import psutil
import pytest

from benchmarks import no_reuse
from benchmarks.gpu_check import agents, logprobs, machine, restore
from benchmarks.gpu_check.options import Options
from benchmarks.gpu_check.report import Report, headline, load_report, to_markdown
from benchmarks.gpu_check.results import Outcome, StageResult, at_least, at_most, judge
from benchmarks.gpu_check.runner import Runner
from benchmarks.gpu_check.stages import STAGES, choose_stages
from benchmarks.gpu_restore import Restores
from kvgrid_cache.types.errors import SetupError

STAGE_PROLOGUE = """
import json, os, pathlib, subprocess, sys, time
name, scratch = sys.argv[1], pathlib.Path(sys.argv[2])
def finish(met):
    check = {"name": "Speed", "value": 2, "limit": "at most 1", "met": met, "needs_gpu": True}
    (scratch / "outcome.json").write_text(json.dumps({"setup": "", "checks": [check], "figures": {"Rate": 777}}))
"""


def run_stages(tmp_path, names, program, timeout_s=60):
    """Returns whether they passed, and the report as JSON and as Markdown."""
    command = [sys.executable, "-c", STAGE_PROLOGUE + textwrap.dedent(program)]
    out = tmp_path / "out"
    passed = Runner(Options(True, str(tmp_path / "drive")), out, timeout_s, command).run(names)
    return passed, json.loads((out / "report.json").read_text())["stages"], (out / "report.md").read_text()


def judged(outcome, on_gpu=True):
    result = StageResult(started="", machine={})
    judge(result, outcome, on_gpu)
    return result


def test_a_crashed_stage_fails_keeps_its_logs_and_stops_no_other(tmp_path):
    program = """
    if name == "logprobs":
        log = scratch / "kvg-1/deploy.log"
        log.parent.mkdir()
        log.write_text("the engine's last words")
        while log.stat().st_nlink == 1:
            time.sleep(0.05)
        log.unlink()
        raise MemoryError("out of HBM")
    finish(True)
    """
    passed, stages, markdown = run_stages(tmp_path, ["logprobs", "restore"], program)
    assert not passed
    assert (stages["logprobs"]["passed"], stages["restore"]["passed"]) == (False, True)
    assert "MemoryError: out of HBM" in stages["logprobs"]["error"]
    assert markdown.startswith("# GPU check: FAILED in logprobs\n")
    assert "the engine's last words" in (tmp_path / "out/logprobs.log").read_text()
    assert not (tmp_path / "out/restore.log").exists()
    assert stages["restore"]["machine"]["vllm"] in markdown


def test_runs_add_to_one_report_and_a_missed_limit_withdraws_the_figures(tmp_path):
    passed, _, markdown = run_stages(tmp_path, ["restore"], "finish(True)")
    assert passed
    assert "| Rate | 777 |" in markdown
    passed, stages, markdown = run_stages(tmp_path, ["restore"], "finish(False)")
    assert not passed
    assert stages["restore"]["figures"] == {}
    assert "| Rate |" not in markdown
    assert "| Speed | 2 | at most 1 | **FAIL** |" in markdown
    passed, stages, _ = run_stages(tmp_path, ["overhead"], "finish(True)")
    assert passed
    assert list(stages) == ["restore", "overhead"]


def test_a_stage_that_hangs_is_ended_with_its_servers_and_its_cache(tmp_path):
    program = """
    pathlib.Path(json.loads(sys.argv[3])["cache_dir"], "chunks").touch()
    server = subprocess.Popen(["sleep", "600"], start_new_session=True)
    print(server.pid)
    server.wait()
    """
    passed, stages, _ = run_stages(tmp_path, ["restore"], program, timeout_s=2)
    assert not passed
    assert stages["restore"]["error"] == "It did not end within 2 s."
    assert not psutil.pid_exists(int((tmp_path / "out/restore.log").read_text()))
    assert not list((tmp_path / "drive").iterdir())


class OneAnswer:
    """A server whose reference scores every token -2."""

    def complete(self, prompt, **_):
        scores = [{str(token): {"logprob": -2.0}} for token in prompt]
        return {"kvgrid": {"cached": {"hbm": 0}}, "choices": [{"prompt_logprobs": scores}]}


@pytest.mark.parametrize("on_gpu", [True, False])
@pytest.mark.parametrize(("logprob", "passes"), [(-2.01, True), (-2.3, False), (math.nan, False), (-math.inf, False)])
def test_one_wrong_logprob_fails_even_in_a_rehearsal(logprob, passes, on_gpu):
    samples = [logprobs.Sample([1, 2], [3, 4, 5], [-2.0, middle, -2.0], {}) for middle in (-2.0, logprob)]
    check = logprobs.logprob_check(OneAnswer(), "from disk", samples, tolerance=0.05)
    assert judged(Outcome("", [check], {}), on_gpu).passed == passes


@pytest.mark.parametrize(("dram_s", "disk_s", "passes"), [(0.38, 3.3, True), (0.40, 3.3, False), (0.38, 3.4, False)])
def test_the_limits_on_restores_bind_on_a_gpu_and_are_only_shown_in_a_rehearsal(dram_s, disk_s, passes):
    """The floor is 10 GB at 50 GB/s, plus an HBM hit of 0.1 s."""
    ours = Restores(6.0, 0.1, dram_s, disk_s, split_share=0.5, logprob_gap=0.0, prefix_bytes=10**10)
    outcome = restore.outcome_of("", ours, fs_s=6.0, pcie_bytes_per_s=50e9)
    assert judged(outcome).passed == passes
    markdown = to_markdown(Report(False, {"restore": judged(outcome, on_gpu=False)}))
    assert "not run on a GPU: incomplete" in markdown
    assert "| Figure | Simulated |" in markdown
    assert ("missed in simulation" not in markdown) == passes


def bench_run(arm, **changes):
    run = {"arm": arm, "failed": 0, "succeeded": 9, "requests_per_s": 1.0, "ttft_s": {"p50": 0.8, "p95": 2.0}}
    run |= {"hit_rate": 0.5, "ceiling_hit_rate": 0.6, "hit_rate_by_tier": {"disk": 0.5}, "joules_per_request": None}
    return run | {"prompt_tokens": 1000, "distinct_tokens": 400, "paced_steps": None} | changes


@pytest.mark.parametrize(
    "run",
    [
        bench_run("hbm", failed=1),
        bench_run("nvme", hit_rate_by_tier={"hbm": 0.5}),
        bench_run("vllm-fs", distinct_tokens=10_000),
    ],
)
def test_an_arm_fails_on_a_failed_request_an_unused_cache_or_a_full_drive(run):
    assert judged(agents.outcome_of("", bench_run(run["arm"]), free_bytes=1 << 30)).passed
    assert not judged(agents.outcome_of("", run, free_bytes=1 << 30)).passed


def test_only_arms_that_passed_with_the_same_setup_are_compared():
    runs = [
        ("same", bench_run("nvme", requests_per_s=3.0, ttft_s={"p50": 0.1, "p95": 1.0})),
        ("same", bench_run("hbm")),
        ("same", bench_run("vllm-fs", failed=1)),
        ("another trace", bench_run("vllm-dram")),
    ]
    stages = {f"agents-{run['arm']}": judged(agents.outcome_of(setup, run, 1 << 30)) for setup, run in runs}
    assert agents.compare_arms(stages) == [
        ["hbm", "3", "8"],
        ["vllm-dram", "Not compared: another set-up, machine or commit", ""],
    ]


def test_overhead_is_compared_within_each_round_so_that_drift_cancels():
    plain = [no_reuse.Turn(seconds, 1 / seconds, [0.1]) for seconds in (1, 2, 4, 8, 16)]
    ours = [no_reuse.Turn(1.02 * turn.latency_s, turn.requests_per_s / 1.02, [0.1]) for turn in plain]
    found = no_reuse.summarise(ours, plain)
    assert [found.latency_ratio, *found.latency_interval, 1 / found.throughput_ratio] == pytest.approx([1.02] * 4)


def test_the_report_says_passed_only_once_every_stage_has():
    outcome = Outcome("", [at_most("Errors", 0, 0), at_least("Hits", 1, 1)], {})
    report = Report(True, {name: judged(outcome) for name in STAGES})
    assert headline(report) == "GPU check: passed"
    del report.stages["restore"]
    assert "incomplete" in headline(report)


def test_a_rehearsal_is_never_added_to_a_report_from_a_gpu(tmp_path):
    (tmp_path / "report.json").write_text('{"on_gpu": true}')
    with pytest.raises(SetupError, match="holds a run on a GPU"):
        load_report(tmp_path, on_gpu=False)


def test_stages_are_chosen_by_name():
    assert choose_stages([]) == list(STAGES)
    assert choose_stages(["restore,agents", "restore"]) == ["restore", *(f"agents-{arm}" for arm in agents.ARMS)]
    assert choose_stages(["mtp features"])[:2] == ["mtp", "fp8"]
    with pytest.raises(SetupError, match="no stage 'restor'"):
        choose_stages(["restor"])


def test_a_failed_stage_makes_the_exit_code_non_zero(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "logprobs", f"--out={tmp_path}", f"--dir={tmp_path}"]
    no_programs = os.environ | {"PATH": ""}
    finished = subprocess.run(command, cwd=machine.REPOSITORY, env=no_programs, capture_output=True, text=True)
    assert finished.returncode == 1
    assert "not run on a GPU: FAILED in logprobs" in finished.stdout
    assert "need redis-server" in (tmp_path / "report.md").read_text()


def test_a_checkout_that_is_not_installed_knows_its_version(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_is_installed", lambda: False)
    program = "import importlib.metadata, kvgrid; print(importlib.metadata.version('kvgrid'))"
    printed = subprocess.check_output([sys.executable, "-S", "-c", program], env=machine.stage_environment(tmp_path))
    assert printed.decode().strip() == machine.describe_machine()["kvgrid"]
