import io
import json
from functools import partial

import pytest
from rich.console import Console

from kvgrid.tools.plan.advice import Speeds, crossover_tokens
from kvgrid.tools.plan.measure_drive import measure_drive
from kvgrid.tools.plan.measure_prefill import fit_prefill
from kvgrid.tools.plan.printout import print_plan
from kvgrid_cache.types.rates import PrefillCost
from tests.trace_samples import lines, row, write_sessions

CONFIG = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 32}
TOKEN_BYTES = 128 << 10


@pytest.fixture
def plan(kvgrid, tmp_path):
    """By default, 24 sessions of 10 turns, 10 s apart, that grow from 64 blocks to 82."""
    write_sessions(tmp_path / "sessions", count=24, turns=10, first_blocks=64)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))

    def run(*options, trace=("--trace", "sessions")):
        answer = json.loads(kvgrid("plan", *trace, *options, "--json")[1])
        printed = Console(file=io.StringIO(), width=200)
        print_plan(answer, printed)
        assert f"{answer['ideal_hit_rate']:.2%}" in printed.file.getvalue()
        return answer

    return run


def test_a_trace_alone_gives_the_curve(plan, tmp_path):
    (tmp_path / "t").write_text(lines(row(0, [1, 2], 1000), row(1000, [3, 4]), row(2000, [1, 2], 1000)))
    answer = plan("--capacity-tokens", "0,1535,1536,2048", trace=("--trace", "t"))
    assert (answer["requests"], answer["prompt_tokens"], answer["ideal_hit_rate"]) == (3, 3024, 1000 / 3024)
    hits = {point["capacity_tokens"]: round(point["hit_rate"] * 3024) for point in answer["curve"]}
    assert hits == {0: 0, 1535: 0, 1536: 512, 2048: 1000}


def test_fewer_active_sessions_need_less_room(plan):
    few, many = (plan("--capacity-tokens", 12_000, "--sessions", active) for active in (2, 24))
    assert few["ideal_hit_rate"] == many["ideal_hit_rate"] == few["curve"][0]["hit_rate"]
    assert many["curve"][0]["hit_rate"] == 0


def test_a_pool_larger_than_the_trace_is_filled_with_copies(plan):
    own = plan()
    larger = plan("--sessions", 60)
    for figure in ("requests", "working_set_tokens", "requests_per_s"):
        assert larger[figure] == pytest.approx(2.5 * own[figure])


def test_the_advised_drive_holds_the_active_sessions_and_is_written_what_is_new(plan):
    answer = plan("--model", ".")
    advice = answer["advice"]
    rate = 24 * 10 / 90
    assert (answer["working_set_bytes"], answer["requests_per_s"]) == (24 * 82 * 64 * TOKEN_BYTES, pytest.approx(rate))
    assert 24 * 76 < advice["disk_bytes"] / TOKEN_BYTES / 64 <= 24 * 82
    new_tokens = answer["prompt_tokens"] * (1 - advice["hit_rate"]) + answer["output_tokens"]
    assert advice["written_bytes_per_day"] == pytest.approx(new_tokens / 240 * rate * 86400 * TOKEN_BYTES)
    assert advice["drive_writes_per_day"] == advice["written_bytes_per_day"] / advice["disk_bytes"]
    assert "must add up to" in advice["warnings"][0]


def test_dram_grows_to_take_the_reads_that_the_drive_has_no_time_for(plan):
    fast, slow = (plan("--model", ".", "--disk-rate", rate)["advice"] for rate in ("50GB", "1GB"))
    assert slow["dram_bytes"] > 3 * fast["dram_bytes"]
    assert slow["disk_read_bytes_per_s"] <= 0.5e9


def test_it_says_when_offloading_or_the_drive_will_not_pay(plan):
    roomy = plan("--model", ".", "--hbm-tokens", 100_000, "--replicas", 2)["advice"]
    assert not roomy["offloading_pays"] and "own cache already hits" in roomy["verdict"]
    slow = plan("--model", ".", "--disk-rate", "1GB", "--prefill-tokens-per-s", 40_000)["advice"]
    assert slow["verdict"].startswith("This drive will not pay") and slow["disk_bytes"] == 0


def test_window_layers_count_only_near_the_ends_of_prompts(plan, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"sliding_window": 512}))
    answer = plan("--model", ".")
    assert answer["working_set_bytes"] == 24 * (8 + 18) * 64 * TOKEN_BYTES
    assert answer["advice"]["offloading_pays"]


def test_a_model_that_bypasses_the_cache_gains_nothing(plan, tmp_path):
    nvfp4_kv = {"quantization_config": {"kv_cache_quant_algo": "NVFP4"}}
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | nvfp4_kv))
    advice = plan("--model", ".")["advice"]
    assert not advice["offloading_pays"] and "without its tiers" in advice["verdict"]


def test_a_preset_is_planned_at_its_scale_and_chunk_size(plan):
    answer = plan("--requests", 40, trace=("--preset", "agents-cpu"))
    assert (answer["requests"], answer["block_tokens"]) == (40, 16)
    assert answer["longest_prompt_tokens"] < 2048


def test_measuring_reads_the_drive_and_the_server_and_leaves_no_file(plan, fake_server, tmp_path, monkeypatch):
    monkeypatch.setattr("kvgrid.tools.plan.planner.measure_drive", partial(measure_drive, duration_s=0.1, file_bytes=0))
    (tmp_path / "drive").mkdir()
    answer = plan("--model", ".", "--chunk-tokens", 16, "--measure", "--cache-dir", "drive", "--url", fake_server.url)
    assert answer["drive"]["chunk_bytes"] == 16 * TOKEN_BYTES
    assert 0 < answer["drive"]["p50_read_s"] <= answer["drive"]["p99_read_s"]
    assert [point["tokens"] for point in answer["prefill"]] == [64, 128, 256, 512, 1024, 2048, 4095]
    assert len({tuple(prompt[:16]) for prompt in fake_server.prompts}) == len(fake_server.prompts)
    assert "crossover_tokens" in answer and not list((tmp_path / "drive").iterdir())


def test_the_crossover_of_a_fitted_prefill_is_where_both_ways_take_equally_long():
    true = PrefillCost(2e-5, 26_000)
    fitted = fit_prefill({2**power: 0.03 + true.seconds(0, 2**power) for power in range(6, 17)})
    assert fitted.seconds(0, 50_000) == pytest.approx(true.seconds(0, 50_000), rel=1e-3)
    tokens = crossover_tokens(Speeds(2e9, 0.01, fitted), TOKEN_BYTES)
    assert 0.01 + tokens * TOKEN_BYTES / 2e9 == pytest.approx(true.seconds(0, tokens), rel=1e-3)
    assert crossover_tokens(Speeds(2e9, 0.01, PrefillCost(2e-5, 1 << 40)), TOKEN_BYTES) is None


def simulate(plan, *options):
    return plan("--model", ".", "--chunk-tokens", 64, "--requests-per-s", 0.5, "--disk-rate", "20GB", *options)


@pytest.mark.parametrize("tokens", [105_000, 115_000, 130_000])
def test_one_simulated_node_hits_what_the_curve_says(plan, tokens):
    budgets = ("--hbm-tokens", 6000, "--dram", 8000 * TOKEN_BYTES, "--disk", tokens * TOKEN_BYTES)
    answer = simulate(plan, "--nodes", 1, "--capacity-tokens", tokens, *budgets)
    assert answer["simulated"][0]["hit_rate"] == pytest.approx(answer["curve"][0]["hit_rate"], abs=0.03)


def test_simulated_routing_keeps_sessions_in_hbm_and_the_pool_saves_the_baseline(plan):
    options = ("--nodes", 7, "--hbm-tokens", 40_000, "--routing", "cache_aware,round_robin,prefix_affinity")
    answer = simulate(plan, *options, "--disk", "100GB")
    aware, blind, sticky = answer["simulated"]
    assert sticky["hit_rate_by_tier"]["hbm"] == pytest.approx(answer["ideal_hit_rate"], abs=0.01)
    assert aware["hit_rate_by_tier"]["hbm"] > 0.95 * answer["ideal_hit_rate"]
    assert blind["hit_rate_by_tier"]["remote"] > 0.4
    assert blind["hit_rate"] == pytest.approx(answer["ideal_hit_rate"], abs=0.02)
    assert blind["ttft_s"]["p50"] > aware["ttft_s"]["p50"]
    assert aware["written_bytes"] == answer["working_set_bytes"]


def test_a_simulated_shared_tier_stands_in_for_drives_and_a_slow_one_is_split(plan):
    options = (
        "--nodes",
        1,
        "--hbm-tokens",
        6000,
        "--dram",
        6000 * TOKEN_BYTES,
        "--disk",
        0,
        "--sessions",
        3,
        "--requests",
        9,
    )
    tiers = [(), ("--shared", "1TB", "--shared-rate", "500GB"), ("--shared", "1TB", "--shared-rate", "5GB")]
    without, fast, slow = (simulate(plan, *options, *shared)["simulated"][0] for shared in tiers)
    assert without["hit_rate"] < 0.1 < 0.4 < fast["hit_rate_by_tier"]["remote"] == slow["hit_rate_by_tier"]["remote"]
    assert fast["split_rate"] == 0 and 0.3 < slow["split_rate"] / slow["hit_rate"] < 0.7
    assert fast["prefill_load"] < slow["prefill_load"] < without["prefill_load"]


def test_256_nodes_can_be_simulated(plan):
    answer = simulate(plan, "--nodes", 256, "--hbm-tokens", 6000, "--requests", 72)
    assert answer["simulated"][0]["hit_rate"] == pytest.approx(answer["ideal_hit_rate"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--capacity-tokens", "lots"), "capacity_tokens.0: Input should be a valid integer"),
        (("--capacity-tokens", "1,000,000"), "write 1000000"),
        (("--dram", "1GB"), "--dram is for the simulation"),
        (("--shared", "1GB"), "--shared is for the simulation"),
        (("--model", ".", "--nodes", "2", "--hbm-tokens", "9", "--shared-rate", "1GB"), "needs --shared"),
        (("--", "-pp", "2"), "the flags after -- go to vLLM"),
        (("--model", ".", "--guess", "--", "-pp", "2"), "cannot go with --guess"),
        (("--model", ".", "--", "--trust_remote_code"), "never runs a model's own code"),
        (("--model", ".", "--", "-tp=2"), "give --tensor-parallel before the --"),
        (("--guess",), "--guess is for the size of the model's KV, and needs --model"),
        (("--nodes", "257"), "less than or equal to 256"),
        (("--nodes", "2"), "need --model"),
        (("--model", ".", "--measure"), "--measure goes with"),
        (("--model", "./absent"), "does not exist"),
        (("--model", ".", "--measure", "--cache-dir", "absent"), "Cannot measure absent: No such file"),
        (("--preset", "agents-cpu"), "Give one with --requests"),
    ],
)
def test_a_mistake_ends_in_one_line(plan, complaint, options, message):
    assert message in complaint("plan", "--trace", "sessions", *options)
