"""For each large model, `kvgrid plan` gives the sizes that the connector wrote to disk in the round trip."""

import json

import pytest

from kvgrid.tools.plan import ask_vllm
from kvgrid.tools.plan.options import PlanOptions
from kvgrid.tools.plan.planner import Planner
from tests.large_models.configs import MODELS, VARIANTS

pytestmark = [pytest.mark.e2e, pytest.mark.long]

BLOCK_TOKENS = 16
OWN_CODE = "--trust-remote-code"


@pytest.fixture
def plan(tmp_path):
    """Plans for the first prompt of a round trip, with that trip's flags."""

    def run(trip, **options):
        row = {"timestamp": 0, "input_length": trip.stored_tokens, "output_length": 1}
        row["hash_ids"] = list(range(trip.stored_tokens // BLOCK_TOKENS))
        (tmp_path / "trace").write_text(json.dumps(row) + "\n")
        flags = [flag for flag in trip.flags if flag != OWN_CODE]
        if "--tensor-parallel-size" in flags:
            at = flags.index("--tensor-parallel-size")
            options["tensor_parallel"] = flags[at + 1]
            del flags[at : at + 2]
        options |= {"trace": str(tmp_path / "trace"), "trace_block_tokens": BLOCK_TOKENS, "model": str(trip.folder)}
        options["engine_args"] = [] if options.get("guess") else flags
        return Planner(PlanOptions.parse(options), announce=print, tell=print).plan()

    return run


def assert_sizes_are_the_stored_ones(plan, trip):
    model = plan["model"]
    chunk_tokens = trip.report["chunk_tokens"]
    last_depth = trip.stored_bytes[-1]
    # The plan rounds up twice: the bytes per token of full attention, and those of the windows.
    assert 0 <= model["bytes_per_token"] - (sum(last_depth.values()) - model["state_bytes"]) / chunk_tokens < 2
    whole_prompt = sum(sum(depth.values()) for depth in trip.stored_bytes)
    assert 0 <= plan["working_set_bytes"] - whole_prompt < trip.stored_tokens


@pytest.mark.parametrize("name", MODELS | VARIANTS)
def test_plans_sizes_are_the_connectors(name, proof, plan, monkeypatch):
    """The round trip's report stands in for that of plan's own process, so that the model is built once."""
    trip = proof(name)
    monkeypatch.setattr(ask_vllm, "_run", lambda files, flags: trip.report)
    result = plan(trip, guess=OWN_CODE in trip.flags)
    assert_sizes_are_the_stored_ones(result, trip)
    assert result["model"]["bypass"] == trip.report["bypass"]


@pytest.mark.parametrize("name", ["deepseek-v4-mtp", "nemotron-ultra"])
def test_they_are_also_with_plans_own_process(name, proof, plan):
    trip = proof(name)
    result = plan(trip)
    assert_sizes_are_the_stored_ones(result, trip)
    assert (result["model"]["guess"] is not None) == (OWN_CODE in trip.flags)


@pytest.mark.parametrize("name", ["deepseek-v3", "kimi-k2", "qwen3-235b", "gpt-oss", "llama-4"])
def test_the_guess_is_right_where_there_is_no_padding_indexer_or_state(name, proof, plan):
    trip = proof(name)
    model = plan(trip, guess=True)["model"]
    assert model["bytes_per_token"] * trip.report["chunk_tokens"] == sum(trip.stored_bytes[-1].values())
    assert model["guess"]["unknown_keys"] == []


@pytest.mark.parametrize("name", ["llama-8b-fp8", "deepseek-v3.2", "glm-5", "llama-4", "gemma-4", "qwen3.5"])
def test_the_guess_knows_which_models_are_cached(name, proof, plan):
    trip = proof(name)
    kv_dtype = "fp8" if "fp8" in trip.flags else "auto"
    assert plan(trip, guess=True, kv_dtype=kv_dtype)["model"]["bypass"] == trip.report["bypass"]
