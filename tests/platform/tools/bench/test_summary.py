import pytest

from kvgrid.paced.steps import StepCounts
from kvgrid.tools.bench.journal import Energy, Header, Run, RunEnd, RunStart, Sample
from kvgrid.tools.bench.remarks import remarks
from kvgrid.tools.bench.summary import summarise
from kvgrid.tools.bench.tables import run_table

HEADER = Header(1, "0", "", {"windows": 2}, {})


def run(samples, load=1, energy=()):
    return Run(RunStart("arm", load, "m", gpus=2), samples, list(energy), RunEnd(0, 0))


def test_figures_of_a_run_and_of_its_windows():
    samples = [
        Sample("a", 0, 4, 100, 0, ttft_s=3, output_tokens=11, cached={"hbm": 0, "disk": 0}),
        Sample("a", 4, 2, 100, 90, ttft_s=0.5, output_tokens=4, cached={"hbm": 10, "disk": 70}),
        Sample("a", 6, 2, 100, 90, ttft_s=1.5, output_tokens=1, cached={"hbm": 0, "disk": 60}),
        Sample("a", 9, 1, 100, 90, error="gone"),
    ]
    (figures,) = summarise(HEADER, [run(samples, energy=[Energy(0, 1000), Energy(5, 1100), Energy(10, 1600)])])["runs"]
    assert figures["ttft_s"] == {"p50": 1.5, "p90": None, "p95": None, "p99": None}
    assert figures["time_per_token_s"]["p50"] == 0.5
    assert figures["ttft_under_s"] == {"1": 0.25, "2": 0.5, "5": 0.75}
    assert (figures["hit_rate_by_tier"], figures["ceiling_hit_rate"]) == ({"hbm": 0.025, "disk": 0.325}, 0.675)
    assert (figures["recomputed_tokens"], figures["requests_per_s"], figures["joules_per_request"]) == (40, 0.3, 200)
    assert figures["output_tokens_per_gpu_hour"] == pytest.approx(16 * 360 / 2)
    assert [(w["requests"], w["joules_per_request"]) for w in figures["windows"]] == [(1, 100), (3, 250)]


def test_a_paced_study_says_so_and_compares_kvgrid_with_vllms_tiers():
    study = {"windows": 1, "workload": "agents", "pace": "h200:llama-8b", "drive_rate": 25e9}
    end = RunEnd(0, 0, paced_steps=StepCounts(200, 10, 1.0, 49.0))
    runs = [
        Run(RunStart(arm, 1, "m", 0, simulated=True), [Sample("a", 0, 1, 1, 0, ttft_s=1)] * count, [], end)
        for arm, count in (("hbm", 1), ("vllm-fs", 2), ("nvme", 3))
    ]
    summary = summarise(Header(1, "0", "", study, {}), runs)
    said = list(remarks(summary))
    assert said[0].startswith("Every figure is simulated") and "25 GB/s" in said[0]
    assert [remark.partition(" the requests")[0] for remark in said[1:4] if remark.endswith("(simulated).")] == [
        "vllm-fs against hbm: 2x",
        "nvme against hbm: 3x",
        "nvme against vllm-fs: 1.5x",
    ]
    assert [row[1] for row in run_table(summary["runs"])[-3:]] == ["200", "5.0%", "2.0%"]


def test_a_server_that_does_not_count_cached_tokens_has_no_hit_rate():
    (figures,) = summarise(HEADER, [run([Sample("a", 0, 1, 100, 50, ttft_s=1)])])["runs"]
    assert (figures["hit_rate"], figures["recomputed_tokens"]) == (None, None)


@pytest.mark.parametrize(
    ("counts", "saturated", "peak"), [((10, 20, 21), True, 4), ((10, 20, 30), False, 4), ((10, 20, 5), True, 2)]
)
def test_headroom_says_whether_the_last_load_still_gained(counts, saturated, peak):
    runs = [run([Sample("a", 0, 1, 1, 0, ttft_s=1)] * count, 2**level) for level, count in enumerate(counts)]
    (headroom,) = summarise(HEADER, runs)["headroom"]
    assert (headroom["saturated"], headroom["peak_load"]) == (saturated, peak)


def test_a_request_that_outlasts_the_run_counts_in_its_latencies_and_not_in_its_rates():
    samples = [Sample("a", second, 1, 1, 0, ttft_s=1) for second in range(10)] + [Sample("a", 9, 90, 1, 0, ttft_s=90)]
    (figures,) = summarise(HEADER, [Run(RunStart("arm", 1, "m", 0, duration_s=10), samples, [])])["runs"]
    assert (figures["requests_per_s"], figures["ttft_s"]["p99"]) == (1, 90)
    assert [window["duration_s"] for window in figures["windows"]] == [5, 5]
