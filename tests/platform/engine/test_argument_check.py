"""What the real vLLM says of flags, as `kvgrid doctor` and `kvgrid convert` ask it."""

import re

import pytest

from kvgrid.config.engine_flags import to_flags
from kvgrid.config.settings import ModelSettings
from kvgrid.engine.argument_report import Question


@pytest.fixture(scope="module")
def parser(portable_cpu):
    from kvgrid.engine.arguments import FlagParser

    return FlagParser()


@pytest.fixture
def objections(parser, monkeypatch):
    from kvgrid.engine.argument_check import find_objections

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # as the commands run it
    return lambda flags: find_objections(Question("org/model", to_flags(flags)), parser)


def test_good_flags_pass_in_every_form(objections):
    flags = {"max_model_len": -1, "enable_lora": False, "disable_log_stats": False, "lora_modules": ["a=/a", "b=/b"]}
    assert (
        objections(
            [*to_flags(flags), "-tp", "2", "-O3", "--tokenizer=a/b", "--hf-overrides.a", "1", "--hf_overrides.b=2"]
        )
        == []
    )


def test_every_fault_is_found_at_once_and_no_token_is_shown(objections):
    found = objections(
        {
            "max_modle_len": 8,
            "enforce_eagr": False,
            "hf_tokn": "hunter2",
            "dtype": "float99",
            "gpu_memory_utilization": 90,
            "max_num_batched": 64,
            "chat_template": "/absent/chat.jinja",
            "enable_auto_tool_choice": True,
            "tool_call_parser": "hermez",
            "kv_transfer_config": {"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"},
        }
    )
    expected = [
        ("unknown", "--max-modle-len; did you mean --max-model-len"),
        ("unknown", "--enforce-eagr; did you mean --enforce-eager"),
        ("unknown", "did you mean --hf-token"),
        ("refused", "--dtype: invalid choice"),
        ("refused", "--gpu-memory-utilization: .*less than or equal to 1"),
        ("abbreviated", "--max-num-batched-tokens"),
        ("absent", "/absent/chat.jinja"),
        ("refused", "tool call parser: hermez"),
        ("refused", "LMCacheConnectorV1 cannot be used"),
    ]
    for objection, (kind, message) in zip(found, expected, strict=True):
        assert objection.kind == kind and re.search(message, objection.message), objection
    assert "hunter2" not in str(found)


def test_a_value_that_no_flag_takes_is_refused_and_not_shown(objections):
    (objection,) = objections(["--enable-prefix-caching", "hunter2"])
    assert objection[:2] == ("refused", "--enable-prefix-caching") and "hunter2" not in objection.message


def test_flags_are_checked_against_each_other_and_one_model_leaves_no_trace_on_the_next(objections):
    assert "requires --tool-call-parser" in objections({"enable_auto_tool_choice": True})[0].message
    assert "invalid reasoning parser" in objections({"reasoning_parser": "nobody"})[0].message
    assert objections({"max_model_len": 8}) == []


def test_vllm_serves_the_aliases_and_takes_only_its_part_of_the_gpu(parser):
    settings = ModelSettings(model="org/model", alias=["chat", "old"], gpu_fraction=0.5)
    arguments = parser.parse_model(settings)
    assert arguments.served_model_name == ["chat", "old"]
    assert 0.4 < arguments.gpu_memory_utilization < 0.5
    given = ModelSettings(model="org/model", gpu_fraction=0.5, engine_args={"gpu_memory_utilization": 0.3})
    assert parser.parse_model(given).gpu_memory_utilization == 0.3
