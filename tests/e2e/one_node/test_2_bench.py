import json
import subprocess
import time

import pytest

from tests.e2e.harness import BIN, bench

pytestmark = pytest.mark.e2e
AGENTS = ["agents", "--scale=1/32", "--sessions=8", "--concurrency=2", "--requests=32"]


def test_the_planner_predicts_the_hits_of_the_traffic_that_the_gateway_recorded(grid, record_dir, tmp_path):
    began_ms = time.time() * 1000
    run = bench(grid, tmp_path / "out", *AGENTS)
    assert run["hit_rate"] > 0.8 * run["ceiling_hit_rate"] > 0.4
    grid.flush()
    (file,) = record_dir.glob("*/*.jsonl")
    header, *rows = file.read_text().splitlines(keepends=True)
    rows = [row for row in rows if json.loads(row)["timestamp"] >= began_ms][1:]  # without the greeting
    (tmp_path / "own.jsonl").write_text("".join([header, *rows]))
    plan = json.loads(subprocess.check_output([BIN / "kvgrid", "plan", "--trace", tmp_path / "own.jsonl", "--json"]))
    totals = ("requests", "prompt_tokens", "output_tokens")
    assert [plan[name] for name in totals] == [run[name] for name in totals]
    assert plan["ideal_hit_rate"] <= run["hit_rate"] <= run["ceiling_hit_rate"] + 0.005
    replay = bench(grid, tmp_path / "again", "trace", "--trace", tmp_path / "own.jsonl", "--scale=1/2", "--speed=4")
    assert replay["ceiling_hit_rate"] == pytest.approx(plan["ideal_hit_rate"], abs=0.005)


def test_text_prompts_have_the_lengths_and_the_sharing_of_token_ids(plain, tmp_path):
    options = ["documents", "--scale=1/128", "--sessions=2", "--questions=3", "--concurrency=1"]
    ids, text = (bench(plain, tmp_path / api, *options, "--api", api) for api in ("completions", "chat"))
    assert 0 < text["prompt_tokens"] - ids["prompt_tokens"] < 6 * 16  # the chat template
    assert min(ids["hit_rate"], text["hit_rate"]) > 0.95
